"""Packed sequences. ONNX works on padded ones with their lengths, so each packing remembers its source."""

from typing import NamedTuple

import torch

from roundtrip.exporters.lower.builder import Builder, Size, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.spatial import trailing
from roundtrip.onnx.inference import unknown_size


class Padded(NamedTuple):
    # (time, batch, *features), as long as the longest sequence. The padding holds anything.
    data: Value
    lengths: Value


def present(op: Builder, steps: Size, lengths: Value) -> Value:
    """A (time, batch) mask of what is not padding."""
    return op.Less(op.unsqueeze(op.arange(steps), 1), lengths)


def pack(op: Builder, padded: Padded) -> Value:
    steps, batch, *features = op.sizes(padded.data)
    kept = op.reshape(present(op, steps, padded.lengths), [steps * batch])
    data = op.Compress(op.reshape(padded.data, [steps * batch, *features]), kept, axis=0)
    data.declare((unknown_size(), *padded.data.shape[2:]))
    op.memo["padded", data] = padded
    return data


def unpack(op: Builder, data: Value, batch_sizes: Value) -> Padded:
    if known := op.memo.get(("padded", data)):
        return Padded(*known)
    members = op.Range(0, op.Gather(batch_sizes, 0), 1)
    kept = op.cast(op.Less(members, op.unsqueeze(batch_sizes, 1)), torch.int64)
    rows = op.Add(op.unsqueeze(op.CumSum(batch_sizes, 0, exclusive=1), 1), members)
    return Padded(op.Gather(data, op.Mul(rows, kept)), op.ReduceSum(kept, axes=[0], keepdims=0))


@exports("torch._pack_padded_sequence")
def pack_padded(op: Builder, x: Value, lengths: Value, batch_first: bool) -> tuple[Value, Value]:
    x = op.slice(op.transpose(x, 0, 1) if batch_first else x, 0, 0, op.ReduceMax(lengths))
    counts = op.cast(present(op, op.size(x, 0), lengths), torch.int64)
    return pack(op, Padded(x, lengths)), op.ReduceSum(counts, axes=[1], keepdims=0)


@exports("torch._pad_packed_sequence")
def pad_packed(
    op: Builder, data: Value, batch_sizes: Value, batch_first: bool, padding_value: float, total_length: Size
) -> tuple[Value, Value]:
    x, lengths = unpack(op, data, batch_sizes)
    if total_length != -1:
        x = op.Pad(x, [0] * x.rank + [total_length - op.size(x, 0)] + [0] * (x.rank - 1))
    x = op.Where(trailing(op, present(op, op.size(x, 0), lengths), x.rank - 2), x, padding_value)
    return op.transpose(x, 0, 1) if batch_first else x, lengths
