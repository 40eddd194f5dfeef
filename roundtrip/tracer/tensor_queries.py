"""Handlers for the calls that query a tensor, such as `size` and `item`, rather than compute one."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from roundtrip.ir import functions
from roundtrip.ir.graph import leaves
from roundtrip.ir.tape import ALIAS, Var, root_of
from roundtrip.tracer.deferred import Deferred, undeferred
from roundtrip.tracer.introspection import torch_state
from roundtrip.tracer.introspection.frames import asking_frame, is_own
from roundtrip.tracer.proxy import TracedTensor
from roundtrip.tracer.shadowed_modules import TensorType
from roundtrip.tracer.size_tuples import size_tuple

if TYPE_CHECKING:
    from roundtrip.tracer.tracer import Tracer

# By the function's or property's own name. Each gets the tracer, the function and its arguments.
QUERY_HANDLERS: dict[str, Callable[..., Any]] = {}

_OUT_OF_TORCH = "it takes a tensor's values out of torch", "Keep the computation in torch calls."
_SAME_VALUES = (ALIAS, "Tensor.data", "Tensor.detach", "Tensor.cpu", "Tensor.clone")
_MOST_SETTINGS = 4096


def handles(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(answer: Callable[..., Any]) -> Callable[..., Any]:
        QUERY_HANDLERS.update(dict.fromkeys(names.split(), answer))
        return answer

    return register


@handles("is_floating_point is_complex is_signed element_size itemsize layout is_nested")
@handles("is_sparse is_sparse_csr is_quantized is_mkldnn is_leaf grad _version __hash__")
@handles("_set_grad_enabled result_type promote_types can_cast is_inference __dir__ retain_grad _base")
@handles("is_conj is_neg _is_view _has_symbolic_sizes_strides")
def pass_through(tracer: Tracer, function: Any, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@handles("dim ndim ndimension")
def rank(tracer: Tracer, function: Any, x: torch.Tensor) -> Any:
    if tracer.squeezed and type(x) is TracedTensor and is_own(asking_frame()):
        tracer.squeezed.needs_rank(x.value)
    return function(x)


@handles("data_ptr")
def address(tracer: Tracer, function: Any, x: torch.Tensor) -> int:
    """A made-up address, which is equal where the real ones would be."""
    value = tracer.value(x)
    if (root := root_of(value)).tensor is not None and root is value:
        return function(x)  # type: ignore[no-any-return]
    layout = tracer.history.layout(value)
    # Whether `reshape` and the like give a view is settled only on demand.
    while value.base is not None and torch_state.share_memory(layout, tracer.history.layout(value.base)):
        value = value.base
    start = id(value) << 32 if value.tensor is None else value.tensor.data_ptr()
    return start + int(layout.storage_offset()) * layout.itemsize


@handles("dtype")
def dtype(tracer: Tracer, function: Any, x: torch.Tensor) -> Any:
    return tracer.lend(x.dtype, x)


@handles("shape size")
def size(tracer: Tracer, function: Any, x: torch.Tensor, dim: int | None = None) -> Any:
    value = tracer.sized(x)
    assert value.shape is not None
    if dim is None:
        return size_tuple([size(tracer, function, x, axis) for axis in range(len(value.shape))])
    tracer.squeezed.needs_rank(value)
    tracer.sizes.naturals.add(tracer.sizes.shortened(value.shape[dim]))
    return tracer.numbers.number(int, value.shape[dim], "Tensor.size", value, dim % len(value.shape))


@handles("__len__")
def length(tracer: Tracer, function: Any, x: torch.Tensor) -> Any:
    return size(tracer, function, x, 0) if x.ndim else function(x)


@handles("numel nelement")
def numel(tracer: Tracer, function: Any, x: torch.Tensor) -> Any:
    value = tracer.sized(x)
    return tracer.numbers.number(int, math.prod(value.shape or ()), "Tensor.numel", value)


@handles("is_contiguous")
def is_contiguous(tracer: Tracer, function: Any, x: torch.Tensor, **kwargs: Any) -> Any:
    return function(tracer.history.layout(tracer.tree(x)), **kwargs)


@handles("__repr__ __str__ __format__")
def text(tracer: Tracer, function: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> str:
    return f"tensor(shape={tuple(x.shape)}, dtype={x.dtype})"


@handles("__deepcopy__")
def deep_copy(tracer: Tracer, function: Any, x: torch.Tensor, memo: Any) -> Any:
    return tracer.call(torch.Tensor.clone, (tracer.call(torch.Tensor.detach, (x,), {}),), {})


@handles("type")
def cast(tracer: Tracer, function: Any, x: torch.Tensor, dtype: Any = None, **kwargs: Any) -> Any:
    dtype = torch.Tensor if dtype is TracedTensor else dtype.real if type(dtype) is TensorType else dtype
    sample = function(torch.empty(0, dtype=x.dtype), *([] if dtype is None else [dtype]))
    return sample if dtype is None else tracer.call(torch.Tensor.to, (x, sample.dtype), {})


@handles("tensor as_tensor asarray new_tensor")
def from_data(tracer: Tracer, function: Any, *args: Any, **kwargs: Any) -> Any:
    with tracer:
        data = undeferred(args[-1])
    is_deferred, args = data is not args[-1], (*args[:-1], data)
    if type(args[-1]) in (tuple, list) and leaves(args[-1], TracedTensor):
        with tracer:
            dtype = kwargs.get("dtype") or (args[0].dtype if args[1:] else None)
            args = (*args[:-1], _stacked(args[-1], dtype))
    elif not is_deferred and not isinstance(args[-1], np.ndarray):
        return tracer.call(function, args, kwargs)
    if isinstance(args[-1], torch.Tensor):
        # Unlike the others, `as_tensor` gives no warning for a tensor.
        options = ({"dtype": args[0].dtype} if args[1:] else {}) | kwargs
        requires_grad = options.pop("requires_grad", False)
        with tracer:
            made = torch.as_tensor(args[-1] if "as" in function.__name__ else args[-1].clone(), **options)
            return made.requires_grad_() if requires_grad else made
    like = [torch.empty(0, dtype=x.dtype) for x in args[:-1]]
    return function(*like, args[-1], **kwargs)


def _stacked(data: Any, dtype: torch.dtype | None) -> torch.Tensor:
    """The tensor for nested lists of numbers and of tensors with one element."""
    if isinstance(data, tuple | list):
        return torch.stack([_stacked(item, dtype) for item in data])
    if isinstance(data, torch.Tensor):
        return data.detach().reshape(()).to(dtype or data.dtype)
    return torch.tensor(data, dtype=dtype)


@handles("new")
def legacy_new(tracer: Tracer, function: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """A `torch.Size` is a shape to it and a tuple is data. A tape has only tuples."""
    if len(args) == 1 and isinstance(args[0], torch.Tensor):
        return tracer.call(function, (x, *args), kwargs)
    if len(args) == 1 and type(args[0]) in (tuple, list, range, np.ndarray, Deferred):
        return from_data(tracer, torch.Tensor.new_tensor, x, *args, **kwargs)
    shape = args[0] if args and isinstance(args[0], torch.Size) else args or (0,)
    return tracer.call(torch.Tensor.new_empty, (x, shape), kwargs)


@handles("_assert")
def assertion(tracer: Tracer, function: Any, condition: Any, message: str) -> None:
    if isinstance(condition, torch.Tensor):
        tracer.numbers.require(condition)
    elif not condition:
        raise AssertionError(message)


@handles("_assert_async _assert_scalar")
def check_of_values(tracer: Tracer, function: Any, condition: Any, *args: Any, **kwargs: Any) -> None:
    tracer.numbers.require(condition)


@handles("_is_all_true _is_any_true")
def all_or_any(tracer: Tracer, function: Any, x: torch.Tensor) -> Any:
    return tracer.call(torch.Tensor.all if "all" in function.__name__ else torch.Tensor.any, (x,), {})


@handles("squeeze")
def squeeze(tracer: Tracer, function: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """A dynamic axis would go at size 1. `Squeezed` follows that for an input's own axis, and no other."""
    shape = tracer.value(x).shape or (1,)
    for dim in (shape[axis] for axis in leaves((args, kwargs), int) if -len(shape) <= axis < len(shape)):
        is_followed = tracer.sizes.simplify(dim) in tracer.sizes.axes() and not tracer.frame.call.stock
        if tracer.sizes.hint(dim) not in (1, None) and not is_followed:
            tracer.specialise([dim], "would squeeze it away at size 1")
    return tracer.call(function, (x, *args), kwargs)


