"""The closed table of functions that a graph may call.

A name is spelt as generated code spells it: `torch.cat`, `F.relu`, `torch.linalg.norm`, `Tensor.view`,
`Tensor.shape` (a property), `Tensor.__getitem__`, `operator.add`, `math.sqrt`, `int`, and the functions
of `roundtrip.nn` by their bare names. Nothing here touches files, imports code or takes a callback.
"""

import builtins
import math
import operator
import re
from collections.abc import Callable
from functools import cache
from types import GetSetDescriptorType
from typing import Any

import torch
import torch.nn.functional as F

from roundtrip.nn import functional

Function = Callable[..., Any]

# Targets that are statements. `assign` takes a buffer's `Attr` and its new value.
ASSIGN = "assign"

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
_SAFE = frozenset({"Tensor.requires_grad_", "torch.gradient"})
_PRIVATE = ("_weight_norm", "_pack_padded_sequence", "_pad_packed_sequence", "_shape_as_tensor")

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
    return _table().get(name)


def name_of(function: Function) -> str | None:
    """The name of a function as a `TorchFunctionMode` sees it, or None if the table lacks it."""
    if isinstance(descriptor := getattr(function, "__self__", None), GetSetDescriptorType):
        name = f"Tensor.{descriptor.__name__}"
        return name if function.__name__ == "__get__" and name in _table() else None
    if custom := operator_name(function):
        return custom if custom in _operators else None
    return _names().get(function)


def operator_name(function: Function) -> str | None:
    """The full name of an operator from `torch.ops`, or None for any other function."""
    is_operator = type(function).__module__ == torch.ops.__module__
    return f"torch.ops.{function}".removesuffix(".default") if is_operator else None


def is_property(name: str) -> bool:
    return name.startswith("Tensor.") and not callable(getattr(torch.Tensor, name[7:]))


@cache
def _table() -> dict[str, Function]:
    table: dict[str, Function] = {}
    torch_names = [*dir(torch._C._VariableFunctions), *torch.functional.__all__]
    for prefix, home, names in [
        ("torch", torch, [name for name in torch_names if name in vars(torch)]),
        ("F", F, [name for name, item in vars(F).items() if _is_functional(item)]),
        ("torch.linalg", torch.linalg, dir(torch.linalg)),
        ("torch.fft", torch.fft, dir(torch.fft)),
        ("torch.special", torch.special, dir(torch.special)),
        ("Tensor", torch.Tensor, dir(torch.Tensor)),
    ]:
        for name in names:
            public = not name.startswith("_") or name in _PRIVATE or _DUNDERS.fullmatch(name)
            if public and (not _UNSAFE.fullmatch(name) or f"{prefix}.{name}" in _SAFE):
                item = getattr(home, name)
                if isinstance(item, GetSetDescriptorType):
                    table[f"{prefix}.{name}"] = operator.attrgetter(name)
                elif callable(item) and not isinstance(item, type):
                    table[f"{prefix}.{name}"] = item
    table |= {f"operator.{name}": getattr(operator, name) for name in f"{_OPERATORS} {_COMPARISONS}".split()}
    table |= {f"math.{name}": getattr(math, name) for name in _MATH.split()}
    table |= {name: getattr(builtins, name) for name in _BUILTINS.split()}
    return table | {name: getattr(functional, name) for name in functional.__all__}


def _is_functional(item: Any) -> bool:
    home = getattr(item, "__module__", None)
    return home in ("torch.nn.functional", "torch._C._nn", "torch", "torch._jit_internal")


@cache
def _names() -> dict[Function, str]:
    # Where a function has two names, people write `F.conv2d` for `torch.conv2d`, and `pow` for `__pow__`.
    ranked = sorted(_table(), key=lambda name: (name.startswith("F."), "__" not in name))
    return {_table()[name]: name for name in ranked}
