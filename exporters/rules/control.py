"""If, Loop and Scan. The engine hands each body over as a function that adds its nodes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from roundtrip.exporters.lower.builder import Builder, Number, Size, TooOld, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.shapes import movedim

Body = Callable[..., Sequence[Value]]


@exports("cond")
def cond(op: Builder, condition: Value, then: Body, otherwise: Body) -> list[Value]:
    def as_tensors(body: Body) -> Body:
        return lambda: [x if type(x) is Value else op.cast(x, r.dtype) for x, r in zip(body(), op.result)]

    if isinstance(condition, Number) and (known := condition.vector.constant) is not None:
        return list(as_tensors(then if known else otherwise)())
    first, second = op.subgraph(as_tensors(then)), op.subgraph(as_tensors(otherwise))
    test = op.cast(condition, torch.bool)
    results = op.multi("If", len(op.result), test, then_branch=first, else_branch=second)
    results = _finished(op, results, first.outputs, second.outputs)
    for result, traced in zip(results, op.result):
        if traced.shape is None:
            result.declare(())
    # Where both sides only pass one value on, no If is needed.
    sources = [(_passed_on(a), _passed_on(b)) for a, b in zip(first.outputs, second.outputs)]
    return [a if a is b else result for result, (a, b) in zip(results, sources)]


def _passed_on(output: Value) -> Value:
    node = output.producer
    return (node.inputs[0] if node and node.op_type == "Identity" else None) or output


@exports("loop")
def loop(
    op: Builder, body: Body, count: Value | None, keep_going: Value, *state: Value, empty: Any = ()
) -> list[Value]:
    graph = op.subgraph(_flexible(body), Value.of(torch.int64, ()), keep_going, *state)
    results = op.multi("Loop", len(op.result), count, keep_going, *state, body=graph)
    return _finished(op, results, state, graph.outputs[1:])


@exports("for_range")
def for_range(
    op: Builder, body: Body, start: Size, stop: Size, step: int, *state: Value, like: Any = ()
) -> list[Value]:
    def each(position: Value, keep_going: Value, *carried: Value) -> list[Value]:
        index = op.number(position) * step + start
        return [keep_going, *carried[: len(idle)], *body(index, *carried[len(idle) :])]

    # Before opset 11, a loop has to carry something.
    idle = [] if state or op.opset >= 11 else [op.cast(0, torch.float32)]
    span = stop - start if step > 0 else start - stop
    count = op.greatest((span + (abs(step) - 1)) // abs(step), 0)
    graph = op.subgraph(each, Value.of(torch.int64, ()), Value.of(torch.bool, ()), *idle, *state)
    given = op.cast(count, torch.int64), op.cast(True, torch.bool), *idle, *state
    results = op.multi("Loop", len(idle) + len(op.result), *given, body=graph)
    if idle:
        results.pop(0).declare(())
    for at, x in enumerate(like, len(state)):
        if x is not None:
            # With no round, a runtime cannot know the rows' dynamic sizes.
            results[at] = op.reshape(results[at], [count, *op.sizes(x)], op.result[at].shape)
    return results


@exports("scan")
def scan(op: Builder, body: Body, state: list[Value], inputs: list[Value], empty: Any = ()) -> list[Value]:
    if op.opset < 9:
        raise TooOld("Scan has a batch axis")
    graph = op.subgraph(body, *state, *[Value.of(x.dtype, x.shape[1:]) for x in inputs])
    return op.multi("Scan", len(op.result), *state, *inputs, body=graph, num_scan_inputs=len(inputs))


@exports("vmap")
def vmap(
    op: Builder,
    body: Body,
    inputs: list[Value],
    in_dims: list[int],
    out_dims: list[int],
    chunk_size: int | None = None,
) -> list[Value]:
    stacked = scan(op, body, [], [movedim(op, x, axis, 0) for x, axis in zip(inputs, in_dims)])
    for x, traced, axis in zip(stacked, op.result, out_dims):
        x.declare((traced.shape[axis], *traced.shape[:axis], *traced.shape[axis + 1 :]))
    return [movedim(op, x, 0, axis) for x, axis in zip(stacked, out_dims)]


def _flexible(body: Body) -> Body:
    """A sequence's items have no one shape, and a scalar may come round again as a vector of one element."""

    def marked(index: Value, *state: Value) -> Sequence[Value]:
        ranks = [len(value.known_shape or ()) for value in state]
        results = body(index, *state)
        for value, rank, result in zip(state, ranks, results):
            value.loose = bool(value.wrappers) or result.loose or not rank == value.rank == result.rank
        return results

    return marked


def _finished(
    op: Builder, results: list[Value], first: Sequence[Value], second: Sequence[Value]
) -> list[Value]:
    """The results, each of which is either of two values."""
    for value, traced, a, b in zip(results, op.result, first, second):
        value.type = value.type._replace(wrappers=traced.wrappers)
        if traced.shape is None:
            value.declare(a.shape)
        value.loose = bool(traced.wrappers) or a.loose or b.loose or a.rank != b.rank
    return results
