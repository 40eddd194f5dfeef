"""How channels pass through arithmetic, reductions and products."""

from collections.abc import Sequence
from math import isclose, prod
from typing import Any

import torch

from roundtrip.edit.channels.attention_rules import fused_attention
from roundtrip.edit.channels.axes import Axis, Obstacle
from roundtrip.edit.channels.ties import Axes, Ties, swapped, ties
from roundtrip.edit.core.tapes import function_of, tensors_of
from roundtrip.ir.graph import leaves
from roundtrip.ir.tape import Body, Var, flat_steps


@ties(
    "alias abs neg pos sign exp expm1 exp2 log log1p log2 log10 sqrt rsqrt square reciprocal sin cos tan "
    "asin acos atan atan2 sinh cosh asinh acosh atanh erf erfc floor ceil round trunc logit isnan isinf "
    "isfinite nan_to_num add sub mul div truediv floordiv floor_divide true_divide mod remainder fmod pow "
    "radd rsub rmul rdiv rtruediv rpow iadd isub imul idiv itruediv addcmul addcdiv lerp maximum minimum "
    "clamp clip clamp_min clamp_max eq ne lt le gt ge and or xor invert logical_and logical_or logical_xor "
    "logical_not bitwise_and bitwise_or bitwise_not masked_fill relu relu6 leaky_relu rrelu elu celu selu "
    "gelu silu mish hardswish hardsigmoid hardtanh sigmoid logsigmoid log_sigmoid tanh softplus softsign "
    "softshrink hardshrink tanhshrink threshold dropout dropout1d dropout2d dropout3d alpha_dropout "
    "feature_alpha_dropout bernoulli uniform normal fill zero copy clone contiguous detach data cpu cuda "
    "float double half bfloat16 long int bool requires_grad zeros_like ones_like full_like empty_like "
    "rand_like randn_like expand_as assign"
)
def elementwise(t: Ties, *args: Any, **kwargs: Any) -> Axes | None:
    tensors = tensors_of((args, kwargs))
    if len(tensors) < 2:
        _follow_mean(t, *args)
        return t[tensors[0]] if tensors and len(t[tensors[0]]) == len(t.shape) else None
    if function_of(t.step).endswith(("add", "sub")):
        for value in tensors:
            if value.tensor is not None:
                for axis in t[value]:
                    t.use(axis, "shifts")
    return t.broadcast(*(t[value] for value in tensors))


def _follow_mean(t: Ties, total: Any = None, factor: Any = None, *rest: Any) -> None:
    """Some exporters spell a mean as a sum times 1/n, or over n."""
    step, power = t.step, {"mul": -1, "div": 1, "truediv": 1}.get(function_of(t.step))
    source = total.step if power and type(total) is Var and type(factor) in (int, float) else None
    if power and source and function_of(source) == "sum":
        x, dim = source.args[0], [*source.args[1:], source.kwargs.get("dim")][0]
        axes = [t[x][place] for place in _places(dim, len(t[x]))]
        if isclose(factor, prod(axis.size for axis in axes) ** power, rel_tol=1e-6):
            t.rewrite(
                axes, lambda: (step.target, (total, prod(map(Axis.new_size, axes)) ** power), step.kwargs)
            )


@ties("where")
def where(t: Ties, *args: Any, **kwargs: Any) -> Any:
    return elementwise(t, *args, **kwargs) if len(args) + len(kwargs) == 3 else None


@ties("to type_as")
def cast(t: Ties, x: Var, *args: Any, **kwargs: Any) -> Axes:
    return t[x]


@ties("softmax log_softmax precise_log_softmax softmin")
def softmax(t: Ties, x: Var, dim: int, *args: Any, **kwargs: Any) -> Axes | None:
    if dim is None or not t[x]:
        return None
    t.mixers.append((t.step, t[x][dim]))
    t.choices.append(t[x][dim])
    return t[x]


