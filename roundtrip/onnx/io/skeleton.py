"""Parsing a file's skeleton, which is the model without its large tensors. This needs no torch."""

from contextlib import ExitStack

from google.protobuf.message import DecodeError

from roundtrip.errors import FileError
from roundtrip.onnx.io import wire_format
from roundtrip.onnx.io.diagnosis import HEAD_BYTES, TOO_DEEP, diagnose
from roundtrip.onnx.io.sources import Opened, Source, blaming, describe, open_source
from roundtrip.onnx.io.utf8_names import escape_text, is_utf8
from roundtrip.onnx.messages import ModelProto


def read_skeleton(source: Source) -> ModelProto:
    """For a quick look. Unlike `read`, it checks neither the graph nor the tensors."""
    with ExitStack() as stack, blaming(f"read {describe(source)}"):
        return parse(open_source(source, stack))[0]


def parse(opened: Opened) -> tuple[ModelProto, dict[str, bytes]]:
    """The skeleton, and the bytes of each text in it that had to be escaped."""
    if not opened.storage.size:
        raise FileError("it is empty.")
    with opened.storage.mapped() as data:
        try:
            skeleton = wire_format.skim(data)
            proto: ModelProto = ModelProto.FromString(skeleton)
        except RecursionError:
            raise FileError(TOO_DEEP) from None
        except DecodeError as error:
            if "MaxDepth" in str(error):  # Protobuf has a limit of its own, and no class for it.
                raise FileError(TOO_DEEP) from None
            raise FileError(diagnose(data[:HEAD_BYTES], error)) from None
        if not proto.HasField("graph"):
            raise FileError(diagnose(data[:HEAD_BYTES], None))
    return proto, {} if is_utf8(skeleton) else escape_text(proto)
