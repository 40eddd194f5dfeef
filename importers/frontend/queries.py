"""Helpers that look up the sizes, constants and readers of a prepared graph's values."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod

import numpy as np
import torch

from roundtrip.importers.frontend.constants import constant
from roundtrip.importers.frontend.stated_kinds import is_temperature
from roundtrip.onnx.graph import Node, Value

# A fixed size, a symbolic size, or None. Equal names are equal sizes.
Dim = int | str | None


@dataclass(frozen=True)
class Weight:
    """A floating-point constant."""

    value: Value
    tensor: torch.Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def name(self) -> str:
        return self.value.name

    @property
    def transposed(self) -> "Weight":
        return Weight(self.value, self.tensor.T)

    def reshape(self, *shape: int) -> "Weight":
        return Weight(self.value, self.tensor.reshape(shape))

    def lies_along(self, axis: int, size: int, rank: int) -> bool:
        """Whether, broadcast against a tensor of this rank, it is one value for each entry of `axis`."""
        shape = (1,) * (rank - len(self.shape)) + self.shape
        return len(shape) == rank and shape[axis] == size == prod(shape)


def dims(value: Value) -> tuple[Dim, ...]:
    """The sizes of a value's axes. Empty for a scalar, and if the rank is unknown."""
    return value.type.shape or ()


def same_dims(one: tuple[Dim, ...], other: tuple[Dim, ...]) -> bool:
    return bool(one) and None not in one and one == other


def only_reader(value: Value) -> Node | None:
    """The one node that reads a value's elements. Others may read its shape."""
    readers = [node for node in value.readers() if node.op_type != "Shape"]
    return readers[0] if len(readers) == 1 and not value.is_output else None


def scalar(value: Value | None) -> float | None:
    """The number in a constant of one element, unless it was learnt."""
    tensor = constant(value)
    if tensor is None or tensor.numel() != 1 or tensor.is_meta or tensor.is_complex():
        return None
    return None if value and is_temperature(value) else float(tensor.item())


@lru_cache(maxsize=256)
def tidy(number: float) -> float:
    """The shortest decimal for a float32: the author wrote 1e-05, not 9.999999747378752e-06."""
    short = float(str(np.float32(number))) if abs(number) < 1e38 else number
    return short if abs(number) < 1e38 and float(np.float32(short)) == number else number
