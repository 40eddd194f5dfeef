"""Replacing calls such as `torch.FloatTensor(n)` and `np.arange(n)`, which no function mode sees.

The model's code gets a stand-in for the Python module. It gives a replacement only where that is called at
once, so `isinstance(x, torch.Tensor)` and `x.type(torch.FloatTensor)` get the real thing.
"""

import dis
import sys
import threading
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from roundtrip.tracer.model_state import codes_in, names_in
from roundtrip.tracer.undo import override

# By the Python module's name, and the function's. Each gets the real function and the arguments.
REPLACEMENTS: dict[str, dict[str, Callable[..., Any]]] = {"torch": {}, "numpy": {}}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def shadow_modules(functions: Iterable[FunctionType]) -> None:
    """For the time being, and only in the namespaces of the functions that make such a call."""
    names = {name for table in REPLACEMENTS.values() for name in table}
    for function in functions:
        if names.isdisjoint(names_in(function.__code__)):
            continue
        for code in codes_in(function.__code__):
            for owner, name in _called_attributes(code).values():
                module = function.__globals__.get(owner)
                if type(module) is ModuleType and name in REPLACEMENTS.get(module.__name__, ()):
                    override(function.__globals__, owner, _stand_in(module))


def _stand_in(module: ModuleType) -> ModuleType:
    thread, table = threading.get_ident(), REPLACEMENTS[module.__name__]

    class Shadowed(ModuleType):
        def __getattr__(self, name: str) -> Any:
            real = getattr(module, name)
            if name not in table or threading.get_ident() != thread:
                return real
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
