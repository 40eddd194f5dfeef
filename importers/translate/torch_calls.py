"""What translation knows of torch's functions without running them."""

import math
from collections import namedtuple
from collections.abc import Sequence
from typing import Any

import torch

from roundtrip.importers.frontend.queries import tidy
from roundtrip.importers.frontend.shape_arithmetic import as_list
from roundtrip.importers.translate.proxy import Known, TensorProxy

_ARITHMETIC = {"add", "sub", "mul", "truediv", "floordiv", "mod", "pow"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
# These refuse a literal that the tensor's dtype cannot hold, as after `model.half()`.
_CHECKED = {"clamp", "clamp_min", "clamp_max", "masked_fill", "where"}
_TAKE_SCALARS = _ARITHMETIC | _COMPARISONS | _CHECKED | {"div", "remainder", "fmod"}
_LARGEST_HALF = 65504

# The result has the first argument's dtype and rank, if that is the only tensor.
_KEEP_TYPE = {
    *("clone", "contiguous", "flip", "movedim", "narrow", "pad", "permute", "roll", "transpose"),
    *("softmax", "precise_log_softmax", "relu", "floor", "ceil", "round", "tril", "triu", "detach"),
    *("abs", "neg"),
}
_KEEP_DTYPE = {"flatten", "unflatten", "reshape", "view", "squeeze", "unsqueeze"}
_KEEP_DTYPE |= {"expand", "getitem", "repeat"}

_Found = namedtuple("_Found", ["values", "indices"])


def short_name(target: str) -> str:
    return target.rpartition(".")[2]


def with_literals(target: str, args: Sequence[Any]) -> Sequence[Any]:
    """The arguments, with Python numbers for one-element tensors wherever that gives the same bits."""
    name = short_name(target)
    if name == "getitem":
        return args[0], tuple(map(_as_index, args[1])) if type(args[1]) is tuple else _as_index(args[1])
    if name not in _TAKE_SCALARS:
        return args
    operands = [(index, arg.known) for index, arg in enumerate(args) if type(arg) is TensorProxy]
    operands = [row for row in operands if row[0] != {"where": 0, "masked_fill": 1}.get(name)]
    scalars = {index: _scalar(known) for index, known in operands}
    main = next((known for index, known in operands if scalars[index] is None), None)
    if main is None or main.dtype is None:
        return args
    # `2 / x` is the reciprocal times 2, which rounds twice.
    first = name == "where" or (target.startswith("operator.") and name not in ("truediv", "floordiv", "mod"))
    result = list(args)
    for index, known in operands:
        value = scalars[index]
        fits = not known.shape or len(known.shape) <= len(main.shape or ())
        typed = known.dtype == main.dtype or (name == "pow" and index == 1 and main.dtype.is_floating_point)
        large = name in _CHECKED and type(value) is float and _LARGEST_HALF < abs(value) < math.inf
        if value is not None and fits and typed and not large and (index or first):
            result[index] = value
    # clamp takes two numbers or two tensors.
    return args if name == "clamp" and any(type(arg) is TensorProxy for arg in result[1:]) else result


def _as_index(item: Any) -> Any:
    is_number = type(item) is TensorProxy and item.known.shape == () and _scalar(item.known) is not None
    return _scalar(item.known) if is_number else item


def _scalar(known: Known) -> Any:
    if known.shape is None or any(size != 1 for size in known.shape) or known.dtype == torch.bool:
        return None
    if known.numbers is not None:
        return as_list(known.numbers)[0]
    if known.constant is None or known.constant.is_meta or known.constant.element_size() < 2:
        return None
    value = known.constant.item()
    if known.dtype == torch.float32:
        return tidy(value)
    return value if type(value) is float or (type(value) is int and abs(value) < 2**63) else None


def result_type(target: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The dtype and shape of a call's result, or None for each that is not plain to see."""
    name, first = short_name(target), args[0].known if args and type(args[0]) is TensorProxy else None
    dtype = next((arg for arg in (*args, kwargs.get("dtype")) if type(arg) is torch.dtype), None)
    if first is None:
        return dtype, None
    if name == "to" and dtype is not None:
        return dtype, first.shape
    if name in _KEEP_TYPE:
        return dtype or first.dtype, first.shape and (None,) * len(first.shape)
    return (dtype or first.dtype if name in _KEEP_DTYPE else None), None


def results(target: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """For a call that returns several tensors, their structure with None for each. Otherwise None."""
    name = short_name(target)
    second: Any = args[1] if len(args) > 1 else kwargs.get("dim")
    if name in ("topk", "sort", "cummax", "cummin") or (name in ("max", "min") and type(second) is int):
        return _Found(None, None)
    if name in ("var_mean", "std_mean", "aminmax", "frexp") or name.endswith("_with_indices"):
        return None, None
    if name in ("split", "split_with_sizes") and isinstance(second, list | tuple):
        return (None,) * len(second)
    if name == "chunk":
        return (None,) * second
    if name == "tensor_split":
        return (None,) * (second if type(second) is int else len(second) + 1)
    return (None,) * len(args) if name == "broadcast_tensors" else None
