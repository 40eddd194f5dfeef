"""The closed table of functions that a graph may call.

A name is spelt as generated code spells it: `torch.cat`, `F.relu`, `torch.linalg.norm`, `Tensor.view`,
`Tensor.shape` (a property), `Tensor.__getitem__`, `operator.add`, `math.sqrt`, `int`, and the functions
of `roundtrip.nn` by their bare names. Nothing here touches files, imports code or takes a callback
other than a `Block`.
"""

import builtins
import math
import operator
import re
from collections.abc import Callable
from functools import cache, lru_cache
from types import GetSetDescriptorType
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint

from roundtrip.nn import functional

Function = Callable[..., Any]

# Targets that are statements. `assign` takes a buffer's `Attr` and its new value.
ASSIGN = "assign"
# It takes a `Block`, and then that block's inputs.
CHECKPOINT = "torch.utils.checkpoint.checkpoint"

_OPERATORS = "add sub mul truediv floordiv mod pow neg pos matmul and_ or_ xor invert not_ lshift rshift"
_COMPARISONS = "eq ne lt le gt ge getitem setitem"
_MATH = "sqrt ceil floor trunc log log2 log10 exp pow prod sin cos tan tanh"
_BUILTINS = "int float bool abs min max round len list tuple sum"
_DUNDERS = re.compile(
    r"__([ri]?(add|sub|mul|div|truediv|floordiv|mod|pow|matmul|and|or|xor|lshift|rshift)"
    r"|neg|pos|abs|invert|eq|ne|lt|le|gt|ge|getitem|setitem|reversed)__"
)
_UNSAFE = re.compile(
    r".*(file|buffer|dlpack|numpy|storage|hook|ptr|memory|stream|backward|grad|torch_function|cudnn|miopen).*"
    r"|(apply|map|map2|set|resize|resize_as)_|type|as_subclass|module_load|boolean_dispatch"
)
# Their names look unsafe, but they are plain tensor functions.
_SAFE = frozenset({"Tensor.requires_grad", "Tensor.requires_grad_", "torch.gradient"})
_PRIVATE = ("_weight_norm", "_pack_padded_sequence", "_pad_packed_sequence", "_shape_as_tensor")
_FUNCTIONAL_MODULES = ("torch.nn.functional", "torch._C._nn", "torch", "torch._jit_internal")
# Format 1 has files that call `torch.mm` by this alias.
RENAMED = {"torch.spmm": "torch.mm"}
_KERNELS = torch._C._VariableFunctions

# By prefix: the places whose public, safe functions are all in the table, and the few from other places.
_HOMES: dict[str, Any] = {"torch": torch, "F": F, "torch.linalg": torch.linalg, "torch.fft": torch.fft}
_HOMES |= {"torch.special": torch.special, "Tensor": torch.Tensor}
_LISTED: dict[str, dict[str, Function]] = {
    "operator": {name: getattr(operator, name) for name in f"{_OPERATORS} {_COMPARISONS}".split()},
    "torch.utils.checkpoint": {"checkpoint": torch.utils.checkpoint.checkpoint},
    "math": {name: getattr(math, name) for name in _MATH.split()},
    "": {name: getattr(builtins, name) for name in _BUILTINS.split()}
    | {name: getattr(functional, name) for name in functional.__all__},
}

# The operators under `torch.ops` that graphs may call, where this process has defined them.
_operators = {f"torch.ops.torchvision.{name}" for name in ("nms", "roi_align", "roi_pool", "deform_conv2d")}


def register(name: str) -> None:
    """Let graphs call a custom operator, named as in `torch.ops.library.name`."""
    _operators.add(name)


def resolve(name: str) -> Function | None:
    """The function of that name, or None if the table has none."""
    if name in _operators:
        library, item = name.split(".")[2:]
        return getattr(getattr(torch.ops, library), item, None)
    return _look_up(name)


def name_of(function: Function) -> str | None:
    """The name of a function as a `TorchFunctionMode` sees it, or None if the table lacks it."""
    if isinstance(descriptor := getattr(function, "__self__", None), GetSetDescriptorType):
        name = f"Tensor.{descriptor.__name__}"
        return name if function.__name__ == "__get__" and _look_up(name) else None
    if custom := operator_name(function):
        return custom if custom in _operators else None
    return _name(function, getattr(function, "__name__", ""))


def operator_name(function: Function) -> str | None:
    """The full name of an operator from `torch.ops`, or None for any other function."""
    is_operator = type(function).__module__ == torch.ops.__module__
    return f"torch.ops.{function}".removesuffix(".default") if is_operator else None


def is_property(name: str) -> bool:
    return name.startswith("Tensor.") and not callable(getattr(torch.Tensor, name[7:]))


@lru_cache(maxsize=8192)
def _look_up(name: str) -> Function | None:
    prefix, _, member = name.rpartition(".")
    if prefix in _LISTED:
        return _LISTED[prefix].get(member) if name != f".{member}" else None
    public = not member.startswith("_") or member in _PRIVATE or _DUNDERS.fullmatch(member)
    if prefix not in _HOMES or not public or (_UNSAFE.fullmatch(member) and name not in _SAFE):
        return None
    if prefix == "Tensor":
        # Those of its metaclass are not a tensor's.
        item = getattr(torch.Tensor, member) if any(member in vars(c) for c in torch.Tensor.__mro__) else None
    else:
        item = vars(_HOMES[prefix]).get(member)
    if prefix == "torch" and not (hasattr(_KERNELS, member) or member in torch.functional.__all__):
        return None
    if prefix == "F" and getattr(item, "__module__", None) not in _FUNCTIONAL_MODULES:
        return None
    if isinstance(item, GetSetDescriptorType):
        return operator.attrgetter(member)
    return item if callable(item) and not isinstance(item, type) else None


@lru_cache(maxsize=8192)
def _name(function: Function, own: str) -> str | None:
    """Nearly every function is in the table under its own name, and listing the table takes a while."""
    usual = (f"{prefix}.{own}" for prefix in ("F", "torch", "Tensor") if "__" not in own)
    return next((name for name in usual if _look_up(name) is function), None) or _all_names().get(function)


@cache
def _all_names() -> dict[Function | None, str]:
    names = [f"{prefix}.{member}" for prefix, home in _HOMES.items() for member in dir(home)]
    names += [f"{prefix}.{member}".lstrip(".") for prefix, members in _LISTED.items() for member in members]
    # Where a function has two names, people write `F.conv2d` for `torch.conv2d`, and `pow` for `__pow__`.
    ranked = sorted(filter(_look_up, names), key=lambda name: (name.startswith("F."), "__" not in name))
    return {_look_up(name): name for name in ranked}
