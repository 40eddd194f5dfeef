"""The Program that a file's record describes."""

from typing import Any

import onnx
import torch
from torch import nn

from roundtrip.onnxfile import OnnxFile
from roundtrip.onnxfile.dtypes import to_numpy
from roundtrip.program.encoding import Json, decode, decode_blueprint, decode_fields, literal
from roundtrip.program.graph import Attr
from roundtrip.program.scope import Blueprint, Interface, Program, Scope, TensorSpec
from roundtrip.record.checking import checked_record
from roundtrip.record.defaults import defaults_of
from roundtrip.record.digest import OWN_KEYS, RECORD_KEY
from roundtrip.record.memory import memory_order
from roundtrip.record.packing import UnusableRecord
from roundtrip.record.provenance import changed_weights, keeps_sizes, stored_names


def has_record(proto: onnx.ModelProto) -> bool:
    return any(entry.key == RECORD_KEY for entry in proto.metadata_props)


def user_metadata(proto: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in proto.metadata_props if entry.key not in OWN_KEYS}


def restore(file: OnnxFile, device: torch.device) -> tuple[Program, list[str]]:
    """The Program, and the names of the weights that have been changed since it was saved."""
    record = checked_record(file)
    blueprints = [decode_blueprint(data) for data in record["blueprints"]]
    tensors = _tensors(file, record["tensors"], device)
    scopes: list[Scope] = []
    for entry in record["scopes"]:
        scopes.append(_scope(entry, scopes, blueprints, tensors))
    opset = next(entry.version for entry in file.proto.opset_import if entry.domain in ("", "ai.onnx"))
    inputs, outputs = literal((decode_fields(record["inputs"]), decode(record["outputs"])), TensorSpec)
    defaults = defaults_of(file.proto.graph, len(outputs), record["tensors"], tensors, scopes[-1])
    metadata = user_metadata(file.proto)
    interface = Interface(
        inputs,
        outputs,
        opset,
        metadata,
        record["training"],
        defaults=defaults,
        keeps_sizes=keeps_sizes(file.proto),
    )
    stored = {name: tensors[name] for name in stored_names(record["tensors"])}
    return Program(scopes[-1], interface), changed_weights(file.proto, stored)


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
            order = memory_order(strides)
            data[name] = data[name].as_strided(
                [data[name].shape[order.index(a)] for a in sorted(order)], strides
            )
    tensors = {}
    for name, entry in entries.items():
        if "view" in entry:
            outer, *geometry = entry["view"]
            tensor = data[outer].as_strided(*geometry).detach()
            if name in initializers and not tensor.is_meta:
                _check_copy(name, tensor, file.tensor(initializers[name]), entry.get("permute"))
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


def _scope(entry: Json, earlier: list[Scope], blueprints: list[Blueprint], tensors: dict[str, Any]) -> Scope:
    parameters, buffers, constants = (
        {name: None if key is None else tensors[key] for name, key in entry.get(kind, {}).items()}
        for kind in ("parameters", "buffers", "constants")
    )
    settings = decode_fields(entry.get("settings", {}))
    return Scope(
        entry["layer"],
        {name: item if type(item) is Attr else literal(item) for name, item in settings.items()},
        blueprints[entry["blueprint"]] if "blueprint" in entry else None,
        {name: None if at is None else earlier[at] for name, at in entry.get("children", {}).items()},
        parameters,
        buffers,
        set(entry.get("non_persistent", ())),
        constants,  # type: ignore[arg-type]
        literal(decode_fields(entry.get("attributes", {}))),
    )