@ties("onnx_op")
def onnx_op(t: Ties, operator: str, *args: Any, opset: int = 13, **attributes: Any) -> Any:
    if (
        operator in ("MultiHeadAttention", "GroupQueryAttention")
        and attributes.get("domain") == "com.microsoft"
    ):
        return fused_attention(t, *args)
    if operator == "QuantizeDequantize":
        return t[args[0]]
    if operator == "TopK":
        return topk(t, args[0], None, attributes.get("axis", -1))
    if operator == "GatherND" and not attributes.get("batch_dims"):
        x, index = args
        depth = t[index][-1]
        for axis in (depth, *t[x][: depth.size]):
            axis.lock(t.why)
        return (*t[index][:-1], *t[x][depth.size :])
    if operator not in ("Softmax", "LogSoftmax") or opset >= 13:
        return None
    # Before opset 13, all axes from `axis` on are normalised together.
    for axis in t[args[0]][attributes.get("axis", 1) :]:
        t.mixers.append((t.step, axis))
        t.choices.append(axis)
    return t[args[0]]


@ties("normalize")
def normalize(t: Ties, x: Var, p: float = 2, dim: Any = 1, eps: float = 0) -> Axes:
    t.mixers += [(t.step, t[x][place]) for place in _places(dim, len(t[x]))]
    return t[x]


