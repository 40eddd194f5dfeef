"""What is known of a value's dtype and shape, in a form that is cheap to hash."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import onnx

from roundtrip.onnx.opaque_nodes import MAPS, wrapped_type

# A string stands for a size that is not known. Equal strings are equal sizes.
Dim = int | str
# Each size is an int, None, or something that is equal only to the same size: a string in a file's graph,
# and a symbolic expression in one that is being built.
Shape = tuple[Any, ...]

FLOATS = frozenset(getattr(onnx.TensorProto, name) for name in ("FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16"))
_MAPS = {code: wrapper for wrapper, code in MAPS.items()}


class Type(NamedTuple):
    # One of ONNX's data types. 0 and None are not known.
    code: int = 0
    shape: Shape | None = None
    # What holds the tensor, outermost first.
    wrappers: tuple[str, ...] = ()

    def map_sizes(self, function: Callable[[Any], Any]) -> "Type":
        return self if not self.shape else Type(self.code, tuple(map(function, self.shape)), self.wrappers)

    def is_static(self) -> bool:
        return self.shape is not None and all(type(size) is int for size in self.shape)

    def rank_only(self) -> "Type":
        return self.map_sizes(lambda size: None)

    def either(self, other: "Type") -> "Type":
        """What holds of a value that may have this type or the other."""
        shape = None
        if self.shape is not None and other.shape is not None and len(self.shape) == len(other.shape):
            shape = tuple(a if a == b else None for a, b in zip(self.shape, other.shape))
        return Type(self.code or other.code, shape, max(self.wrappers, other.wrappers, key=len))


def from_proto(proto: onnx.TypeProto) -> Type:
    wrappers = []
    while (kind := proto.WhichOneof("value")) in ("sequence_type", "optional_type", "map_type"):
        if kind == "map_type":
            wrappers.append(_MAPS.get(proto.map_type.key_type, _MAPS[0]))
            proto = proto.map_type.value_type
        else:
            wrappers.append(kind.removesuffix("_type"))
            proto = getattr(proto, kind).elem_type
    tensor = proto.tensor_type
    shape = tuple(_size(dim) for dim in tensor.shape.dim) if tensor.HasField("shape") else None
    return Type(tensor.elem_type, shape, tuple(wrappers))


def _size(dim: onnx.TensorShapeProto.Dimension) -> Dim | None:
    # Paddle writes -1 for a dynamic size.
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None


@lru_cache(maxsize=1024)
def to_proto(kind: Type) -> onnx.TypeProto:
    """The result is shared, and must not be changed."""
    return wrapped_type(*kind)
