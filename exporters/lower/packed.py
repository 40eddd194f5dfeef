"""Values of under 8 bits. Rules see each as a Cast to the dtype that torch holds it in.

Where a reader takes the packed value itself, that Cast is dead code.
"""

from roundtrip.onnx import schemas
from roundtrip.onnx.builder import NodeBuilder
from roundtrip.onnx.dtypes import code_of
from roundtrip.onnx.graph import Value
from roundtrip.onnx.schemas import TooOld


class Packing:
    def __init__(self, op: NodeBuilder) -> None:
        self._op = op
        # Each weight and input, with its packed form once that is asked for.
        self._sources: dict[Value, Value | None] = {}
        self._casts: list[tuple[Value, int]] = []

    def add_source(self, value: Value) -> Value:
        """A weight or an input is declared with the packed type, and needs no Cast to it."""
        self._sources[value] = None
        return value

    def pack(self, x: Value, code: int) -> Value:
        if (found := packed_form(x)).packed == code:
            return found
        if x in self._sources:
            self._sources[x] = found = self._sources[x] or x.like(code=code)
            x = self.unpack(found)
        return found if found.packed == code else self._add_cast(x, code)

    def unpack(self, x: Value) -> Value:
        return self._add_cast(x, 0) if x.packed else x

    def declared(self, source: Value) -> Value:
        """The value that the file declares for a weight or an input. Ask once, after the last rule."""
        if (found := self._sources[source]) is None:
            return source
        self._cast(found, source, first=True)
        return found

    def check_casts(self) -> None:
        """onnxruntime's operators take packed types at opsets whose Cast does not."""
        for value, code in self._casts:
            if value.is_read and not schemas.can_cast_code(code, self._op.opset):
                raise TooOld(f"there is no {schemas.type_name(code)}")

    def _add_cast(self, x: Value, packed: int) -> Value:
        return self._cast(x, x.like(code=packed or code_of(x.dtype)))

    def _cast(self, x: Value, result: Value, first: bool = False) -> Value:
        self._op.append(self._op.operation("Cast", to=result.code), [x], [result], first)
        self._casts.append((result, result.packed or x.packed))
        return result


def packed_form(x: Value) -> Value:
    """The packed value that `x` was cast from, or else `x`."""
    source = x.producer.inputs[0] if x.producer and x.producer.op_type == "Cast" else None
    return source if source and source.packed and source.dtype == x.dtype and not x.packed else x
