"""Who wrote a file, and a checksum of each weight: other tools change weights, and the user should know."""

import json
import zlib

import onnx
import torch

from roundtrip import __version__
from roundtrip.ir.encoding import Json, dumps
from roundtrip.ir.memory_layout import memory_order, unusual_strides
from roundtrip.onnx.record.digest import PROVENANCE_KEY

# The data is first summed in rows of this many 64-bit words, which runs at the speed of memory.
# It is a prime, so that the rows of a weight do not line up with it.
_PERIOD = 1021


def stored_names(entries: Json) -> list[str]:
    """The names of a record's tensors that are read from an initializer."""
    return [name for name, entry in entries.items() if entry.keys().isdisjoint(("view", "count", "empty"))]


def provenance(tensors: dict[str, torch.Tensor], keeps_sizes: bool) -> str:
    checksums = "".join(map(checksum, tensors.values()))
    written = {"roundtrip": __version__, "torch": str(torch.__version__), "checksums": checksums}
    return dumps(written | ({"keeps_sizes": True} if keeps_sizes else {}))


def read_provenance(proto: onnx.ModelProto) -> Json:
    """The entry, or an empty one if it is damaged or not about this file."""
    text = next((entry.value for entry in proto.metadata_props if entry.key == PROVENANCE_KEY), "{}")
    try:
        written = json.loads(text)
        # A release that does not know the entry copies it into its own files, as it does any metadata.
        is_copied = proto.producer_name == "roundtrip" and proto.producer_version != written["roundtrip"]
        return {} if is_copied or not isinstance(written, dict) else written
    except (ValueError, LookupError, TypeError, RecursionError):
        return {}


def changed_weights(written: Json, tensors: dict[str, torch.Tensor]) -> list[str]:
    """The names of the tensors that differ from what was saved, as far as the file says."""
    if "checksums" not in written:
        return []
    checksums = str(written["checksums"])
    return [
        name
        for at, (name, tensor) in enumerate(tensors.items())
        if not tensor.is_meta and checksum(tensor) != checksums[8 * at : 8 * at + 8]
    ]


def checksum(tensor: torch.Tensor) -> str:
    """Eight hex digits for its bytes, in the order that a loaded copy has them in memory."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if strides := unusual_strides(tensor):
        tensor = tensor.permute(memory_order(strides))
    flat = tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
    folded = len(flat) - len(flat) % (8 * _PERIOD)
    crc = 0
    if folded:
        flat = flat.clone() if flat.storage_offset() % 8 else flat
        crc = zlib.crc32(flat[:folded].view(torch.int64).view(-1, _PERIOD).sum(0).cpu().numpy().data)
    return f"{zlib.crc32(flat[folded:].cpu().numpy().data, crc):08x}"
