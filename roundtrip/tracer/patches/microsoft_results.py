"""The types of the results of onnxruntime's operators whose rules loop over a size, or read values."""

from typing import Any

import torch

from roundtrip.ir.tape import Dim, Var
from roundtrip.tracer.tracer import Tracer
from roundtrip.tracer.unknown_sizes import unknown_size

# The inputs whose types the results have.
_LIKE_INPUTS = {"MoE": (0,), "QMoE": (0,), "VarlenCausalConvWithState": (0, 4)}
# The dtype of a quantised cache, by its bits.
_STORED = {4: torch.uint8, 8: torch.int8}


def microsoft_results(tracer: Tracer, operator: str, given: Any, attributes: dict[str, Any]) -> list[Var]:
    """All the results that the operator can have, or none if its rule can infer them."""
    inputs: list[Any] = [*given, *[None] * 12]

    def shape(index: int) -> tuple[Dim, ...]:
        return tuple(map(tracer.sizes.simplify, inputs[index].shape))

    def like(index: int, *sizes: Dim) -> Var:
        return Var(inputs[index].dtype, sizes or shape(index))

    if operator in _LIKE_INPUTS:
        return list(map(like, _LIKE_INPUTS[operator]))
    if operator == "DynamicQuantizeLSTM":
        state = 1 + (attributes.get("direction") == "bidirectional"), shape(0)[1], attributes["hidden_size"]
        return [like(0, shape(0)[0], *state), like(0, *state), like(0, *state)]
    if operator in ("GroupQueryAttention", "SparseAttention", "PagedAttention"):
        heads, shared, (*tokens, width) = attributes["num_heads"], attributes["kv_num_heads"], shape(0)
        # With no keys, the first input holds them and the values too.
        size = width // (heads if inputs[1] else heads + 2 * shared)
        y = like(0, *tokens, heads * size)
        if operator != "GroupQueryAttention" or attributes.get("sliding_window_cache"):
            return [y, like(3), like(4)]
        bits = attributes.get("kv_cache_bit_width") if inputs[12] else None
        dtype = (inputs[3] or inputs[0]).dtype if inputs[3] or not bits else _STORED[bits]
        cache = tokens[0], shared, unknown_size(tracer), size // 2 if bits == 4 else size
        scores = like(0, tokens[0], heads, tokens[1], unknown_size(tracer))
        return [y, Var(dtype, cache), Var(dtype, cache), scores]
    if operator == "LinearAttention":
        heads, shared, (batch, length, width) = (
            attributes["q_num_heads"],
            attributes["kv_num_heads"],
            shape(0),
        )
        size, window = shape(2)[2] // shared, attributes.get("state_window")
        own = like(0, *[window] * bool(window), batch, shared, width // heads, size)
        return [like(0, batch, length, max(heads, shared) * size), like(3) if inputs[3] else own]
    if operator == "GatedDeltaNet":
        y = like(2) if inputs[2] else like(0, *shape(0)[:-1], *shape(6)[1:3])
        if inputs[6]:
            return [y, like(6)]
        batch = shape(3)[0] - 1 if inputs[3] else shape(0)[0]
        return [y, Var(torch.float32, (batch, *shape(2)[-2:], shape(0)[-1]))]
    return []
