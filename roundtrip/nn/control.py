"""If, Loop and Scan. Each runs eagerly, and is saved as that operator with its functions as the graphs."""

from collections.abc import Callable, Sequence
from itertools import count as counter
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function

Results = tuple[Any, ...]
# The dtype and shape of what a body adds to an output in each round. They matter when there are no rounds.
Empty = tuple[torch.dtype, Sequence[int]]


def cond(
    condition: torch.Tensor | bool, then: Callable[[], Results], otherwise: Callable[[], Results]
) -> Results:
    """The results of one function or of the other.

    >>> x = torch.ones(2)
    >>> roundtrip.nn.functional.cond(x.sum() > 0, lambda: (x + 1,), lambda: (x - 1,))
    (tensor([2., 2.]),)
    """
    if has_torch_function((condition,)):
        return handle_torch_function(cond, (condition,), condition, then, otherwise)
    return then() if condition else otherwise()


def loop(
    body: Callable[..., Results],
    count: torch.Tensor | None,
    keep_going: torch.Tensor,
    *state: Any,
    empty: Sequence[Empty] = (),
) -> Results:
    """Repeat `keep_going, *state, *rows = body(index, keep_going, *state)`, at most `count` times.

    Returns the last state, then each of the `rows` stacked. `empty` has an entry for each of those.

    >>> double = lambda index, keep_going, x: (x < 4, x * 2)
    >>> roundtrip.nn.functional.loop(double, None, torch.tensor(True), torch.tensor(1))
    (tensor(8),)
    """
    if has_torch_function((keep_going,)):
        return handle_torch_function(loop, (keep_going,), body, count, keep_going, *state, empty=empty)
    rounds = []
    for index in counter() if count is None else range(int(count)):
        if not keep_going:
            break
        keep_going, *results = body(torch.tensor(index, device=keep_going.device), keep_going, *state)
        state = tuple(results[: len(state)])
        rounds.append(results[len(state) :])
    return *state, *_stacked(rounds, empty, keep_going.device)


def for_range(
    body: Callable[..., Results],
    start: int,
    stop: int,
    step: int,
    *state: torch.Tensor,
    like: Sequence[torch.Tensor | None] = (),
) -> Results:
    """Run `*state, *rows = body(index, *state)` for each index in `range(start, stop, step)`.

    Returns the last state, then each of the `rows` stacked. `like` shows their shapes, for an empty range.

    >>> add = lambda index, total: (total + index, total)
    >>> roundtrip.nn.functional.for_range(add, 0, 4, 1, torch.tensor(0))
    (tensor(6), tensor([0, 0, 1, 3]))
    """
    if has_torch_function((stop,)):
        return handle_torch_function(for_range, (stop,), body, start, stop, step, *state, like=like)
    rounds = []
    for index in range(start, stop, step):
        results = body(index, *state)
        state = tuple(results[: len(state)])
        rounds.append(results[len(state) :])
    if not rounds:
        return *state, *(None if x is None else x.new_empty(0, *x.shape) for x in like)
    return *state, *map(torch.stack, zip(*rounds))


def scan(
    body: Callable[..., Results],
    state: Sequence[Any],
    inputs: Sequence[torch.Tensor],
    empty: Sequence[Empty] = (),
) -> Results:
    """Run `*state, *rows = body(*state, *slices)` along the first axis of the inputs.

    Returns the last state, then each of the `rows` stacked. `empty` has an entry for each of those.

    >>> add = lambda total, x: (total + x, total + x)
    >>> roundtrip.nn.functional.scan(add, [torch.tensor(0)], [torch.arange(4)])
    (tensor(6), tensor([0, 1, 3, 6]))
    """
    if has_torch_function(tuple(inputs)):
        return handle_torch_function(scan, inputs, body, state, inputs, empty=empty)
    rounds = []
    for slices in zip(*(tensor.unbind() for tensor in inputs), strict=True):
        results = body(*state, *slices)
        state = results[: len(state)]
        rounds.append(results[len(state) :])
    return *state, *_stacked(rounds, empty, inputs[0].device)


def _stacked(
    rounds: Sequence[Sequence[Any]], empty: Sequence[Empty], device: torch.device
) -> list[torch.Tensor]:
    if not rounds:
        return [torch.empty(0, *shape, dtype=dtype, device=device) for dtype, shape in empty]
    return [torch.stack(rows) for rows in zip(*rounds)]
