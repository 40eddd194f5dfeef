"""Checking that a model's names are UTF-8. Protobuf would hand over bytes where they are not."""

from collections.abc import Iterable
from typing import Any

from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from onnx import ModelProto


def check_text(serialised: bytes) -> None:
    """Raises protobuf's `DecodeError`."""
    _STRICT_MODEL.FromString(serialised)


def _strict_model() -> Any:
    schema = FileDescriptorProto.FromString(ModelProto.DESCRIPTOR.file.serialized_pb)
    schema.syntax = "proto3"  # whose parser validates strings
    _excuse_documentation(schema.message_type)
    pool = DescriptorPool()
    pool.Add(schema)
    return GetMessageClass(pool.FindMessageTypeByName(ModelProto.DESCRIPTOR.full_name))


def _excuse_documentation(messages: Iterable[DescriptorProto]) -> None:
    # Exporters put stack traces there, with paths in the encoding of their machine. Nothing depends on it.
    for message in messages:
        for field in message.field:
            if field.name == "doc_string":
                field.type = FieldDescriptorProto.TYPE_BYTES


_STRICT_MODEL = _strict_model()
