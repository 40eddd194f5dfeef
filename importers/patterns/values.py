"""What is known of a prepared graph's values and nodes."""

from dataclasses import dataclass
from functools import cache, lru_cache
from math import prod
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch

from roundtrip.importers.recognised import constant

Value = ir.Value
# A fixed size, the name of a free one, or None. Equal names are equal sizes.
Dim = int | str | None


@dataclass(frozen=True)
class Weight:
    """A floating-point constant."""

    value: ir.Value
    tensor: torch.Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def name(self) -> str:
        return self.value.name or ""

    @property
    def transposed(self) -> "Weight":
        return Weight(self.value, self.tensor.T)

    def reshape(self, *shape: int) -> "Weight":
        return Weight(self.value, self.tensor.reshape(shape))

    def lies_along(self, axis: int, size: int, rank: int) -> bool:
        """Whether, broadcast against a tensor of this rank, it is one value for each entry of `axis`."""
        shape = (1,) * (rank - len(self.shape)) + self.shape
        return len(shape) == rank and shape[axis] == size == prod(shape)


def dims(value: ir.Value) -> tuple[Dim, ...]:
    """The sizes of a value's axes. Empty for a scalar, and if the rank is unknown."""
    return (
        tuple([dim if isinstance(dim, int) else dim.value for dim in value.shape.dims]) if value.shape else ()
    )


def same_dims(one: tuple[Dim, ...], other: tuple[Dim, ...]) -> bool:
    return bool(one) and None not in one and one == other


def only_reader(value: ir.Value) -> ir.Node | None:
    """The one node that reads a value's elements. Others may read its shape."""
    readers = [node for node in value.consumers() if node.op_type != "Shape"]
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def scalar(value: ir.Value | None) -> float | None:
    """The number in a constant of one element."""
    tensor = constant(value)
    if tensor is None or tensor.numel() != 1 or tensor.is_meta or tensor.is_complex():
        return None
    return float(tensor.item())


@lru_cache(maxsize=256)
def tidy(number: float) -> float:
    """The shortest decimal for a float32: the author wrote 1e-05, not 9.999999747378752e-06."""
    short = float(str(np.float32(number))) if abs(number) < 1e38 else number
    return short if abs(number) < 1e38 and float(np.float32(short)) == number else number


def input_names(node: ir.Node) -> tuple[str, ...]:
    return _schema(node.op_type, node.version)[0]


def defaults(node: ir.Node) -> dict[str, Any]:
    return _schema(node.op_type, node.version)[1]


def attributes(node: ir.Node) -> dict[str, Any]:
    """All attributes, with defaults filled in, and lists as tuples."""
    return defaults(node) | {name: _plain(item.value) for name, item in node.attributes.items()}


@cache
def _schema(operator: str, opset: int | None) -> tuple[tuple[str, ...], dict[str, Any]]:
    schema = onnx.defs.get_schema(operator, opset or onnx.defs.onnx_opset_version())
    given = {name: item.default_value for name, item in schema.attributes.items() if item.default_value.type}
    found = {name: _plain(onnx.helper.get_attribute_value(item)) for name, item in given.items()}
    return tuple(item.name for item in schema.inputs), found


def _plain(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return tuple([part.decode() if type(part) is bytes else part for part in item])
    return item.decode() if isinstance(item, bytes) else item
