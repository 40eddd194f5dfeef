"""Random numbers. They have torch's distributions, and come from the runtime's own generator."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from roundtrip.exporters.lower.builder import Builder, Operand, Size, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.shapes import listed

# Each passes with a probability of over 0.95, so all fail less than once in 1e15 draws.
_GAMMA_CANDIDATES = 12


def _draw(kind: str, op: Builder, sizes: Sequence[Size]) -> Value:
    if sizes and all(isinstance(size, int) for size in sizes):
        return op.node(f"Random{kind}", shape=sizes)
    return op.node(f"Random{kind}Like", op.full(sizes, 0, torch.float32))


def _new(kind: str, op: Builder, *sizes: Any, size: Any = None, dtype: Any = None) -> Value:
    drawn = _draw(kind, op, listed(sizes, size))
    return _below_one(op, drawn) if kind == "Uniform" else drawn


def _below_one(op: Builder, uniform: Value) -> Value:
    """Rounding to 16 bits must not reach 1."""
    info = torch.finfo(op.result.dtype)
    return op.Clip(uniform, 0, 1 - info.eps / 2) if info.bits < 32 else uniform


def _like(kind: str, op: Builder, x: Value, *, dtype: Any = None) -> Value:
    return _new(kind, op, op.sizes(x))


for _name, _kind in (("rand", "Uniform"), ("randn", "Normal")):
    exports(f"torch.{_name}")(partial(_new, _kind))
    exports(f"torch.{_name}_like")(partial(_like, _kind))


@exports("Tensor.uniform")
def uniform(op: Builder, x: Value, low: Any = 0, to: Any = 1) -> Value:
    return op.Add(op.Mul(_draw("Uniform", op, op.sizes(x)), to - low), low)


@exports("Tensor.normal")
def normal_fill(op: Builder, x: Value, mean: Operand = 0, std: Operand = 1) -> Value:
    return normal(op, mean, std, op.sizes(x))


@exports("torch.normal")
def normal(op: Builder, mean: Operand = 0, std: Operand = 1, size: Any = None, *, dtype: Any = None) -> Value:
    mean, std = (op.cast(x, op.result.dtype) for x in (mean, std))
    noise = _draw("Normal", op, op.sizes(op.Add(mean, std)) if size is None else size)
    return op.Add(op.Mul(op.cast(noise, std.dtype), std), mean)


@exports("Tensor.exponential")
def exponential(op: Builder, x: Value, lambd: float = 1.0) -> Value:
    return op.Div(op.Log(op.Sub(1, _draw("Uniform", op, op.sizes(x)))), -lambd)


@exports("torch.bernoulli")
def bernoulli(op: Builder, x: Value, p: Operand | None = None) -> Value:
    return op.Less(_draw("Uniform", op, op.sizes(x)), op.cast(x if p is None else p, torch.float32))


@exports("Tensor.bernoulli_")
def bernoulli_fill(op: Builder, x: Value, p: Operand = 0.5) -> Value:
    return bernoulli(op, x, p)


@exports("torch.randint")
def randint(
    op: Builder, *args: Any, low: Any = 0, high: Any = None, size: Any = None, dtype: Any = None
) -> Value:
    *bounds, size = args if size is None else (*args, size)
    low, high = [low, *bounds, *([] if high is None else [high])][-2:]
    fraction = op.RandomUniformLike(op.full(size, 0, torch.float64))
    return op.Add(op.cast(op.Mul(fraction, high - low), torch.int64), low)


@exports("torch.randint_like")
def randint_like(op: Builder, x: Value, *bounds: Any, **named: Any) -> Value:
    return randint(op, *bounds, size=op.sizes(x), **{k: v for k, v in named.items() if k in ("low", "high")})


@exports("Tensor.random_")
def random_fill(op: Builder, x: Value, first: Any, second: Any = None) -> Value:
    return randint(op, *([first] if second is None else [first, second]), op.sizes(x))


@exports("torch.binomial")
def binomial(op: Builder, count: Value, prob: Value) -> Value:
    """All the trials are drawn at once, along a new first axis."""
    count = op.Add(count, op.Mul(prob, 0))
    most = op.number(op.cast(op.Relu(op.ReduceMax(count, keepdims=0)), torch.int64))
    trial = op.unsqueeze(op.cast(op.arange(most), count.dtype), *range(1, count.rank + 1))
    is_hit = op.Less(_draw("Uniform", op, [most, *op.sizes(count)]), op.cast(prob, torch.float32))
    return op.ReduceSum(op.cast(op.And(is_hit, op.Less(trial, count)), count.dtype), axes=[0], keepdims=0)


@exports("torch._standard_gamma")
def standard_gamma(op: Builder, x: Value) -> Value:
    return op.Max(_gamma(op, x), torch.finfo(x.dtype).tiny)


@exports("torch._sample_dirichlet")
def dirichlet(op: Builder, x: Value) -> Value:
    drawn, info = op.Max(_gamma(op, x), torch.finfo(torch.float64).tiny), torch.finfo(x.dtype)
    shares = op.Div(drawn, op.ReduceSum(drawn, axes=[x.rank - 1]))
    return op.Min(op.Max(shares, info.tiny), 1 - info.eps / 2)


def _gamma(op: Builder, shape: Value) -> Value:
    """Marsaglia and Tsang's method, in doubles. It takes the first of several candidates that passes."""
    shape = op.cast(shape, torch.float64)
    # A shape below 1 is drawn as the next higher one, and then scaled.
    is_small = op.Less(shape, 1)
    d = op.Sub(op.Add(shape, op.cast(is_small, torch.float64)), 1 / 3)
    candidates = op.full([_GAMMA_CANDIDATES, *op.sizes(shape)], 0, torch.float64)
    x = op.RandomNormalLike(candidates)
    root = op.Add(op.Div(x, op.Sqrt(op.Mul(d, 9))), 1)
    v = op.Mul(op.Mul(root, root), root)
    bound = op.Add(op.Mul(op.Mul(x, x), 0.5), op.Mul(d, op.Add(op.Sub(1, v), op.Log(v))))
    passes = op.And(op.Greater(v, 0), op.Less(op.Log(op.RandomUniformLike(candidates)), bound))
    first = op.Squeeze(op.GatherElements(v, op.ArgMax(op.cast(passes, torch.float32), axis=0), axis=0), [0])
    scale = op.Where(is_small, op.Pow(op.Sub(1, op.RandomUniformLike(shape)), op.Reciprocal(shape)), 1)
    return op.Mul(op.Mul(d, first), scale)


