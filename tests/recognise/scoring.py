"""How much of a torch model came back from its file."""

from dataclasses import dataclass

import torch
from onnx import numpy_helper

from roundtrip.ir.layers import CONTAINERS, LAYERS, stock_base


@dataclass
class Score:
    layers: int
    # The paths of the layers that came back as another type, or as none.
    missed: list[str]
    names: int
    # The original's keys that the file holds and the loaded model lacks.
    lost: list[str]


def layers_left(original, example, file):
    """The stock type of each weighted layer that the output depends on, less the folded BatchNorms."""
    original(*example).sum().backward()
    vectors = [item for item in file.graph.initializer if len(item.dims) == 1]
    stored = [torch.tensor(numpy_helper.to_array(item)) for item in vectors]

    def is_left(module):
        if getattr(module, "running_var", None) is not None:
            return any(module.running_var.equal(item) for item in stored)
        return any(parameter.grad is not None for parameter in module.parameters())

    kinds = {path: stock_base(type(module)) for path, module in original.named_modules() if is_left(module)}
    return {path: kind for path, kind in kinds.items() if kind not in CONTAINERS}


def score(original, example, file, loaded):
    layers, own = layers_left(original, example, file), dict(loaded.named_modules(remove_duplicate=False))
    missed = [path for path, kind in layers.items() if type(own.get(path)) is not LAYERS[kind]]
    names = original.state_dict().keys() & {item.name for item in file.graph.initializer}
    return Score(len(layers), missed, len(names), sorted(names - loaded.state_dict().keys()))
