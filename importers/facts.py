"""What is known of a node and of a value while a graph is being read."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, final

import onnx
import onnx_ir as ir
import torch

from roundtrip.importers import arithmetic
from roundtrip.importers.constants import make_constant
from roundtrip.importers.valuetypes import Type


@dataclass(eq=False)
class Operation:
    """An operator with its attributes. Nodes that agree in all of this share one."""

    domain: str
    name: str
    opset: int
    outputs: int
    schema: onnx.defs.OpSchema | None
    protos: list[onnx.AttributeProto]
    # With the schema's defaults.
    attributes: list[ir.Attr]
    # Those that differ from the defaults, as a rule takes them.
    settings: dict[str, Any]
    # The output types that have been inferred, by input types.
    inferred: dict[Any, list[Type]] = field(default_factory=dict)

    @cached_property
    def values(self) -> dict[str, Any]:
        return {item.name: item.value for item in self.attributes}

    @cached_property
    def standard(self) -> str:
        """The name, if the operator is in the standard domain."""
        return "" if self.domain else self.name


@final
@dataclass(eq=False, slots=True)
class Fact:
    name: str
    type: Type
    # For a constant.
    tensor: torch.Tensor | None = None
    weight: bool = False
    # Whether a node that is not constant reads it.
    pinned: bool = False
    # Its elements, if it takes part in shape arithmetic.
    numbers: arithmetic.Numbers | None = None
    # What has been folded with it as the first input, so that a weight used twice stays one weight.
    folded: dict[Any, list[Fact]] | None = None
    # The file's `metadata_props` for it.
    notes: dict[str, str] | None = None
    # Made when the first node reads it: most constants are folded away before that.
    value: ir.Value | None = None

    def as_value(self) -> ir.Value:
        if self.value is None:
            assert self.tensor is not None
            self.value = make_constant(self.name, self.tensor, weight=self.weight, dtype=self.type.dtype)
            if self.notes:
                self.value.metadata_props.update(self.notes)
        return self.value


def constant_fact(name: str, tensor: torch.Tensor, dtype: int, weight: bool = False) -> Fact:
    return Fact(name, Type(dtype, tuple(tensor.shape)), tensor, weight, numbers=numbers_in(tensor, dtype))


def numbers_in(tensor: torch.Tensor, dtype: int) -> arithmetic.Numbers | None:
    small = dtype in arithmetic.DTYPES and tensor.ndim <= 1 and tensor.numel() <= arithmetic.LONGEST
    return tensor.tolist() if small and not tensor.is_meta else None
