"""A file's metadata: the keys that hold the record, and the user's own entries."""

import onnx

OWN_KEYS = ("roundtrip.record", "roundtrip.digest", "roundtrip.provenance")


def user_metadata(proto: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in proto.metadata_props if entry.key not in OWN_KEYS}
