"""A `for` over the places at which a mask is true, as over the experts that were hit.

The mask's length is fixed, so the loop becomes a `cond` for each place.
"""

import re
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from roundtrip.ir.functions import ASSIGN
from roundtrip.ir.tape import ALIAS, Body, Var, root_of, steps_in
from roundtrip.tracer.control.copying import results_of
from roundtrip.tracer.control.python_state import StateWalker
from roundtrip.tracer.control.sequences import slices
from roundtrip.tracer.introspection.bytecode import is_iterated
from roundtrip.tracer.introspection.frames import own_frame
from roundtrip.tracer.introspection.liveness import live_locals, loop_body
from roundtrip.tracer.introspection.torch_state import without_modes
from roundtrip.tracer.model_state import ModelState
from roundtrip.tracer.proxy import TracedNumber, TracedTensor
from roundtrip.tracer.tensor_queries import handles, to_list
from roundtrip.tracer.tracer import EXTENSIONS, Refusal, Tracer
from roundtrip.tracer.unknown_sizes import either, record

_KEEPS_ELEMENTS = re.compile(r"\w+\.(flatten|ravel|squeeze|view|reshape|detach|cpu)")
_FINDS_PLACES = re.compile(r"\w+\.(nonzero|argwhere|where)")


def _mask_length(tracer: Tracer, x: torch.Tensor) -> int | None:
    """If `x` lists where a vector of a fixed length is true, that length."""
    value = tracer.value(x)
    if not value.shape or set(value.shape[1:]) - {1} or tracer.history.writes(value):
        return None
    while (step := value.step) and step.args and type(step.args[0]) is Var:
        if _FINDS_PLACES.fullmatch(step.target) and not (step.target.endswith("where") and step.args[1:]):
            shape = [tracer.sizes.simplify(dim) for dim in step.args[0].shape or ()]
            return shape[0] if len(shape) == 1 and type(shape[0]) is int else None
        is_column = step.target == "Tensor.__getitem__" and repr(step.args[1]) == repr((slice(None), 0))
        if not (is_column or step.target == ALIAS or _KEEPS_ELEMENTS.fullmatch(step.target)):
            return None
        value = step.args[0]
    return None


def _refusal(tracer: Tracer, obstacle: str) -> Refusal:
    advice = "Loop over the whole range, and select with the mask inside the loop."
    return tracer.refusal(f"its loop over the places that a mask selects {obstacle}", advice)


def _rounds(tracer: Tracer, places: torch.Tensor, length: int, item: Callable[[int], Any]) -> Iterator[Any]:
    """What the loop's body does while this is suspended goes into one side of a `cond`."""
    loop, frame = own_frame(), tracer.frame
    is_selected = (places.reshape(-1, 1) == torch.arange(length, device=places.device)).any(0)
    with without_modes():
        state = ModelState(frame.module)
    for place in range(length):
        test, given = tracer.value(is_selected[place]), item(place)
        before = _variables(loop, state)
        outer, lenders, equal = frame.steps, dict(frame.lenders), dict(tracer.sizes.equal)
        steps = frame.steps = list[Any]()
        try:
            yield given
        except GeneratorExit:
            if tracer.frames and frame.steps is steps:
                frame.steps = outer + steps
                _refusal(tracer, "ends early, or fails")
            raise
        frame.steps, frame.lenders, tracer.sizes.equal = outer, lenders, equal
        after = _variables(loop, state)
        if before[0] != after[0] or any(step.target == ASSIGN for step in steps_in(*steps)):
            raise _refusal(tracer, "changes something other than a tensor in a variable")
        with without_modes():
            _join(
                tracer, test, steps, [(old, new) for old, new in zip(before[1], after[1]) if old is not new]
            )


def _variables(loop: FrameType, state: ModelState) -> tuple[Any, list[Any]]:
    """The structure of what the code will read again, apart from the loop's own variable, and its tensors."""
    tensors: list[Any] = []

    def leaf(item: Any) -> tuple[Any, Any]:
        if isinstance(item, torch.Tensor):
            tensors.append(item)
            return None, item
        return item.value if isinstance(item, TracedNumber) else repr(item), item

    own = [step.argval for step in loop_body(loop)[:1]]
    variables = {name: item for name, item in live_locals(loop).items() if name not in own}
    with without_modes():
        attributes = {where: change.current() for where, change in state.changes().items()}
        return StateWalker(state).walk([variables, attributes], leaf)[0], tensors


def _join(tracer: Tracer, test: Var, steps: list[Any], replaced: list[tuple[Any, Any]]) -> None:
    """Record the `cond`. Each proxy that the round has put in a variable then stands for its result."""
    made, pairs = set(results_of(steps)), dict[int, tuple[Var, Any, Var]]()
    for old, new in replaced:
        was = tracer.value(old)
        merged = either(tracer, new.value, was) if type(new) is TracedTensor and new.value in made else None
        if merged is None or new.ndim != old.ndim or pairs.get(id(new), [was])[0] is not was:
            raise _refusal(tracer, "gives a variable an earlier tensor, or one of another dtype or rank")
        if _is_written_in_place(new.value, was):
            new.value = was
        else:
            pairs[id(new)] = was, new, merged
    olds, news, results = zip(*pairs.values()) if pairs else ((), (), ())
    sides = Body((), steps, tuple(new.value for new in news)), Body((), [], olds)
    record(tracer, "cond", (test, *sides), {}, results)
    for new, result in zip(news, results):
        new.value = result


def _is_written_in_place(new: Var, old: Var) -> bool:
    """As in `total += row`."""
    while new is not old and new.step and new.step.writes and root_of(new) is root_of(old):
        new = new.step.writes
    return new is old


class _SelectedList:
    """What `tolist` gives for the places. It can only be looped over."""

    __slots__ = ("length", "places", "tracer")

    def __init__(self, tracer: Tracer, places: torch.Tensor, length: int) -> None:
        self.tracer, self.places, self.length = tracer, places, length

    def __iter__(self) -> Iterator[int]:
        if not is_iterated(own_frame()):
            raise _refusal(self.tracer, "is not a plain `for`")
        return _rounds(self.tracer, self.places, self.length, int)

    def __bool__(self) -> bool:
        return bool(self.places.size(0) > 0)


def _to_list(tracer: Tracer, x: torch.Tensor) -> Any:
    if x.ndim == 1 and (length := _mask_length(tracer, x)) is not None and tracer.history.varies(x.value):  # type: ignore[attr-defined]
        return _SelectedList(tracer, x, length)
    return to_list(tracer, torch.Tensor.tolist, x)


@handles("unbind")
def unbind(tracer: Tracer, function: Any, *args: Any, **kwargs: Any) -> Any:
    """`Tensor.__iter__` comes this way, for a loop over selected places or over a dynamic axis."""
    given: dict[str, Any] = {"dim": 0} | dict(zip(("input", "dim"), args)) | kwargs
    x, axis = given["input"], given["dim"]
    if (length := _mask_length(tracer, x)) is not None and is_iterated(own_frame()):
        shape = (1,) * (x.ndim - 1)
        return _rounds(
            tracer, x, length, lambda at: torch.full(shape, at, dtype=torch.int64, device=x.device)
        )
    found = slices(tracer, x, axis, lambda index: x.select(axis, index))
    return tracer.call(function, args, kwargs) if found is None else found


EXTENSIONS[torch.Tensor.tolist] = _to_list
