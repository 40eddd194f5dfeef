"""The Program that a file's record describes."""

from typing import Any

import onnx
import torch
from torch import nn

from roundtrip.ir.encoding import Json, decode, decode_class_spec, decode_fields, literal
from roundtrip.ir.graph import Attr, Tree
from roundtrip.ir.interface import tensors_by_path
from roundtrip.ir.memory_layout import as_real, memory_order
from roundtrip.ir.program import ClassSpec, Default, Interface, ModuleSpec, Program, SavedCall, TensorSpec
from roundtrip.onnx.dtypes import to_numpy
from roundtrip.onnx.io import OnnxFile
from roundtrip.onnx.metadata import user_metadata
from roundtrip.onnx.protos import domain_of
from roundtrip.onnx.record.compression import UnusableRecord
from roundtrip.onnx.record.digest import RECORD_KEY
from roundtrip.onnx.record.provenance import changed_weights, read_provenance, stored_names
from roundtrip.onnx.record.validation import checked_record


def has_record(proto: onnx.ModelProto) -> bool:
    return any(entry.key == RECORD_KEY for entry in proto.metadata_props)


def restore(file: OnnxFile, device: torch.device) -> tuple[Program, list[str]]:
    """The Program, and the names of the weights that have been changed since it was saved."""
    record = checked_record(file)
    class_specs = [decode_class_spec(data) for data in record["blueprints"]]
    tensors = _tensors(file, record["tensors"], device)
    specs: list[ModuleSpec] = []
    shared = [literal(decode(data)) for data in record.get("shared", ())]
    for entry in record["scopes"]:
        specs.append(_module_spec(entry, specs, class_specs, tensors))
        specs[-1].plain = {name: _attribute(data, shared) for name, data in entry.get("plain", {}).items()}
        specs[-1].reads = {name: at and [*map(int, at)] for name, at in entry.get("reads", {}).items()}
    opset = next(entry.version for entry in file.proto.opset_import if not domain_of(entry))
    inputs, outputs = literal((decode_fields(record["inputs"]), decode(record["outputs"])), TensorSpec)
    defaults = defaults_of(file.proto.graph, len(outputs), record["tensors"], tensors, specs[-1])
    metadata, written = user_metadata(file.proto), read_provenance(file.proto)
    keeps_sizes = written.get("keeps_sizes") is True
    calls = tuple(
        SavedCall(call["method"], literal(decode_fields(call["inputs"]), TensorSpec))
        for call in record.get("calls", ())
    )
    interface = Interface(
        inputs,
        outputs,
        opset,
        metadata,
        record["training"],
        defaults=defaults,
        calls=calls,
        target="onnxruntime" if record.get("target") == "onnxruntime" else "onnx",
        keeps_sizes=keeps_sizes,
    )
    stored = {name: tensors[name] for name in stored_names(record["tensors"])}
    return Program(specs[-1], interface), changed_weights(written, stored)


def _tensors(file: OnnxFile, entries: Json, device: torch.device) -> dict[str, torch.Tensor]:
    initializers = {tensor.name: tensor for tensor in file.proto.graph.initializer}
    stored = stored_names(entries)
    permutations = {}
    for index, name in enumerate(stored):
        entry, axes = entries[name], list(range(len(initializers[name].dims)))
        # Read each straight into the order that it has in memory.
        order = [entry.get("permute", axes)[axis] for axis in memory_order(entry.get("strides", axes[::-1]))]
        if order != axes:
            permutations[index] = order
    data = dict(zip(stored, file.tensors([initializers[name] for name in stored], device, permutations)))
    for name in stored:
        if strides := entries[name].get("strides"):
            order, shape = memory_order(strides), data[name].shape
            data[name] = data[name].as_strided([shape[order.index(axis)] for axis in sorted(order)], strides)
        if entries[name].get("complex"):
            data[name] = torch.view_as_complex(data[name])
    tensors = {}
    for name, entry in entries.items():
        if "view" in entry:
            outer, *geometry = entry["view"]
            tensor = data[outer].as_strided(*geometry).detach()
            if name in initializers and not tensor.is_meta:
                shown = as_real(tensor) if entry.get("complex") else tensor
                _check_copy(name, shown, file.tensor(initializers[name]), entry.get("permute"))
        elif "empty" in entry:
            dtype, shape = entry["empty"]
            tensor = torch.empty(0, dtype=decode(dtype), device=device).view(shape)
        else:
            tensor = torch.tensor(entry["count"]).to(device) if "count" in entry else data[name].detach()
        trains = entry.get("requires_grad", False)
        tensors[name] = (
            nn.Parameter(tensor, trains) if entry.get("parameter") else tensor.requires_grad_(trains)
        )
    return tensors


def _check_copy(name: str, view: torch.Tensor, copy: torch.Tensor, axes: list[int] | None) -> None:
    """The nodes read a view from an initializer of its own, which a tool can change apart from the rest."""
    copy = copy.permute(axes) if axes else copy
    if view.shape != copy.shape or to_numpy(view).tobytes() != to_numpy(copy).tobytes():
        raise UnusableRecord(f"has {name!r:.60} as part of another weight, but only one of them was changed")


def _module_spec(
    entry: Json, earlier: list[ModuleSpec], class_specs: list[ClassSpec], tensors: dict[str, Any]
) -> ModuleSpec:
    parameters, buffers, constants = (
        {name: None if key is None else tensors[key] for name, key in entry.get(kind, {}).items()}
        for kind in ("parameters", "buffers", "constants")
    )
    settings = decode_fields(entry.get("settings", {}))
    return ModuleSpec(
        entry["layer"],
        {name: item if type(item) is Attr else literal(item) for name, item in settings.items()},
        class_specs[entry["blueprint"]] if "blueprint" in entry else None,
        {name: None if at is None else earlier[at] for name, at in entry.get("children", {}).items()},
        parameters,
        buffers,
        set(entry.get("non_persistent", ())),
        constants,  # type: ignore[arg-type]
        literal(decode_fields(entry.get("attributes", {}))),
    )


def _attribute(data: Json, shared: list[Tree]) -> Tree:
    match data:
        case ["shared", int(position)]:
            return shared[position]
    return literal(decode(data))


def defaults_of(
    graph: onnx.GraphProto, outputs: int, entries: Json, tensors: dict[str, torch.Tensor], root: ModuleSpec
) -> dict[str, Default]:
    """`outputs` counts the tensors that the model returns. The new values of buffers come after them."""
    state = {item.name.partition(".")[2] for item in graph.output[outputs:]}
    names = [item.name for item in graph.input if item.name in tensors and item.name not in state]
    paths = {id(tensor): path for path, tensor in tensors_by_path(root).items()} if names else {}
    defaults = {}
    for name in names:
        if (path := paths.get(id(tensors[name]))) is not None:
            order = entries[name].get("permute", [])
            defaults[name] = Default(path, tuple(map(order.index, range(len(order)))) or None)
    return defaults
