"""What is replaced while a model is traced. Other threads get the original behaviour throughout."""

import builtins
import math
import random
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any

import numpy as np
import torch

from roundtrip.exporters.capture.standins import TracedNumber, TracedTensor

# One trace at a time, so that replacements are undone in the order that they were made.
LOCK = threading.RLock()

_DRAWS = "random uniform randint randrange choice choices shuffle sample gauss rand randn normal permutation binomial beta"
_MISSING = object()


@contextmanager
def redirect(home: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Send this thread's calls of a function to `replacement`."""
    original, thread = getattr(home, name), threading.get_ident()

    def choose(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    setattr(home, name, choose)
    try:
        yield
    finally:
        setattr(home, name, original)


@contextmanager
def no_outside_chance(refuse: Callable[..., Any]) -> Iterator[None]:
    """Python's and numpy's random numbers would be baked in as constants."""
    with ExitStack() as stack:
        for home in (random, np.random):
            for name in _DRAWS.split():
                if hasattr(home, name):
                    stack.enter_context(redirect(home, name, refuse))
        before = random.getstate()
        yield
        # `from random import random` goes round the redirects.
        if threading.active_count() == 1 and random.getstate() != before:
            random.setstate(before)
            refuse()


@contextmanager
def telling_if_exporting(answer: Callable[[], bool]) -> Iterator[None]:
    """Libraries keep paths for torch's own exporter, and ask whether to take them."""
    with redirect(torch.compiler, "is_exporting", answer), redirect(torch.compiler, "is_compiling", answer):
        yield


@contextmanager
def keeping_sizes_free(namespace: dict[str, Any]) -> Iterator[None]:
    """Shadow `len`, `int`, `float` and `math` in one Python module, as they would force a plain number."""
    shadows = {name: shadow for name, shadow in _BUILTINS.items() if name not in namespace}
    shadows |= {name: _LIBRARY[id(item)] for name, item in list(namespace.items()) if id(item) in _LIBRARY}
    before = {name: namespace.get(name, _MISSING) for name in shadows}
    namespace.update(shadows)
    try:
        yield
    finally:
        for name, item in before.items():
            if item is _MISSING:
                del namespace[name]
            else:
                namespace[name] = item


def _recorded(target: str, function: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and type(args[0]) is TracedTensor and target in ("int", "float"):
            args = (args[0].item(),)
        traced = next((arg for arg in args if isinstance(arg, TracedNumber)), None)
        if traced is None or kwargs or (target == "math.log" and args[1:]):
            return function(*args, **kwargs)
        if target in ("min", "max") and args[2:]:
            return reduce(call, args)
        return traced if target == traced.kind.__name__ else traced.tracer.numbers.apply(target, *args)

    return call


def _shadow_type(kind: type) -> type:
    """It converts like the function above, and is as good as the type in `isinstance` and `==`."""
    convert = _recorded(kind.__name__, kind)

    class Shadow(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return convert(*args, **kwargs)

        def __instancecheck__(cls, item: Any) -> bool:
            return isinstance(item, kind)

        def __eq__(cls, other: Any) -> bool:
            return other is kind or other is cls

        def __hash__(cls) -> int:
            return hash(kind)

    return Shadow(kind.__name__, (kind,), {})


_BUILTINS = {
    "len": lambda item: item.size(0) if type(item) is TracedTensor else len(item),
    "int": _shadow_type(int),
    "float": _shadow_type(float),
    **{name: _recorded(name, getattr(builtins, name)) for name in ("min", "max")},
}
_MATH = {name: _recorded(f"math.{name}", getattr(math, name)) for name in ("sqrt", "log", "log2", "pow")}
_LIBRARY: dict[int, Any] = {id(getattr(math, name)): shadow for name, shadow in _MATH.items()}
_LIBRARY[id(math)] = types.SimpleNamespace(**vars(math) | _MATH)
