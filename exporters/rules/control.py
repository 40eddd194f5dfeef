"""If, Loop and Scan. The engine hands each body over as a function that adds its nodes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from roundtrip.exporters.lower.builder import Builder, TooOld, Value
from roundtrip.exporters.lower.registry import exports

Body = Callable[..., Sequence[Value]]


@exports("cond")
def cond(op: Builder, condition: Value, then: Body, otherwise: Body) -> list[Value]:
    branches = {"then_branch": op.subgraph(then), "else_branch": op.subgraph(otherwise)}
    return _results(op, op.multi("If", len(op.result), op.cast(condition, torch.bool), **branches))


@exports("loop")
def loop(
    op: Builder, body: Body, count: Value | None, keep_going: Value, *state: Value, empty: Any = ()
) -> list[Value]:
    graph = op.subgraph(_marking(body), Value(torch.int64, ()), keep_going, *state)
    return _results(op, op.multi("Loop", len(op.result), count, keep_going, *state, body=graph))


@exports("scan")
def scan(op: Builder, body: Body, state: list[Value], inputs: list[Value], empty: Any = ()) -> list[Value]:
    if op.opset < 9:
        raise TooOld("Scan has a batch axis")
    graph = op.subgraph(_marking(body), *state, *[Value(x.dtype, x.shape[1:]) for x in inputs])
    return _results(
        op, op.multi("Scan", len(op.result), *state, *inputs, body=graph, num_scan_inputs=len(inputs))
    )


def _marking(body: Body) -> Body:
    def marked(*inputs: Value) -> Sequence[Value]:
        for value in inputs:
            value.loose = bool(value.wrappers)
        return body(*inputs)

    return marked


def _results(op: Builder, values: list[Value]) -> list[Value]:
    for value, traced in zip(values, op.result):
        value.wrappers, value.loose = traced.wrappers, bool(traced.wrappers)
    return values
