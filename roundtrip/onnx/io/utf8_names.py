"""Names that are not UTF-8. Runtimes accept them, and protobuf hands them over as bytes."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from roundtrip.onnx.messages import ModelProto


def is_utf8(serialised: bytes) -> bool:
    """Whether every string in a model is. This is far faster than looking at each."""
    try:
        _strict_model().FromString(serialised)
    except DecodeError:
        return False
    return True


def escape_text(model: ModelProto) -> dict[str, bytes]:
    """Spell stray bytes as `\\xff`, keeping distinct names distinct. Returns what each new text was."""
    fields = list(_string_fields(model))
    taken = {text for _, _, texts in fields for text in texts}
    escaped: dict[bytes, str] = {}
    for raw in sorted(text for text in taken if isinstance(text, bytes)):
        text = raw.decode(errors="backslashreplace")
        while text in taken:
            text += f"_{len(escaped)}"
        taken.add(text)
        escaped[raw] = text
    for message, name, texts in fields:
        texts = [escaped.get(text, text) for text in texts]
        if isinstance(getattr(message, name), str | bytes):
            setattr(message, name, *texts)
        else:
            getattr(message, name)[:] = texts
    return {text: raw for raw, text in escaped.items()}


def _string_fields(message: Any) -> Iterator[tuple[Any, str, list[Any]]]:
    for field, value in message.ListFields():
        if field.type == field.TYPE_STRING:
            yield message, field.name, value[:] if field.is_repeated else [value]
        elif field.type == field.TYPE_MESSAGE:
            for item in value if field.is_repeated else [value]:
                yield from _string_fields(item)


@cache
def _strict_model() -> Any:
    schema = FileDescriptorProto.FromString(ModelProto.DESCRIPTOR.file.serialized_pb)
    schema.syntax = "proto3"  # whose parser validates strings
    pool = DescriptorPool()
    pool.Add(schema)
    return GetMessageClass(pool.FindMessageTypeByName(ModelProto.DESCRIPTOR.full_name))