@handles("require")
def require(tracer: Tracer, function: Any, condition: Any) -> None:
    tracer.numbers.require(condition)


@handles("sym_max sym_min sym_int sym_float sym_sqrt sym_not")
def symbolic_helper(tracer: Tracer, function: Any, *args: Any) -> Any:
    name = function.__name__.removeprefix("sym_")
    return tracer.numbers.apply({"sqrt": "math.sqrt", "not": "operator.not_"}.get(name, name), *args)


@handles("item")
def item(tracer: Tracer, function: Any, x: torch.Tensor) -> Any:
    value = tracer.tree(x)
    kind = bool if x.dtype == torch.bool else float if x.dtype.is_floating_point else int
    if known := tracer.history.constant(value):
        if not known[1]:
            return known[0].item()
        if kind is int:
            return tracer.numbers.number(
                int, tracer.sizes.derive(int(known[0]), known[1]), "Tensor.item", value
            )
    return tracer.numbers.number(kind, tracer.numbers.unknown_symbol(kind), "Tensor.item", value)


@handles("tolist")
def to_list(tracer: Tracer, function: Any, x: torch.Tensor) -> Any:
    known = tracer.history.constant(tracer.tree(x))
    if known and not known[1]:
        return known[0].tolist()
    if x.ndim == 0:
        return item(tracer, function, x)
    if "pack_padded_sequence" in asking_frame().f_code.co_names and x.ndim == 1:
        # A real list would fix the batch. These lengths become a tensor again.
        return Deferred(tracer.call(torch.Tensor.clone, (x,), {}), lambda: [n.item() for n in x], list)
    rows = (tracer.call(torch.Tensor.__getitem__, (x, at), {}) for at in range(size(tracer, function, x, 0)))
    return [to_list(tracer, function, row) for row in rows]


