"""The functions that a graph may call: those in the table of `signatures`, and registered operators.

A name is spelt as generated code spells it: `torch.cat`, `F.relu`, `torch.linalg.norm`, `Tensor.view`,
`Tensor.shape` (a property), `Tensor.__getitem__`, `operator.add`, `math.sqrt`, `int`, and the functions
of `roundtrip.nn` by their bare names. None touches files, imports code or takes a callback other than a
`Block`, and each returns only tensors, literals and containers of those.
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

from roundtrip.ir.signatures import TABLE
from roundtrip.nn import functional

Function = Callable[..., Any]

# Targets that are statements. `assign` takes a buffer's `Attr` and its new value.
ASSIGN = "assign"
# It takes a module that was passed to `forward`, and then that module's arguments.
CALL_MODULE = "call_module"
# It takes a `Block`, and then that block's inputs.
CHECKPOINT = "torch.utils.checkpoint.checkpoint"
# It takes a `Block` or None, a list of inputs, and the list of outputs that it passes on.
WITH_BACKWARD = "with_backward"
# Format 1 has files that call `torch.mm` by this alias.
RENAMED = {"torch.spmm": "torch.mm"}
# It finds the names of the calls and layers that draw random numbers.
RANDOM = re.compile(
    r"rand|normal(?!i)|uniform|bernoulli|nomial(?!_)|poisson(?!_?nll)|exponential|geometric|cauchy|dropout"
    r"|rrelu|gumbel|fractional|standard_gamma|sample_dirichlet",
    re.IGNORECASE,
)

_HOMES: dict[str, Any] = {"torch": torch, "F": F, "torch.linalg": torch.linalg, "torch.fft": torch.fft}
_HOMES |= {"torch.special": torch.special, "torch.utils.checkpoint": torch.utils.checkpoint}
_HOMES |= {"Tensor": torch.Tensor, "operator": operator, "math": math}

# The operators under `torch.ops` that graphs may call, where this process has defined them.
_operators = {f"torch.ops.torchvision.{name}" for name in ("nms", "roi_align", "roi_pool", "deform_conv2d")}


def register(name: str) -> None:
    """Let graphs call a custom operator, named as in `torch.ops.library.name`."""
    _operators.add(name)


def resolve(name: str) -> Function | None:
    """The function of that name, or None if the table or this installation has none."""
    if name in _operators:
        library, item = name.split(".")[2:]
        return getattr(getattr(torch.ops, library), item, None)
    prefix, _, member = name.rpartition(".")
    if name not in TABLE or (prefix and prefix not in _HOMES):
        return None
    home = _HOMES[prefix] if prefix else functional if member in functional.__all__ else builtins
    found: Function | None = getattr(home, member, None)
    return found if found is None or TABLE[name] else _getter(member)


def name_of(function: Function) -> str | None:
    """The name of a function as a `TorchFunctionMode` sees it, or None if the table lacks it."""
    if isinstance(descriptor := getattr(function, "__self__", None), GetSetDescriptorType):
        name = f"Tensor.{descriptor.__name__}"
        return name if function.__name__ == "__get__" and name in TABLE else None
    if custom := operator_name(function):
        return custom if custom in _operators else None
    return _name(function, getattr(function, "__name__", ""))


def operator_name(function: Function) -> str | None:
    """The full name of an operator from `torch.ops`, or None for any other function."""
    is_operator = type(function).__module__ == torch.ops.__module__
    return f"torch.ops.{function}".removesuffix(".default") if is_operator else None


def is_property(name: str) -> bool:
    return TABLE.get(name) == ""


_getter = cache(operator.attrgetter)


@lru_cache(maxsize=8192)
def _name(function: Function, own: str) -> str | None:
    """Nearly every function is in the table under its own name, and listing the table takes a while."""
    usual = (f"{prefix}.{own}" for prefix in ("F", "torch", "Tensor") if "__" not in own)
    return next((name for name in usual if resolve(name) is function), None) or _all_names().get(function)


@cache
def _all_names() -> dict[Function | None, str]:
    # Where a function has two names, people write `F.conv2d` for `torch.conv2d`, and `pow` for `__pow__`.
    ranked = sorted(filter(resolve, TABLE), key=lambda name: (name.startswith("F."), "__" not in name))
    return {resolve(name): name for name in ranked}
