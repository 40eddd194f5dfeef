"""An opaque node as a call of `opaque_op`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from roundtrip.importers.frontend.opaque import held_as, is_opaque
from roundtrip.onnx.dtypes import HOLDING_DTYPES
from roundtrip.onnx.graph import Node, Value

if TYPE_CHECKING:
    from roundtrip.importers.translate.translator import Translator


def translate(translator: Translator, node: Node, inputs: list[Any]) -> None:
    """A dynamic size of a result is given as the input and axis that have it, if any do."""
    sources: dict[Any, tuple[int, int]] = {}
    takes = []
    for index, value in enumerate(node.inputs):
        sizes = value.known_shape if value and not value.type.wrappers else None
        takes.append(None if sizes is None else tuple(size if type(size) is int else None for size in sizes))
        for axis, size in enumerate(sizes or ()):
            sources.setdefault(size, (index, axis))

    def result(value: Value) -> Any:
        dtype, shape, wrappers = held_as(value.type)
        sizes = tuple(size if type(size) is int else size and sources.get(size) for size in shape)
        return (_name_of(dtype), sizes, *wrappers) if value.name else None

    def given(value: Value | None, sizes: Any) -> Any:
        dtype = value and HOLDING_DTYPES.get(value.code)
        return (_name_of(dtype), sizes) if dtype and not is_opaque(value) else None

    keywords = {key: item for key, item in node.operation.settings.items() if item and key != "operator"}
    keywords |= {"takes": list(map(given, node.inputs, takes)), "gives": list(map(result, node.outputs))}
    arguments = [node.operation.settings["operator"], *map(translator.whole, inputs, node.inputs)]
    refs = translator.fresh(node.outputs)
    translator.recorder.emit(refs if refs[1:] else refs[0], "opaque_op", arguments, keywords)


def _name_of(dtype: torch.dtype) -> str:
    """As text, since a dtype in a call would follow `model.to()`."""
    return str(dtype).removeprefix("torch.")
