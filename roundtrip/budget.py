"""The time and memory that loading may take, in proportion to the file's size.

Work is counted and not timed, so a file loads on every machine or on none. A step is about a microsecond.
Wherever a few bytes can ask for a lot of work, the loader first calls `spend` or `allocate`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from roundtrip import limits
from roundtrip.errors import FileError

# What things cost, as measured over all stages from reading to generated code.
NODE_STEPS = 40
CALL_STEPS = 50
MODULE_STEPS = 120
ITEM_STEPS = 6
ELEMENTS_PER_STEP = 50


class Budget:
    """`external_size` is called only if the file's own size is not enough, since it may start a download."""

    def __init__(self, size: int, external_size: Callable[[], int]) -> None:
        self.steps = self.bytes = 0
        self._size = size
        self._external_size: Callable[[], int] | None = external_size

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > self._most_steps():
            self._extend("nodes, operands and sizes", "FREE_STEPS")
            self.spend(0)

    def try_spend(self, steps: int) -> bool:
        # Half is kept for the work that cannot wait.
        if fits := self.steps + steps <= self._most_steps() // 2:
            self.steps += steps
        return fits

    def allocate(self, count: int) -> None:
        self.bytes += count
        if self.bytes > limits.FREE_BYTES + limits.BYTES_PER_BYTE * self._size:
            self._extend("sparse, repeated and computed constants", "FREE_BYTES")
            self.allocate(0)

    def _most_steps(self) -> int:
        return limits.FREE_STEPS + limits.STEPS_PER_BYTE * self._size

    def _extend(self, cause: str, limit: str) -> None:
        if self._external_size is None:
            raise FileError(
                f"its {cause} expand past the limit for a file of {self._size:,} bytes. "
                f"If you trust it, raise `roundtrip.limits.{limit}`."
            )
        self._size += self._external_size()
        self._external_size = None


_current: ContextVar[Budget | None] = ContextVar("budget", default=None)


@contextmanager
def charged_to(budget: Budget) -> Iterator[None]:
    token = _current.set(budget)
    try:
        yield
    finally:
        _current.reset(token)


def spend(steps: int) -> None:
    """Count work against the file that is open, if there is one. Raises `FileError` past its limit."""
    if budget := _current.get():
        budget.spend(steps)


def try_spend(steps: int) -> bool:
    """The same for work that can be left to `forward`. False if it should be."""
    return budget.try_spend(steps) if (budget := _current.get()) else True


def copy(tensor: torch.Tensor) -> torch.Tensor:
    """A clone whose memory is counted."""
    allocate(0 if tensor.is_meta else tensor.nbytes)
    return tensor.clone()


def allocate(count: int) -> None:
    """Like `spend`, for bytes of tensors."""
    if budget := _current.get():
        budget.allocate(count)
