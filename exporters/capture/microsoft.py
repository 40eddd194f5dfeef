"""The shapes of the results of those onnxruntime operators whose rules need real values to run."""

from typing import Any

from roundtrip.exporters.capture.tracer import Tracer
from roundtrip.exporters.capture.unknowns import unknown_size
from roundtrip.exporters.tape import Dim, Value


def microsoft_results(tracer: Tracer, operator: str, inputs: Any, attributes: dict[str, Any]) -> list[Value]:
    """All the results that the operator can have, or none if its rule can work them out."""
    if operator not in ("GroupQueryAttention", "DynamicQuantizeLSTM"):
        return []
    first, second, width = map(tracer.sizes.simplify, inputs[0].shape)
    shapes: list[tuple[Dim, ...]]
    if operator == "DynamicQuantizeLSTM":
        state = 1 + (attributes.get("direction") == "bidirectional"), second, attributes["hidden_size"]
        shapes = [(first, *state), state, state]
    else:
        heads, shared = attributes["num_heads"], attributes["kv_num_heads"]
        # With no keys, the first input holds them and the values too.
        size = width // (heads if inputs[1] else heads + 2 * shared)
        cache = first, shared, unknown_size(tracer), size
        shapes = [(first, second, heads * size), cache, cache]
    return [Value(inputs[0].dtype, shape) for shape in shapes]
