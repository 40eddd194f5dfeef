"""Putting a Program's record, and the weights that its graph does not use, into a model."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx
import torch
from torch import nn

from roundtrip.errors import ExportError
from roundtrip.ir.encoding import Json, dumps, encode, encode_class_spec, encode_fields
from roundtrip.ir.graph import Tree
from roundtrip.ir.memory_layout import as_real, overlaps, unusual_strides
from roundtrip.ir.program import ModuleSpec, Program, join
from roundtrip.onnx.dtypes import ONNX_DTYPES
from roundtrip.onnx.record.compression import pack
from roundtrip.onnx.record.digest import DIGEST_KEY, FORMAT, PROVENANCE_KEY, RECORD_KEY, digest, inline_data
from roundtrip.onnx.record.provenance import provenance, stored_names

_LONGEST_INLINE = 200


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
        if name in stored and tensor.is_complex():
            entry |= {"complex": True} | ({"strides": as_real(tensor).stride()} if "strides" in entry else {})
        if name in permutations:
            stored[name] = as_real(tensor).detach().permute(permutations[name])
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
    calls = [{"method": call.method, "inputs": encode_fields(call.inputs)} for call in interface.calls]
    record = pack(
        {
            "format": FORMAT,
            "inputs": encode_fields(interface.inputs),
            "outputs": encode(interface.outputs),
            "training": interface.training,
            **({"calls": calls} if calls else {}),
            **({"target": interface.target} if interface.target != "onnx" else {}),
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


def named_tensors(root: ModuleSpec) -> dict[str, torch.Tensor]:
    """Each tensor once, under its first name. Parameters and buffers come before constants."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for kinds in (("parameters", "buffers"), ("constants",)):
        for path, spec in root.walk():
            for name, tensor in (item for kind in kinds for item in getattr(spec, kind).items()):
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


def _tree(root: ModuleSpec, names: dict[int, str]) -> Json:
    """The module specs, children first, and the class specs that they refer to by position."""
    specs: list[Json] = []
    positions: dict[ModuleSpec, int] = {}
    class_specs: dict[int, tuple[int, Json]] = {}

    shared: list[Json] = []
    plain: dict[int, Json] = {}

    def attribute(tree: Tree) -> Json:
        """A long value is stored once, since each of a model's modules may hold its config."""
        if id(tree) not in plain:
            if len(dumps(data := encode(tree))) > _LONGEST_INLINE:
                shared.append(data)
                data = ["shared", len(shared) - 1]
            plain[id(tree)] = data
        return plain[id(tree)]

    def add(spec: ModuleSpec) -> int:
        if spec not in positions:
            entry = {
                "layer": spec.layer,
                "settings": encode_fields(spec.settings),
                "attributes": encode_fields(spec.attributes),
                "children": {name: child and add(child) for name, child in spec.children.items()},
                "non_persistent": sorted(spec.non_persistent),
                "plain": {name: attribute(tree) for name, tree in spec.plain.items()},
                "reads": spec.reads,
            }
            for kind in ("parameters", "buffers", "constants"):
                entry[kind] = {name: names.get(id(item)) for name, item in getattr(spec, kind).items()}
            entry = {key: item for key, item in entry.items() if item}
            if spec.class_spec is not None:
                if id(spec.class_spec) not in class_specs:
                    class_specs[id(spec.class_spec)] = len(class_specs), encode_class_spec(spec.class_spec)
                entry["blueprint"] = class_specs[id(spec.class_spec)][0]
            positions[spec] = len(specs)
            specs.append(entry)
        return positions[spec]

    add(root)
    optional = {"shared": shared} if shared else {}
    return {"blueprints": [data for _, data in class_specs.values()], "scopes": specs} | optional
