"""The way in for other tools' files, stage by stage."""

import torch

from roundtrip.importers.costs import Broadcasts
from roundtrip.importers.defaults import Defaults
from roundtrip.importers.dequantize import dequantize as to_float
from roundtrip.importers.file_names import keep_file_names
from roundtrip.importers.flat import flat_program
from roundtrip.importers.nest import nest
from roundtrip.importers.opaque import strings_to_nodes
from roundtrip.importers.prepare import prepare
from roundtrip.importers.recognise import recognise
from roundtrip.onnxfile import OnnxFile
from roundtrip.program import fusing
from roundtrip.program.scope import Program


def import_program(
    file: OnnxFile,
    *,
    fuse: bool = True,
    dequantize: bool = False,
    device: str | torch.device = "cpu",
    keep_unknown: bool = False,
) -> Program:
    """What the file's nodes compute, as layers and torch calls with their tensors on `device`."""
    if keep_unknown:
        strings_to_nodes(file.proto.graph)
    defaults = Defaults(file, torch.device(device), dequantize)
    while True:
        file = defaults.file()
        graph = prepare(file, device, keep_unknown)
        defaults.note(graph)
        if dequantize:
            with Broadcasts():
                to_float(graph)
        recognise(graph)
        flat = flat_program(graph, file.proto)
        program = nest(flat)
        defaults.bind(program)
        if fuse:
            fusing.fuse(program)
        if defaults.locate(program):
            keep_file_names(program, flat, file.proto.graph)
            _move(program, torch.device(device))
            return program


def _move(program: Program, device: torch.device) -> None:
    """Large tensors were read straight to the device. Small ones were needed on the CPU until now."""
    if device.type == "cpu":
        return
    moved: dict[torch.Tensor, torch.Tensor] = {}
    for _, scope in program.root.walk():
        for tensors in (scope.parameters, scope.buffers):
            for name, tensor in tensors.items():
                if tensor is not None:
                    if tensor not in moved:
                        moved[tensor] = tensor.to(device)
                        if isinstance(tensor, torch.nn.Parameter):
                            moved[tensor] = torch.nn.Parameter(moved[tensor], tensor.requires_grad)
                    tensors[name] = moved[tensor]
