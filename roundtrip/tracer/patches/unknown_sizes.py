"""Helpers for recording results whose sizes are known only when the model runs."""

from collections.abc import Sequence

from roundtrip.ir.graph import Tree
from roundtrip.ir.tape import Dim, Var
from roundtrip.tracer.symbolic_sizes import plain
from roundtrip.tracer.tracer import Tracer


def unknown_size(tracer: Tracer) -> Dim:
    return plain(tracer.sizes.environment.unknown_size())


def like(tracer: Tracer, value: Var) -> Var:
    """A new value of the same type. Sizes that depend on data are its own."""
    assert value.shape is not None
    shape = [unknown_size(tracer) if tracer.sizes.hint(dim) is None else dim for dim in value.shape]
    return Var(value.dtype, tuple(shape), wrappers=value.wrappers)


def either(tracer: Tracer, a: Var, b: Var) -> Var | None:
    """A new value that may be the one or the other, or None if their dtypes or ranks differ."""
    first, second = (tuple(map(tracer.sizes.simplify, value.shape or ())) for value in (a, b))
    if "sequence" in a.wrappers + b.wrappers:
        # An empty sequence has no shape for its items yet.
        first, second = first or second, second or first
    if set(first + second) <= {1}:
        # Paddle mixes scalars with vectors of one element.
        first = second = max(first, second)
    if a.dtype != b.dtype or len(first) != len(second):
        return None
    shape = [x if x == y else unknown_size(tracer) for x, y in zip(first, second)]
    return Var(a.dtype, tuple(shape), wrappers=max(a.wrappers, b.wrappers, key=len))


def record(
    tracer: Tracer, target: str, args: Tree, kwargs: Tree, results: Sequence[Var], single: bool = False
) -> Tree:
    """Add a step with these new values as its results, and return their proxies."""
    step = tracer.add(target, args, kwargs, results[0] if single else tuple(results))
    for value in results:
        value.step = step
    made = tuple(map(tracer.proxy_for, results))
    return made[0] if single else made
