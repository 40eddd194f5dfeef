"""Which of a model's inputs and outputs is which of a file's: by name if all agree, and else in order."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import torch
from torch import nn

from roundtrip.exporters.lower.serialise import NEXT
from roundtrip.ir.graph import leaves
from roundtrip.ir.interface import interface_of
from roundtrip.ir.program import TensorSpec
from roundtrip.tracer.containers import flattened, tensors_in
from roundtrip.tracer.inputs import named_leaves, split_example
from roundtrip.tracer.introspection.parameters import by_name

# An output's name, the model's tensor and the file's.
Pair = tuple[str, torch.Tensor, torch.Tensor]


class PairingError(Exception):
    """The two cannot be compared, for the reason in the message."""


def feeds_for(model: nn.Module, example: Any, inputs: Sequence[onnx.ValueInfoProto]) -> dict[str, Any]:
    names, arguments = [value.name for value in inputs], by_name(model, *split_example(example))
    given = dict(named_leaves(flattened(arguments, lambda tensor: tensor), "", torch.Tensor))
    if len(arguments) == len(names) and not all(value.type.HasField("tensor_type") for value in inputs):
        given = arguments  # Sequences and optionals go in whole.
    if len(given) != len(names):
        raise PairingError(f"the file takes {names}, but the example has the tensors {list(given)}.")
    # A loaded model's inputs have the names of the file that it came from.
    interface = interface_of(model)
    known = [spec.name for spec in leaves(interface.inputs, TensorSpec)] if interface else []
    order = next((keys for keys in (known, list(given)) if sorted(keys) == sorted(names)), names)
    return dict(zip(order, given.values()))


def output_pairs(
    output: Any, results: dict[str, Any], buffers: Mapping[str, torch.Tensor] = {}
) -> list[Pair]:
    """After its results, a file gives the new value of each buffer that a call changes."""
    tree = flattened(output, lambda tensor: tensor)
    state = {
        name: results[name] for name in list(results)[len(tensors_in(output)) :] if name.startswith(NEXT)
    }
    results = {name: item for name, item in results.items() if name not in state}
    named = dict(named_leaves(tree, "", torch.Tensor))
    order = named if named.keys() == results.keys() else results
    theirs = deque((name, tensor) for name in order for tensor in tensors_in(results[name]))
    count, pairs = len(theirs), []
    # A number that the model returns is a tensor in the file. Some exporters leave a constant out.
    numbers = count - len(tensors_in(output))
    for ours in leaves(tree, object):
        if isinstance(ours, int | float) and numbers > 0 and _is_number(theirs[0][1], ours):
            ours, numbers = torch.tensor(ours, dtype=theirs[0][1].dtype), numbers - 1
        if isinstance(ours, torch.Tensor) and theirs:
            name, tensor = theirs.popleft()
            pairs.append((name, ours, tensor))
    if numbers or not pairs:
        raise PairingError(f"the file gives {count} tensors, and the model {len(tensors_in(output))}.")
    after = {f"{NEXT}{name}": buffer for name, buffer in buffers.items()}
    return pairs + [(name, after[name], tensor) for name, tensor in state.items() if name in after]


def _is_number(tensor: torch.Tensor, number: float) -> bool:
    if tensor.ndim or tensor.is_floating_point() != (type(number) is float):
        return False
    return bool(torch.isclose(tensor.double(), torch.tensor(number, dtype=torch.float64), 1e-3))