@ties("sum mean amax amin prod logsumexp any all argmax argmin max min")
def reduce(t: Ties, x: Var, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if type(dim) is Var:
        return elementwise(t, x, dim)
    places = _places(dim, len(t[x]))
    for axis in (t[x][place] for place in places):
        t.mixers.append((t.step, axis))
        if any(value.dtype == torch.int64 for value in leaves(t.step.result, Var)):
            t.choices.append(axis)
    kept = [t.fixed(1) if place in places else axis for place, axis in enumerate(t[x])]
    axes = tuple(axis for place, axis in enumerate(kept) if keepdim or place not in places)
    return [axes, axes]


@ties("var std var_mean std_mean")
def spread(t: Ties, x: Var, dim: Any = None, *rest: Any, keepdim: bool = False, **kwargs: Any) -> Any:
    return None if type(dim) is bool else reduce(t, x, dim, rest[1] if rest[1:] else keepdim)


@ties("norm vector_norm")
def norm(t: Ties, x: Var, order: Any = 2, dim: Any = None, keepdim: bool = False, **kwargs: Any) -> Any:
    return reduce(t, x, dim, keepdim)


def _places(dim: Any, rank: int) -> list[int]:
    dims = [dim] if type(dim) is int else dim or range(rank)
    return [place % rank for place in dims if rank]


@ties("topk")
def topk(t: Ties, x: Var, k: Any, dim: int = -1, *args: Any, **kwargs: Any) -> list[Axes]:
    least = t.size(t.shape[dim])
    t.conditions.append((t[x][dim], least.__le__, Obstacle(t.step, f"takes the top {least}")))
    t.choices.append(t[x][dim])
    t.mixers.append((t.step, t[x][dim]))
    return [swapped(t[x], dim, t.fixed(least))] * 2


@ties("sort argsort")
def sort(t: Ties, x: Var, dim: int = -1, *args: Any, **kwargs: Any) -> list[Axes]:
    t.choices.append(t[x][dim])
    t.mixers.append((t.step, t[x][dim]))
    return [t[x], t[x]]


@ties("cosine_similarity")
def cosine_similarity(t: Ties, a: Var, b: Var, dim: int = 1, eps: float = 0) -> Axes:
    axes = t.broadcast(t[a], t[b])
    t.mixers.append((t.step, axes[dim]))
    return swapped(axes, dim)


@ties("cumsum cumprod flip")
def in_order(t: Ties, x: Var, dim: Any = None, *rest: int, dims: Any = None, dtype: Any = None) -> Axes:
    for place in leaves([dim, rest, dims], int):
        t[x][place].lock(t.why)
    return t[x]


@ties("roll")
def roll(t: Ties, x: Var, shifts: Any, dims: Any = None) -> Any:
    return None if dims is None else in_order(t, x, dims)


@ties("tril triu")
def triangle(t: Ties, x: Var, diagonal: Any = 0) -> Any:
    return in_order(t, x, (-2, -1))


@ties("matmul mm bmm mv dot")
def matmul(t: Ties, a: Var, b: Var) -> Axes:
    left, right = t[a], t[b]
    rows, columns = left[-2:-1], right[-1:] if right[1:] else ()
    _contract(t, (a, left[-1], rows), (b, right[-2:][0], columns))
    return (*t.broadcast(left[:-2], right[:-2]), *rows, *columns)


@ties("addmm baddbmm")
def addmm(t: Ties, bias: Var, a: Var, b: Var, *, alpha: Any = 1, beta: Any = 1) -> Axes:
    for axis in t[bias] if bias.tensor is not None else ():
        t.use(axis, "shifts")
    axes: Any = matmul(t, a, b)
    return t.broadcast(axes, t[bias])


@ties("einsum")
def einsum(t: Ties, equation: str, *operands: Any) -> Axes | None:
    values = leaves(operands, Var)
    given, arrow, wanted = equation.replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        return None
    named: list[dict[str, Axes]] = []
    for letters, value in zip(given.split(","), values):
        axes, widths = list(t[value]), {".": len(t[value]) - len(letters) + 1}
        named.append({c: tuple(axes.pop(0) for _ in range(widths.get(c, 1))) for c in letters})
        if len(named[-1]) != len(letters):
            return None
    tied = {c: t.broadcast(*(own[c] for own in named if c in own)) for c in dict.fromkeys(given) if c != ","}
    for letter in (c for c in tied if c not in wanted):
        if letter == "." or len(values) != 2 or not all(letter in own for own in named):
            t.mixers += [(t.step, axis) for axis in tied[letter]]
            continue
        alone = [sum((own[c] for c in own if c in wanted and given.count(c) == 1), ()) for own in named]
        _contract(t, *((value, own[letter][0], rest) for value, own, rest in zip(values, named, alone)))
    return tuple(axis for letter in wanted for axis in tied[letter])


def _contract(t: Ties, *sides: tuple[Var, Axis, Axes]) -> None:
    """Each side is a factor, its axis that is summed over, and its axes that only it gives the result."""
    t.tie(*(summed for _, summed, _ in sides))
    weights = [side for side in sides if side[0] in t.sources]
    if len(weights) != 1:
        t.products.append((t.step, sides[0][1], sides[0][0], sides[1][0]))
        return
    [(weight, summed, made)] = weights
    t.use(summed, "reads")
    for axis in made:
        t.layer(t.use(axis, "makes"), weight)


@ties("cond")
def cond(t: Ties, condition: Any, then: Body, otherwise: Body) -> list[Axes] | None:
    pairs = list(zip(leaves(then.output, Var), leaves(otherwise.output, Var)))
    if any(a.shape is None or len(t[a]) != len(t[b]) for a, b in pairs):
        return None
    t.lock(condition, t.why)
    return [tuple(map(t.tie, t[a], t[b])) for a, b in pairs]


@ties("with_backward")
def with_backward(
    t: Ties,
    backward: Body | None,
    inputs: list[Var],
    outputs: list[Var],
    saved: Sequence[Var] = (),
    kept: Sequence[Var] = (),
    **marks: Any,
) -> list[Axes]:
    """A backward that spells out no size fits any, so its calls need no rules."""
    sizes = {axis.size for x in (*inputs, *outputs) for axis in t[x]} - {1}
    steps = flat_steps(backward.steps if backward else [])
    if backward and not sizes.isdisjoint(leaves([(step.args, step.kwargs) for step in steps], int)):
        for inner, outer in zip((*backward.inputs, *backward.output), (*outputs, *saved, *kept, *inputs)):
            for a, b in zip(t[inner][::-1], t[outer][::-1]) if inner else ():
                if a.size == b.size:
                    t.tie(a, b)
    return [t[x] for x in outputs]