@handles("numpy __array__")
def array(tracer: Tracer, function: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if (present := _present_values(tracer, x)) is not None:
        return function(present, *args, **kwargs)
    if function.__name__ == "numpy" and tracer.history.constant(tracer.tree(x)) is None:
        return Deferred(tracer.call(torch.Tensor.detach, (x,), {}), partial(_out_of_torch, tracer, x))
    return contents(tracer, function, x, *args, **kwargs)


def _out_of_torch(tracer: Tracer, x: Any) -> Any:
    if not tracer.frames:
        return tracer.escaped(x).numpy()
    raise tracer.refusal(*_OUT_OF_TORCH)


def _present_values(tracer: Tracer, x: torch.Tensor) -> torch.Tensor | None:
    """Those of a weight that serves as a setting. A loaded model checks that they still hold."""
    value = weight = tracer.value(x)
    while weight.step is not None and weight.step.target in _SAME_VALUES and weight.step.args[1:] == ():
        weight = weight.step.args[0]
    if (
        not weight.name
        or weight.tensor is None
        or weight.tensor.is_meta
        or weight.tensor.numel() > _MOST_SETTINGS
    ):
        return None
    present = weight.tensor.detach().cpu().clone()
    if present.isnan().any() or tracer.history.writes(value) or weight in tracer.history.assigned:
        return None
    tracer.numbers.switches.setdefault(weight, tracer.make_refusal(*_OUT_OF_TORCH))
    with tracer:
        tracer.numbers.require((x == present.to(x.device)).all())
    return present.clone()


@handles("__bool__ __int__ __index__ __float__ __complex__ is_nonzero equal allclose __contains__")
def contents(tracer: Tracer, function: Any, *args: Any, **kwargs: Any) -> Any:
    """A plain Python value can be given only for tensors that are the same in every run."""
    if function.__name__ == "__bool__" and _never_holds(tracer.tree(args[0])):
        return False
    if function.__name__ == "__bool__" and tracer.frame.call.stock and _is_detecting_causal_mask():
        return False
    real = []
    for arg in args:
        if isinstance(arg, torch.Tensor):
            if (known := tracer.history.constant(tracer.tree(arg))) is None:
                return _unknown(tracer, function, tracer.value(arg), *tracer.tree((args, kwargs)))
            tracer.specialise(known[1], "reads a tensor that is computed from it")
            arg = known[0]
        real.append(arg)
    return function(*real, **kwargs)


def _never_holds(value: Var) -> bool:
    """`torch.rand([]) < 0.0`: layer drop that is switched off."""
    if value.step is None or value.step.target != "Tensor.lt":
        return False
    draw, rate = value.step.args
    return bool(draw.step and draw.step.target == "torch.rand" and type(rate) in (int, float) and rate <= 0)


def _is_detecting_causal_mask() -> bool:
    """torch's transformer layers test whether a mask is causal, and give the same result if it is not."""
    return any(frame.f_code.co_name == "_detect_is_causal_mask" for frame, _ in traceback.walk_stack(None))


def _unknown(tracer: Tracer, function: Any, value: Var, args: Any, kwargs: Any) -> Any:
    name = function.__name__
    if name == "__float__" and tracer.frame.call.stock and tracer.frame.call.training:
        return 1.0  # BatchNorm counts its batches. It comes back whole, so any count will do.
    if name in ("__bool__", "is_nonzero", "equal", "allclose", "__contains__"):
        target = None if name == "__bool__" else functions.name_of(function)
        test = tracer.numbers.flag(target, *args, **kwargs) if target else None
        return tracer.numbers.guess("it branches on a tensor's values", value if name == "__bool__" else test)
    tracer.numbers.note_forcing(asking_frame())
    raise tracer.refusal(*_OUT_OF_TORCH)
