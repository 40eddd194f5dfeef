"""The Program that a file's record describes."""

import json
from typing import Any

import onnx
import torch
from torch import nn

from roundtrip import limits
from roundtrip.onnxfile import OnnxFile
from roundtrip.onnxfile.dtypes import to_numpy
from roundtrip.program.encoding import Json, decode, decode_blueprint, decode_fields
from roundtrip.program.layers import LAYERS, MODULE_STATE
from roundtrip.program.scope import Blueprint, Interface, Program, Scope
from roundtrip.record.digest import DIGEST_KEY, FORMAT, RECORD_KEY, digest, inline_data
from roundtrip.record.memory import memory_order

_MODULE_NAMES = MODULE_STATE | {"forward", "_recipe"}


class UnusableRecord(Exception):
    """The record cannot be trusted, for the reason in the message."""


def has_record(proto: onnx.ModelProto) -> bool:
    return any(entry.key == RECORD_KEY for entry in proto.metadata_props)


def user_metadata(proto: onnx.ModelProto) -> dict[str, str]:
    return {
        entry.key: entry.value for entry in proto.metadata_props if entry.key not in (RECORD_KEY, DIGEST_KEY)
    }


def restore(file: OnnxFile, device: torch.device) -> Program:
    record = _checked_record(file)
    blueprints = [decode_blueprint(data) for data in record["blueprints"]]
    tensors = _tensors(file, record["tensors"], device)
    scopes: list[Scope] = []
    for entry in record["scopes"]:
        scopes.append(_scope(entry, scopes, blueprints, tensors))
    opset = next(entry.version for entry in file.proto.opset_import if entry.domain in ("", "ai.onnx"))
    inputs, outputs = decode_fields(record["inputs"]), decode(record["outputs"])
    return Program(
        scopes[-1], Interface(inputs, outputs, opset, user_metadata(file.proto), record["training"])
    )


def _checked_record(file: OnnxFile) -> Json:
    properties = {entry.key: entry.value for entry in file.proto.metadata_props}
    text = properties[RECORD_KEY]
    if len(text) > limits.MAX_RECORD_BYTES:
        raise UnusableRecord(f"is larger than the limit of {limits.MAX_RECORD_BYTES} bytes")
    record = json.loads(text)
    if record["format"] != FORMAT:
        raise UnusableRecord(f"has format {record['format']!r}, which needs a newer roundtrip")

    def data(tensor: onnx.TensorProto) -> bytes:
        is_inline = tensor.data_location != tensor.EXTERNAL
        return inline_data(tensor) if is_inline else to_numpy(file.tensor(tensor)).tobytes()

    if properties.get(DIGEST_KEY) != digest(file.proto, text, record["tensors"], data):
        raise UnusableRecord("does not match its graph: another tool has changed one of the two")
    return record


def _tensors(file: OnnxFile, entries: Json, device: torch.device) -> dict[str, torch.Tensor]:
    initializers = {tensor.name: tensor for tensor in file.proto.graph.initializer}
    stored = [name for name, entry in entries.items() if "count" not in entry and "view" not in entry]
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
        else:
            tensor = torch.tensor(entry["count"]).to(device) if "count" in entry else data[name].detach()
        trains = entry.get("requires_grad", False)
        tensors[name] = (
            nn.Parameter(tensor, trains) if entry.get("parameter") else tensor.requires_grad_(trains)
        )
    return tensors


def _scope(entry: Json, earlier: list[Scope], blueprints: list[Blueprint], tensors: dict[str, Any]) -> Scope:
    if entry["layer"] not in LAYERS:
        raise UnusableRecord(f"names the layer {entry['layer']!r}, which this version of torch lacks")
    parameters, buffers, constants = (
        {name: None if key is None else tensors[key] for name, key in entry.get(kind, {}).items()}
        for kind in ("parameters", "buffers", "constants")
    )
    scope = Scope(
        entry["layer"],
        decode_fields(entry.get("settings", {})),
        blueprints[entry["blueprint"]] if "blueprint" in entry else None,
        {name: None if at is None else earlier[at] for name, at in entry.get("children", {}).items()},
        parameters,
        buffers,
        set(entry.get("non_persistent", ())),
        constants,  # type: ignore[arg-type]
        decode_fields(entry.get("attributes", {})),
    )
    for name in (*scope.children, *parameters, *buffers, *constants, *scope.attributes):
        if not name or "." in name or name in _MODULE_NAMES:
            raise ValueError(f"{name!r} cannot be the name of a module's attribute")
    # A constructor makes this many layers before anything can check them.
    if scope.settings.get("num_layers", 0) > len(parameters) + len(constants) + len(buffers):
        raise ValueError("a recurrent layer has more layers than weights")
    return scope
