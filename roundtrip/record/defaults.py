"""Which of a restored model's tensors are the defaults of inputs. The graph itself shows that."""

import onnx
import torch

from roundtrip.program.encoding import Json
from roundtrip.program.interface import tensors_by_path
from roundtrip.program.scope import Default, Scope


def defaults_of(
    graph: onnx.GraphProto, outputs: int, entries: Json, tensors: dict[str, torch.Tensor], root: Scope
) -> dict[str, Default]:
    """`outputs` is how many the model returns. Any others are the new values of buffers, which are state."""
    state = {item.name.partition(".")[2] for item in graph.output[outputs:]}
    names = [item.name for item in graph.input if item.name in tensors and item.name not in state]
    paths = {id(tensor): path for path, tensor in tensors_by_path(root).items()} if names else {}
    defaults = {}
    for name in names:
        if (path := paths.get(id(tensors[name]))) is not None:
            order = entries[name].get("permute", [])
            defaults[name] = Default(path, tuple(map(order.index, range(len(order)))) or None)
    return defaults
