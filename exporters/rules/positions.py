"""`position_ids[:, :length]`, in the two spellings that onnxruntime's tools need.

Its optimiser fuses BERT's embeddings only behind a bare Slice. Its symbolic shape inference stops at that
Slice's size, min(length, 512), unless it is told to merge sizes. So the size is stated again by a Reshape,
which is left out where the optimiser can fuse attention too.
"""

import torch

from roundtrip.exporters.lower.builder import Builder, Value
from roundtrip.exporters.lower.formulas import inputs_of, setting_of


def leading_positions(op: Builder, y: Value) -> Value:
    """`y` in that spelling, if it is such a slice."""
    inputs = inputs_of(y, "Slice")
    if len(inputs) != 4 or (setting_of(y, "starts", 1), setting_of(y, "axes", 3)) != ([0], [1]):
        return y
    table, ids = inputs[0], _tensor_of_length(inputs[2])
    is_stored = not table.producer and table not in op.graph.inputs and table.dtype == torch.int64
    if not ids or not is_stored or table.rank != 2 or table.shape[0] != 1:
        return y
    bare = op.Slice(table, [0], op.Unsqueeze(op.Gather(op.Shape(ids), 1), [0]), [1])
    if op.result.shape != (1, ids.shape[1]):
        return bare
    restated = op.Reshape(bare.declare(op.result.shape), [1, op.size(ids, 1)])
    op.memo["positions"] = restated, bare
    return restated


def let_embeddings_fuse(op: Builder) -> None:
    if spellings := op.memo.pop("positions", None):
        restated, bare = spellings
        restated.replace_with(bare)


def _tensor_of_length(size: Value) -> Value | None:
    """The integer tensor whose second axis has this size."""
    if inputs := inputs_of(size, "Gather"):
        inputs = inputs_of(inputs[0], "Shape") if setting_of(size, "indices", 1) == [1] else []
    elif (inputs := inputs_of(size, "Shape")) and setting_of(size, "start") != 1:
        return None
    return inputs[0] if inputs and not inputs[0].is_float and inputs[0].rank == 2 else None
