"""Making a few rounds of a loop look like thousands, to find out whether the model's code counts them."""

import gc
import inspect
import itertools
from collections.abc import Container, Iterable, Iterator
from types import FrameType
from typing import Any

from roundtrip.ir.graph import leaves
from roundtrip.ir.tape import Var
from roundtrip.tracer.introspection.frames import called_names, is_own, model_frames
from roundtrip.tracer.introspection.liveness import live_locals
from roundtrip.tracer.model_state import is_library
from roundtrip.tracer.proxy import TracedTensor

# How often a list then has the first round's item. With two more rounds, its length is a prime.
COPIES = 4097
_COUNTERS = frozenset({"enumerate", "zip", "next", "itertools", *vars(itertools)})


def frames_in_loop(frame: FrameType) -> list[FrameType]:
    """That of a `for` and, if it is a generator's, those that take its items."""
    frames = [frame]
    outer = filter(is_own, itertools.dropwhile(lambda each: each is not frame.f_back, model_frames()))
    for consumer in outer:
        code = frames[-1].f_code
        if not (code.co_flags & inspect.CO_GENERATOR or (frames[1:] and code.co_name.endswith("comp>"))):
            break
        frames.append(consumer)
    return frames


def may_count_unseen(frames: list[FrameType]) -> bool:
    """Whether an iterator, whose position no variable shows, may move on in each round."""
    own, *consumers = (called_names(frame.f_code) for frame in frames)
    held = leaves([item for name, item in live_locals(frames[0]).items() if name.isidentifier()], object)
    has_iterator = any(isinstance(item, Iterator) for item in held)
    return ("next" in own and has_iterator) or any(names & _COUNTERS for names in consumers)


def lengthen_lists(first: Container[Var], second: Container[Var], older: Iterable[Any]) -> None:
    """Repeat the first round's item in each list that has grown at one end in both rounds.

    No variable holds a comprehension's list, so the collector is asked. `older` may be from before its pause.
    """
    objects = [*gc.get_objects(None if gc.isenabled() else 0), *older]
    for items in {id(item): item for item in objects if type(item) is list}.values():
        for at, ends in ((-1, items[-2:]), (1, items[1::-1])):
            if ends[1:] and _has(ends[1], second) and _has(ends[0], first):
                items[at:at] = ends[:1] * (COPIES - 1)


def tensors_in(item: Any, depth: int = 3) -> list[TracedTensor]:
    kind = type(item)
    if kind is TracedTensor:
        return [item]
    if not issubclass(kind, tuple | list | dict):
        item = {} if is_library(kind.__module__) else getattr(item, "__dict__", {})
    parts = list(itertools.islice(item.values() if isinstance(item, dict) else item, 32)) if depth else ()
    return [x for part in parts for x in tensors_in(part, depth - 1)]


def _has(item: Any, values: Container[Var]) -> bool:
    return any(x.value in values for x in tensors_in(item))
