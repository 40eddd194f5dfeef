"""The CTC loss: the forward algorithm over the labels with blanks between them, as a Scan over time."""

import math
from typing import Any

import torch

from roundtrip.exporters.lower.builder import Builder, TooOld, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.arithmetic import log_of_sum
from roundtrip.exporters.rules.packed_sequences import present
from roundtrip.exporters.rules.spatial import trailing


@exports("F.ctc_loss")
def ctc_loss(
    op: Builder,
    log_probs: Value,
    targets: Value,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Value:
    if op.opset < 11:
        raise TooOld("there is no GatherElements")
    x = log_probs if log_probs.rank == 3 else op.unsqueeze(log_probs, 1)
    steps, batch, _ = op.sizes(x)
    frames, lengths = (op.reshape(op.cast(n, torch.int64), [batch]) for n in (input_lengths, target_lengths))
    states = _states(op, op.cast(targets, torch.int64), lengths, blank)
    count = op.size(states, 1)
    emitted = op.GatherElements(x, op.expand(states, [steps, batch, count]), axis=2)

    def earlier(row: Value, by: int, fill: float) -> Value:
        return op.slice(op.Pad(row, [0, by, 0, 0], fill), 1, 0, -by).declare(row.shape)

    # A path may skip the blank between two different labels.
    skips = op.Where(op.Equal(states, earlier(states, 2, blank)), op.cast(-math.inf, x.dtype), 0)

    def advance(paths: Value, scores: Value, active: Value) -> Value:
        near = log_of_sum(op, paths, earlier(paths, 1, -math.inf))
        moved = op.Add(log_of_sum(op, near, op.Add(earlier(paths, 2, -math.inf), skips)), scores)
        return op.Where(active, moved, paths)

    start = op.expand(op.Log(op.cast(op.Equal(op.arange(count), 0), x.dtype)), [batch, count])
    scanned = emitted, trailing(op, present(op, steps, frames), 1)
    body = op.subgraph(advance, start, *[Value.of(item.dtype, item.shape[1:]) for item in scanned])
    paths = op.Scan(start, *scanned, body=body, num_scan_inputs=2).declare(start.shape)
    last = trailing(op, op.Mul(lengths, 2), 1)
    ends = [op.GatherElements(row, last, axis=1) for row in (paths, earlier(paths, 1, -math.inf))]
    losses = op.Neg(op.Squeeze(log_of_sum(op, *ends), [1]))
    losses = op.Where(op.IsInf(losses), 0, losses) if zero_infinity else losses
    if reduction == "mean":
        return op.ReduceMean(op.Div(losses, op.Max(op.cast(lengths, x.dtype), 1)), keepdims=0)
    return losses if op.result.shape else op.ReduceSum(losses, keepdims=0)


def _states(op: Builder, targets: Value, lengths: Value, blank: int) -> Value:
    """For each sequence: blank, first label, blank, second label and so on, filled up with blanks."""
    is_padded = targets.rank == 2
    starts = (
        op.Mul(op.arange(op.size(targets, 0)), op.size(targets, 1))
        if is_padded
        else op.CumSum(lengths, 0, exclusive=1)
    )
    places = op.Range(0, op.Add(op.Mul(op.ReduceMax(lengths, keepdims=0), 2), 1), 1)
    label = op.Div(places, 2)
    is_label = op.And(op.cast(op.Mod(places, 2), torch.bool), op.Less(label, trailing(op, lengths, 1)))
    labels = op.Concat(op.flat(targets), [blank], axis=0)
    return op.Gather(labels, op.Where(is_label, op.Add(trailing(op, starts, 1), label), -1))
