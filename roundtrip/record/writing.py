"""Putting a Program's record, and the weights that its graph does not use, into a model."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx
import torch
from torch import nn

from roundtrip.errors import ExportError
from roundtrip.onnxfile.dtypes import ONNX_DTYPES
from roundtrip.program.encoding import Json, encode, encode_blueprint, encode_fields
from roundtrip.program.scope import Program, Scope, join
from roundtrip.record.digest import DIGEST_KEY, FORMAT, PROVENANCE_KEY, RECORD_KEY, digest, inline_data
from roundtrip.record.memory import overlaps, unusual_strides
from roundtrip.record.packing import pack
from roundtrip.record.provenance import provenance, stored_names


def add_record(
    program: Program,
    proto: onnx.ModelProto,
    stored: dict[str, torch.Tensor],
    permutations: Mapping[str, tuple[int, ...]],
    name_of: Callable[[str], str] = str,
) -> None:
    """`stored` has the data of the skeleton's initializers, and gains the weights that it lacks."""
    interface = program.interface
    assert interface is not None
    tensors = {name_of(path): tensor for path, tensor in named_tensors(program.root).items()}
    inside = overlaps(tensors)
    entries = {}
    for name, tensor in tensors.items():
        entry = entries[name] = _entry(tensor, permutations.get(name))
        if name in permutations:
            stored[name] = tensor.detach().permute(permutations[name])
        if name in inside:
            offset = tensor.storage_offset() - tensors[inside[name]].storage_offset()
            entry["view"] = [inside[name], list(tensor.shape), list(tensor.stride()), offset]
        elif name not in stored and tensor.ndim == 0 and tensor.dtype == torch.int64:
            # onnxruntime would warn of every BatchNorm's unused counter.
            entry["count"] = int(tensor)
        elif name not in stored and not tensor.numel():
            entry["empty"] = [encode(tensor.dtype), list(tensor.shape)]
        elif name not in stored:
            if tensor.dtype not in ONNX_DTYPES:
                raise ExportError(f"cannot save `{name}`: ONNX has no {tensor.dtype}. Convert it first.")
            proto.graph.initializer.add(name=name, dims=tensor.shape, data_type=ONNX_DTYPES[tensor.dtype])
            stored[name] = tensor.detach()
    record = pack(
        {
            "format": FORMAT,
            "inputs": encode_fields(interface.inputs),
            "outputs": encode(interface.outputs),
            "training": interface.training,
            "tensors": entries,
            **_tree(program.root, {id(tensor): name for name, tensor in tensors.items()}),
        },
        proto.ByteSize,
    )
    ours = {RECORD_KEY: record, DIGEST_KEY: digest(proto, record, entries, inline_data)}
    ours[PROVENANCE_KEY] = provenance(
        {name: tensors[name] for name in stored_names(entries)}, interface.keeps_sizes
    )
    for key, value in (interface.metadata | ours).items():
        proto.metadata_props.add(key=key, value=value)


def named_tensors(root: Scope) -> dict[str, torch.Tensor]:
    """Each tensor once, under its first name. Parameters and buffers come before constants."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    scopes = list(root.walk())
    registered: list[tuple[str, Mapping[str, torch.Tensor | None]]] = [
        (path, scope.parameters | scope.buffers) for path, scope in scopes
    ]
    for path, tensors in [*registered, *((path, scope.constants) for path, scope in scopes)]:
        for name, tensor in tensors.items():
            if tensor is not None:
                found.setdefault(id(tensor), (join(path, name), tensor))
    return dict(found.values())


def _entry(tensor: torch.Tensor, permutation: tuple[int, ...] | None) -> dict[str, Any]:
    entry = {
        "parameter": isinstance(tensor, nn.Parameter),
        "requires_grad": tensor.requires_grad and tensor.is_leaf,
        "permute": permutation and [permutation.index(axis) for axis in range(len(permutation))],
        "strides": unusual_strides(tensor),
    }
    return {key: item for key, item in entry.items() if item}


def _tree(root: Scope, names: dict[int, str]) -> Json:
    """The scopes, children first, and the blueprints that they refer to by position."""
    scopes: list[Json] = []
    positions: dict[Scope, int] = {}
    blueprints: dict[int, tuple[int, Json]] = {}

    def add(scope: Scope) -> int:
        if scope not in positions:
            entry = {
                "layer": scope.layer,
                "settings": encode_fields(scope.settings),
                "attributes": encode_fields(scope.attributes),
                "children": {name: child and add(child) for name, child in scope.children.items()},
                "non_persistent": sorted(scope.non_persistent),
            }
            for kind in ("parameters", "buffers", "constants"):
                entry[kind] = {name: names.get(id(item)) for name, item in getattr(scope, kind).items()}
            entry = {key: item for key, item in entry.items() if item}
            if scope.blueprint is not None:
                if id(scope.blueprint) not in blueprints:
                    blueprints[id(scope.blueprint)] = len(blueprints), encode_blueprint(scope.blueprint)
                entry["blueprint"] = blueprints[id(scope.blueprint)][0]
            positions[scope] = len(scopes)
            scopes.append(entry)
        return positions[scope]

    add(root)
    return {"blueprints": [data for _, data in blueprints.values()], "scopes": scopes}