@exports("torch.poisson")
def poisson(op: Builder, x: Value) -> Value:
    """Count the exponential times that fit into each rate."""

    def arrive(_: Value, keep_going: Value, left: Value, count: Value) -> list[Value]:
        left = op.Add(left, op.Log(op.Sub(1, op.RandomUniformLike(rate))))
        fits = op.cast(op.Greater(left, 0), torch.float64)
        return [op.Greater(op.ReduceSum(fits, keepdims=0), 0), left, op.Add(count, fits)]

    rate = op.cast(x, torch.float64)
    # An infinite rate becomes NaN, so that the loop ends.
    zeros = op.Sub(rate, rate)
    given = op.cast(True, torch.bool), op.Add(rate, zeros), zeros
    graph = op.subgraph(arrive, Value.of(torch.int64, ()), *given)
    _, count = (op.declare(y, x.shape) for y in op.multi("Loop", 2, None, *given, body=graph))
    return count


@exports("global_random")
def global_random(op: Builder, name: str, parameters: Sequence[Any], size: Any = None) -> Value:
    kind, size = name.partition(".")[2], size or ()
    if kind == "randint":
        # Python's upper bound is included.
        return randint(op, parameters[0], parameters[1] + (name == "random.randint"), size)
    a, b = parameters or (0, 1)
    if kind in ("gauss", "normal", "standard_normal"):
        return normal(op, a, b, size)
    if kind == "binomial":
        return binomial(op, op.full(size, a, torch.float32), op.cast(b, torch.float32))
    if kind == "beta":
        hits, misses = (_gamma(op, op.full(size, shape, torch.float64)) for shape in (a, b))
        return op.Div(hits, op.Add(hits, misses))
    if kind not in ("random", "uniform"):
        raise NotImplementedError(f"ONNX cannot draw from `{name}` with these parameters")
    return op.Add(op.Mul(op.cast(_draw("Uniform", op, size), torch.float64), b - a), a)


@exports("torch.randperm")
def randperm(op: Builder, n: Size, *, dtype: Any = None) -> Value:
    return op.multi("TopK", 2, _draw("Uniform", op, [n]), [n])[1]


@exports("torch.multinomial")
def multinomial(op: Builder, x: Value, num_samples: int, replacement: bool = False) -> Value:
    weights = op.cast(x, torch.float32)
    if replacement:
        rows = op.Log(op.unsqueeze(weights, *range(2 - x.rank)))
        return op.reshape(op.Multinomial(rows, sample_size=num_samples), [*op.sizes(x)[:-1], num_samples])
    # The first to finish in a race of exponential times.
    return op.multi("TopK", 2, op.Div(weights, exponential(op, x)), [num_samples], axis=-1)[1]
