"""Replacing calls such as `torch.FloatTensor(n)` and `np.arange(n)`, which no function mode sees.

The model's code gets a stand-in for the Python module. It gives a replacement only where that is called at
once, so `isinstance(x, torch.Tensor)` gets the real thing. Types such as `torch.FloatTensor` are often
called under another name, so those have stand-ins of their own.
"""

import dis
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from roundtrip.tracer.model_state import codes_in, names_in
from roundtrip.tracer.undo import override

# By the Python module's name, and the function's. Each gets the real function and the arguments.
REPLACEMENTS: dict[str, dict[str, Callable[..., Any]]] = {"torch": {}, "numpy": {}}
_TENSOR_TYPE: Any = type(torch.FloatTensor)
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def shadow_modules(functions: Iterable[FunctionType]) -> None:
    """For the time being, and only in the namespaces of the functions that make such a call."""
    names = {name for table in REPLACEMENTS.values() for name in table}
    for function in functions:
        space, used = function.__globals__, names_in(function.__code__)
        for name in used:
            item: Any = space.get(name)
            if type(item) is _TENSOR_TYPE and item.__name__ in names:
                override(space, name, TensorType(item))
            elif item is torch and any(other in names and other[1:].endswith("Tensor") for other in used):
                override(space, name, _stand_in(torch))
        for code in () if names.isdisjoint(used) else codes_in(function.__code__):
            for owner, name in _called_attributes(code).values():
                module = space.get(owner)
                if type(module) is ModuleType and name in REPLACEMENTS.get(module.__name__, ()):
                    override(space, owner, _stand_in(module))


@dataclass(frozen=True)
class TensorType:
    """It stands in for a type such as `torch.FloatTensor`."""

    real: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return REPLACEMENTS["torch"][self.real.__name__](self.real, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "real"), name)

    def __instancecheck__(self, item: Any) -> bool:
        return isinstance(item, self.real)

    def __eq__(self, other: object) -> bool:
        return other is self.real or (type(other) is TensorType and other.real is self.real)

    def __hash__(self) -> int:
        return hash(self.real)


def _stand_in(module: ModuleType) -> ModuleType:
    thread, table = threading.get_ident(), REPLACEMENTS[module.__name__]

    class Shadowed(ModuleType):
        def __getattr__(self, name: str) -> Any:
            real = getattr(module, name)
            if name not in table or threading.get_ident() != thread:
                return real
            if type(real) is _TENSOR_TYPE:
                return TensorType(real)
            frame = sys._getframe(1)
            return partial(table[name], real) if frame.f_lasti in _called_attributes(frame.f_code) else real

        def __setattr__(self, name: str, item: Any) -> None:
            setattr(module, name, item)

    return Shadowed(module.__name__)


@lru_cache(maxsize=4096)
def _called_attributes(code: CodeType) -> dict[int, tuple[str, str]]:
    """The two names of each `global.attribute(...)`, by the offset at which the attribute is loaded."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    found = {}
    for owner, load, after in zip(steps, steps[1:], steps[2:]):
        if owner.opname == "LOAD_GLOBAL" and load.opname in _ATTRIBUTE_LOADS:
            # Each version of Python has its own way of preparing a call.
            is_method = load.opname == "LOAD_METHOD" or "NULL" in load.argrepr
            has_null = "NULL" in owner.argrepr or (
                after.opname == "PUSH_NULL" and sys.version_info >= (3, 13)
            )
            if is_method or (has_null and after.opname not in _ATTRIBUTE_LOADS):
                found[load.offset] = owner.argval, load.argval
    return found
