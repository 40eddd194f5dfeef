"""The import pipeline, which runs the stages that turn another tool's ONNX file into a Program."""

import torch

from roundtrip.importers.frontend.branch_weights import share_between_branches
from roundtrip.importers.frontend.class_labels import look_up_names_apart, take_off_maps
from roundtrip.importers.frontend.costs import Broadcasts
from roundtrip.importers.frontend.dequantize import dequantize as to_float
from roundtrip.importers.frontend.fixed_tensors import mark_fixed
from roundtrip.importers.frontend.opaque import strings_to_nodes
from roundtrip.importers.frontend.prepare import prepare
from roundtrip.importers.frontend.tied_tables import fold_tied_transposes
from roundtrip.importers.frontend.unfuse import unfuse
from roundtrip.importers.hierarchy.file_names import keep_file_names
from roundtrip.importers.hierarchy.input_defaults import Defaults
from roundtrip.importers.hierarchy.nest import nest
from roundtrip.importers.patterns.gradients import guard_gradients
from roundtrip.importers.patterns.recognise import recognise
from roundtrip.importers.translate.flat import flat_program
from roundtrip.ir import fusion
from roundtrip.ir.program import Program
from roundtrip.onnx.io import OnnxFile


def import_program(
    file: OnnxFile,
    *,
    fuse: bool = True,
    dequantize: bool = False,
    device: str | torch.device = "cpu",
    keep_unknown: bool = False,
) -> Program:
    """What the file's nodes compute, as layers and torch calls with their tensors on `device`."""
    keys = take_off_maps(file.proto.graph)
    look_up_names_apart(file.proto.graph, keep_unknown)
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
            unfuse(graph)
        share_between_branches(graph)
        fold_tied_transposes(graph)
        mark_fixed(graph)
        recognise(graph)
        guard_gradients(graph)
        flat = flat_program(graph, file.proto, keys)
        program = nest(flat)
        defaults.bind(program)
        if fuse:
            fusion.fuse(program)
        if defaults.locate(program):
            keep_file_names(program, flat, file.proto.graph)
            _move(program, torch.device(device))
            return program


def _move(program: Program, device: torch.device) -> None:
    """Large tensors were read straight to the device. Small ones were needed on the CPU until now."""
    if device.type == "cpu":
        return
    moved: dict[torch.Tensor, torch.Tensor] = {}
    for _, spec in program.root.walk():
        for tensors in (spec.parameters, spec.buffers):
            for name, tensor in tensors.items():
                if tensor is not None:
                    if tensor not in moved:
                        moved[tensor] = tensor.to(device)
                        if isinstance(tensor, torch.nn.Parameter):
                            moved[tensor] = torch.nn.Parameter(moved[tensor], tensor.requires_grad)
                    tensors[name] = moved[tensor]
