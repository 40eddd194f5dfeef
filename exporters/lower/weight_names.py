"""The names of the weights' initializers: their paths, except for those that are the defaults of inputs."""

from dataclasses import dataclass, field

import torch

from roundtrip.ir.interface import tensors_by_path
from roundtrip.ir.program import Program
from roundtrip.onnx.record.writer import named_tensors


@dataclass
class Naming:
    # By path: each input's default, and the order of axes in which the input takes it.
    defaults: dict[str, tuple[torch.Tensor, tuple[int, ...] | None]] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)

    def of(self, path: str) -> str:
        return self.renamed.get(path, path)


def naming_of(program: Program) -> Naming:
    """An input whose tensor an edit has removed goes with it."""
    naming, interface = Naming(), program.interface
    if interface is None or not interface.defaults:
        return naming
    tensors = tensors_by_path(program.root)
    paths = {id(tensor): path for path, tensor in named_tensors(program.root).items()}
    for name, default in interface.defaults.items():
        tensor = tensors.get(default.path)
        if tensor is not None and (default.axes is None or len(default.axes) == tensor.ndim):
            path = paths[id(tensor)]
            naming.defaults[path], naming.renamed[path] = (tensor, default.axes), name
    inputs = set(naming.renamed.values())
    taken = inputs | set(paths.values())
    for path in sorted(inputs.intersection(paths.values()) - naming.renamed.keys()):
        name = path
        while name in taken:
            name += "_"
        taken.add(naming.renamed.setdefault(path, name))
    return naming
