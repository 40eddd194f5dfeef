"""A node that stands for several standard ones, and the means to add those in its place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from onnx import helper

from roundtrip.importers.binding import bind
from roundtrip.importers.frontend import operations
from roundtrip.importers.frontend.constants import make_constant
from roundtrip.onnx.graph import Operation, Value

Input = Value | None
Outputs = Sequence[Input] | None

_OPSET = 23


@dataclass
class FusedNode:
    operation: Operation
    name: str
    outputs: list[str]
    # Adds a node of this name to the graph, and returns its outputs.
    emit: Callable[[Operation, list[Input], str], list[Value]]

    @property
    def settings(self) -> dict[str, Any]:
        return self.operation.settings

    def only(self, *names: str) -> dict[str, Any]:
        return {name: self.settings[name] for name in names if name in self.settings}

    def gives(self, *outputs: int) -> bool:
        """Whether it has no outputs but these."""
        return all(index in outputs for index, name in enumerate(self.outputs) if name)

    @property
    def last(self) -> str:
        """The name for its last part. A fused node's output is still called after the node that made it."""
        return self.outputs[0] if "/" in self.outputs[0] else ""

    def add(self, operator: str, *inputs: Input, name: str = "", **attributes: Any) -> Value:
        # Clip's bounds were attributes until opset 11.
        operation = new_operation("", operator, 6 if operator == "Clip" else _OPSET, attributes, 1)
        return self.emit(operation, trimmed(inputs), name)[0]

    def biased(self, x: Value, bias: Input) -> Value:
        """The sum is in the same module as the product that it was taken from."""
        return self.add("Add", x, bias, name=x.producer.name if x.producer else "") if bias else x

    def add_several(self, operator: str, outputs: int, *inputs: Input, **attributes: Any) -> list[Value]:
        return self.emit(new_operation("", operator, _OPSET, attributes, outputs), trimmed(inputs), "")

    def named(self, results: Outputs) -> Outputs:
        """Those of the parts' results that are its outputs, under their names."""
        for value, name in zip(results or (), self.outputs):
            if value and value.producer and not value.names:
                value.name = name
        return results and results[: len(self.outputs)]


def new_operation(domain: str, name: str, opset: int, attributes: dict[str, Any], outputs: int) -> Operation:
    operation = operations.make(domain, name, opset, attributes, outputs)
    operation.protos = [helper.make_attribute(*item) for item in attributes.items() if item[1] != []]
    operation.rule = bind(domain, name, opset, operation.settings, outputs)
    return operation


def trimmed(inputs: Sequence[Input]) -> list[Input]:
    return list(inputs[: max(index for index, value in enumerate(inputs) if value) + 1])


def literal(numbers: Any, dtype: torch.dtype = torch.int64) -> Value:
    return make_constant("", torch.tensor(numbers, dtype=dtype), weight=False)


def is_stored(weight: Input, rank: int) -> bool:
    return weight is not None and weight.constant is not None and weight.constant.ndim == rank
