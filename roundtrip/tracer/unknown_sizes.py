"""Helpers for recording results whose sizes are known only when the model runs."""

from collections.abc import Sequence
from typing import Any

import torch

from roundtrip.ir.graph import Tree
from roundtrip.ir.tape import Dim, Var
from roundtrip.tracer.symbolic_numbers import DTYPES, KINDS
from roundtrip.tracer.symbolic_sizes import plain
from roundtrip.tracer.tracer import Tracer


def unknown_size(tracer: Tracer) -> Dim:
    return plain(tracer.sizes.environment.unknown_size())


def like(tracer: Tracer, value: Var) -> Var:
    """A new value of the same type. Sizes that depend on data are its own."""
    assert value.shape is not None
    shape = [unknown_size(tracer) if tracer.sizes.hint(dim) is None else dim for dim in value.shape]
    return Var(value.dtype, tuple(shape), wrappers=value.wrappers)


def either(tracer: Tracer, a: Any, b: Any, test: Var | None = None) -> Var | None:
    """A new value that is `a` if `test` holds and else `b`, or None if their dtypes or ranks differ."""
    sizes = tracer.sizes
    a, b = (x if type(x) is Var else Var(DTYPES[type(x)], None, x) for x in (a, b))

    def size(x: Dim, y: Dim) -> Dim:
        if x == y:
            return x
        if test is not None and test.shape is None and None not in map(sizes.hint, (test.expr, x, y)):
            return sizes.chosen(test.expr, x, y)
        return unknown_size(tracer)

    if a.shape is None or b.shape is None:
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return None
        is_known = a.expr == b.expr or (a.dtype == torch.int64 and test and sizes.hint(test.expr) is not None)
        unknown = tracer.numbers.unknown_symbol(KINDS[a.dtype])
        return Var(a.dtype, None, size(a.expr, b.expr) if is_known else unknown)
    first, second = (tuple(map(sizes.simplify, value.shape)) for value in (a, b))
    if "sequence" in a.wrappers + b.wrappers:
        # An empty sequence has no shape for its items yet.
        first, second = first or second, second or first
    if set(first + second) <= {1}:
        # Paddle mixes scalars with vectors of one element.
        first = second = max(first, second)
    if a.dtype != b.dtype or len(first) != len(second):
        return None
    return Var(a.dtype, tuple(map(size, first, second)), wrappers=max(a.wrappers, b.wrappers, key=len))


def record(
    tracer: Tracer, target: str, args: Tree, kwargs: Tree, results: Sequence[Var], single: bool = False
) -> Tree:
    """Add a step with these new values as its results, and return their proxies."""
    step = tracer.add(target, args, kwargs, results[0] if single else tuple(results))
    for value in results:
        value.step = step
    made = tuple(map(tracer.proxy_for, results))
    return made[0] if single else made
