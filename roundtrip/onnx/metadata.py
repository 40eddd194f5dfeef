"""A file's metadata: the keys that hold the record, and the user's own entries."""

from roundtrip.onnx.messages import ModelProto

OWN_KEYS = ("roundtrip.record", "roundtrip.digest", "roundtrip.provenance")


def user_metadata(proto: ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in proto.metadata_props if entry.key not in OWN_KEYS}
