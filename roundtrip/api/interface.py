"""`interface`: the inputs, outputs, opset and metadata of a model's file."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from roundtrip.errors import ExportError
from roundtrip.exporters.pipeline import DEFAULT_OPSET
from roundtrip.ir.graph import leaves
from roundtrip.ir.interface import interface_of
from roundtrip.ir.program import TensorSpec
from roundtrip.tracer import capture


@dataclass(frozen=True)
class Port:
    """An input or an output. In its shape an int is a fixed axis, and a name or None a dynamic one."""

    name: str
    dtype: torch.dtype
    shape: tuple[int | str | None, ...] | None


@dataclass(frozen=True)
class ModelInterface:
    inputs: list[Port]
    outputs: list[Port]
    opset: int
    metadata: dict[str, str]


def interface(model: nn.Module, example: Any = None) -> ModelInterface:
    """The `inputs`, `outputs`, `opset` and `metadata` that `save` would give a model's file.

    Each input and output has a `name`, a `dtype` and a `shape`. A model that was loaded or edited needs no
    example, and nor does a module that passes its inputs on to one.

    >>> model = roundtrip.load(roundtrip.to_onnx(nn.Linear(4, 2), shapes=[("batch", 4)], opset=17))
    >>> found = roundtrip.interface(model)
    >>> found.outputs, found.opset
    ([Port(name='output', dtype=torch.float32, shape=('batch', 2))], 17)
    """
    try:
        # Trace even a loaded model, since assigning a new layer may have changed its outputs.
        examples = [] if example is None else [example]
        found = capture(model, examples, training=False, eval_only=True).program.interface
    except ExportError:
        if example is not None or not isinstance(model, nn.Module) or (found := interface_of(model)) is None:
            raise
    assert found is not None
    inputs, outputs = (
        [Port(spec.name, spec.dtype, spec.shape) for spec in leaves(side, TensorSpec)]
        for side in (found.inputs, found.outputs)
    )
    return ModelInterface(inputs, outputs, found.opset or DEFAULT_OPSET, dict(found.metadata))
