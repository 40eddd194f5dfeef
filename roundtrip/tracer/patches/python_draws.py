"""The usual draws from `random` and `numpy.random` go on the tape, so that a loaded model makes them too."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from roundtrip.nn.draws import DRAWS, HOMES, dtype_of, global_random
from roundtrip.tracer.deferred import Deferred
from roundtrip.tracer.introspection.frames import is_importing
from roundtrip.tracer.model_state import is_library
from roundtrip.tracer.run import EXTRA_PATCHES
from roundtrip.tracer.shapes import Meta
from roundtrip.tracer.shapes.registry import Shaper, dim_of, shapes
from roundtrip.tracer.tracer import Tracer
from roundtrip.tracer.undo import redirect


def _patch(tracer: Tracer) -> None:
    for name in DRAWS:
        home, _, function = name.partition(".")
        redirect(HOMES[home], function, partial(_draw, tracer, name, getattr(HOMES[home], function)))
    for name in ("random.seed", "random.setstate", "numpy.seed", "numpy.set_state"):
        home, _, function = name.partition(".")
        redirect(HOMES[home], function, partial(_seed, tracer, getattr(HOMES[home], function)))
    for function, name in (("rand", "numpy.random"), ("randn", "numpy.standard_normal")):
        redirect(np.random, function, partial(_draw_by_sizes, tracer, name, getattr(np.random, function)))


def _is_by_model(tracer: Tracer) -> bool:
    """Whether it is the model's own code that has called the redirected function which asks."""
    caller = sys._getframe(3).f_globals.get("__name__")
    return bool(tracer.frames) and not is_library(caller) and not is_importing()


def _draw(tracer: Tracer, name: str, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    names = [*DRAWS[name], *(["size"] if name.startswith("numpy") else [])]
    given = DRAWS[name] | dict(zip(names, args)) | kwargs
    size = given.pop("size", None)
    if name == "numpy.randint" and given["high"] is None:
        given |= {"low": 0, "high": given["low"]}
    is_plain = len(args) <= len(names) and given.keys() == DRAWS[name].keys()
    if is_plain and _is_by_model(tracer) and all(isinstance(x, int | float) for x in given.values()):
        return _recorded(tracer, name, tuple(given.values()), size)
    return real(*args, **kwargs)


def _draw_by_sizes(tracer: Tracer, name: str, real: Callable[..., Any], /, *sizes: Any) -> Any:
    return _recorded(tracer, name, (), sizes or None) if _is_by_model(tracer) else real(*sizes)


def _recorded(tracer: Tracer, name: str, parameters: tuple[Any, ...], size: Any) -> Any:
    def refuse() -> None:
        raise tracer.refusal("it computes in NumPy with random numbers", "Draw them with `torch.rand`.")

    if size is None:
        return global_random(name, parameters).item()
    sizes = tuple(size) if isinstance(size, tuple | list) else (size,)
    return Deferred(global_random(name, parameters, sizes), refuse)


def _seed(tracer: Tracer, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not _is_by_model(tracer):
        return real(*args, **kwargs)
    advice = "Draw those numbers once, into a buffer, or set the seed outside the model."
    raise tracer.refusal("it sets the seed of a generator outside torch", advice)


@shapes("global_random")
def _shape(shaper: Shaper, name: str, parameters: Any, size: Any = None) -> Meta:
    return Meta(dtype_of(name), tuple(map(dim_of, size or ())))


EXTRA_PATCHES.append(_patch)
