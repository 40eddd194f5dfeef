"""Recognises formulas that a model spells out, from the nodes that made a value.

Nothing is removed here. A rule that writes a formula another way leaves the old nodes to dead-code
elimination, so those that something else reads stay.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from roundtrip.exporters.lower.builder import Builder, Value


class RmsNorm(NamedTuple):
    """`x` over its root mean square along the last axis, computed in float32, times `weight`."""

    x: Value
    # A vector of the dtype of `x`.
    weight: Value | None
    eps: float


class Rotation(NamedTuple):
    """Each pair of features of `x`, turned by an angle.

    A pair has one from each half of the last axis or, if it is interleaved, two neighbours.
    """

    x: Value
    # One for each pair. On the other axes, they and `x` broadcast together.
    cos: Value
    sin: Value


def inputs_of(value: Value | None, operator: str) -> list[Any]:
    """The inputs of the node that made a value, if it is of this standard operator."""
    node = value.producer if value else None
    return node.inputs if node and node.operation.standard == operator else []


def operands_of(value: Value, operator: str) -> Iterator[tuple[Value, Value]]:
    """The two inputs of a commutative operator, in both orders."""
    if inputs := inputs_of(value, operator):
        yield from ((inputs[0], inputs[1]), (inputs[1], inputs[0]))


def setting_of(value: Value, name: str, position: int | None = None) -> Any:
    """An attribute of the node that made a value, or the constant input that it became in later opsets."""
    node = value.producer
    assert node
    item = node.attributes.get(name)
    if item is None and position is not None and (given := node.inputs[position:]) and given[0]:
        return given[0] if given[0].constant is None else given[0].constant.tolist()
    return list(item) if isinstance(item, tuple) else item


def scalar_of(value: Value) -> Any:
    """The number that a constant without axes holds."""
    return value.constant.item() if value.constant is not None and value.rank == 0 else None


def is_range(x: Value) -> bool:
    """Whether it counts 0, 1, 2 and so on."""
    inputs = inputs_of(x, "Range")
    return bool(inputs) and (scalar_of(inputs[0]), scalar_of(inputs[2])) == (0, 1)


def rms_norm_of(y: Value) -> RmsNorm | None:
    if y.loose or not y.known_shape or type(y.shape[-1]) is not int:
        return None
    for normed, weight in operands_of(y, "Mul"):
        wide = inputs_of(normed, "Cast")
        if weight.known_shape != y.shape[-1:] or not (norm := _unweighted(wide[0] if wide else normed)):
            continue
        x = next(iter(inputs_of(norm.x, "Cast")), norm.x) if wide else norm.x
        if x.dtype == y.dtype and x.is_float and x.dtype.itemsize <= 4 and x.shape == y.shape:
            return RmsNorm(x, weight, norm.eps)
    return _unweighted(y)


def _unweighted(y: Value) -> RmsNorm | None:
    if inputs := inputs_of(y, "RMSNormalization"):
        scale = next(iter(inputs_of(inputs[1], "Expand")), inputs[1]).constant
        is_plain = setting_of(y, "axis") == -1 and scale is not None and bool((scale == 1).all())
        return RmsNorm(inputs[0], None, setting_of(y, "epsilon")) if is_plain else None
    for x, square in _over_root(y) if y.dtype == torch.float32 else ():
        for mean, eps in operands_of(square, "Add"):
            if scalar_of(eps) is not None and _is_mean_square(mean, x) and not _is_centred(x):
                return RmsNorm(x, None, scalar_of(eps))
    return None


def _over_root(y: Value) -> Iterator[tuple[Value, Value]]:
    """Each `a` and `b` for which `y` is `a / sqrt(b)`."""
    if (inputs := inputs_of(y, "Div")) and (root := inputs_of(inputs[1], "Sqrt")):
        yield inputs[0], root[0]
    for x, factor in operands_of(y, "Mul"):
        if (inputs := inputs_of(factor, "Reciprocal")) and (root := inputs_of(inputs[0], "Sqrt")):
            yield x, root[0]
        elif (inputs := inputs_of(factor, "Pow")) and scalar_of(inputs[1]) == -0.5:
            yield x, inputs[0]


def _is_mean_square(mean: Value, x: Value) -> bool:
    if not (inputs := inputs_of(mean, "ReduceMean")) or setting_of(mean, "keepdims") == 0:
        return False
    power = inputs_of(inputs[0], "Pow")
    is_square = inputs_of(inputs[0], "Mul") == [x, x] or (power[:1] == [x] and scalar_of(power[1]) == 2)
    return is_square and setting_of(mean, "axes", 1) in ([-1], [x.rank - 1])


def _is_centred(x: Value) -> bool:
    """Then the formula is a layer norm, which runtimes fuse whole."""
    inputs = inputs_of(x, "Sub")
    return bool(inputs) and inputs_of(inputs[1], "ReduceMean")[:1] == inputs[:1]


def rotation_of(op: Builder, y: Value, interleaved: bool = False) -> Rotation | None:
    """Of `x * cos + cat(-second_half, first_half) * sin`. Adds the nodes that give one angle a pair."""
    for straight, crossed in operands_of(y, "Add"):
        for turned, sin in operands_of(crossed, "Mul"):
            x = _before_neighbours_turn(turned) if interleaved else _before_quarter_turn(turned)
            for same, cos in operands_of(straight, "Mul"):
                if same is x and x.rank == straight.rank == crossed.rank and not y.loose:
                    cosines, sines = (_one_a_pair(op, table, interleaved) for table in (cos, sin))
                    if cosines and sines and cosines.shape[-1] * 2 == sines.shape[-1] * 2 == x.shape[-1]:
                        return Rotation(x, cosines, sines)
    return None


def _halves(x: Value) -> list[Value]:
    """The two tensors that are joined along the last axis, if they are of one fixed width."""
    parts = inputs_of(x, "Concat")
    if len(parts) != 2 or not x.known_shape or setting_of(x, "axis") not in (-1, x.rank - 1):
        return []
    return parts if type(x.shape[-1]) is int and parts[0].shape[-1] * 2 == x.shape[-1] else []


def _before_quarter_turn(turned: Value) -> Value | None:
    if not (parts := _halves(turned)) or not (negated := inputs_of(parts[0], "Neg")):
        return None
    x, start = _cut_from(parts[1])
    is_whole = x and x.known_shape == turned.shape and start == 0
    return x if is_whole and _cut_from(negated[0]) == (x, turned.shape[-1] // 2) else None


def _before_joining_neighbours(x: Value) -> Value | None:
    """The tensor with a last axis of 2 that this was flattened from."""
    inputs = inputs_of(x, "Reshape")
    if not inputs or not x.known_shape or type(x.shape[-1]) is not int:
        return None
    return inputs[0] if inputs[0].known_shape == (*x.shape[:-1], x.shape[-1] / 2, 2) else None


def _before_last_axis(x: Value) -> Value | None:
    inputs = inputs_of(x, "Unsqueeze")
    return inputs[0] if inputs and setting_of(x, "axes", 1) in ([-1], [x.rank - 1]) else None


def _before_neighbours_turn(turned: Value) -> Value | None:
    """Of `stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)`."""
    pairs = _before_joining_neighbours(turned)
    negated, even = map(_before_last_axis, _halves(pairs)) if pairs and _halves(pairs) else (None, None)
    if not even or not (odd := inputs_of(negated, "Neg")):
        return None
    x, start = _cut_from(even, 2)
    is_whole = x and x.known_shape == turned.shape and start == 0
    return x if is_whole and _cut_from(odd[0], 2) == (x, 1) else None


def _cut_from(part: Value, step: int = 1) -> tuple[Value | None, int]:
    """The tensor that this is a run of the last axis of, and where the run starts."""
    last = ([-1], [part.rank - 1])
    if (inputs := inputs_of(part, "Slice")) and type(width := inputs[0].shape[-1]) is int:
        starts, is_run = setting_of(part, "starts", 1), (setting_of(part, "steps", 4) or [1]) == [step]
        if is_run and type(starts) is list and setting_of(part, "axes", 3) in last:
            return inputs[0], slice(starts[0], None).indices(width)[0]
    elif (inputs := inputs_of(part, "Split")) and [setting_of(part, "axis")] in last and step == 1:
        assert part.producer
        return inputs[0], sum(piece.shape[-1] for piece in part.producer.outputs[: part.index])
    return None, 0


def _one_a_pair(op: Builder, table: Value, interleaved: bool) -> Value | None:
    """The first number of each pair, if the way that the tensor was made shows the second to be equal."""
    if not table.known_shape or type(width := table.shape[-1]) is not int or width % 2:
        return None
    if table.constant is not None:
        first, second = (
            table.constant.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else table.constant.chunk(2, -1)
        )
        return op.constant(first) if torch.equal(first, second) else None
    half_shape = (*table.shape[:-1], width // 2)
    if interleaved and (copied := inputs_of(_before_joining_neighbours(table), "Expand")):
        return _before_last_axis(copied[0]) if copied[0].shape[:-1] == half_shape else None
    if not interleaved and (parts := _halves(table)):
        return parts[0] if parts[0] is parts[1] else None
    if not (node := table.producer) or not _treats_features_alike(table):
        return None
    if (source := node.inputs[0]) and (half := _one_a_pair(op, source, interleaved)):
        result = op.node(node.op_type, half, *node.inputs[1:], **node.attributes)
        return result.declare(half_shape)
    return None


def _treats_features_alike(y: Value) -> bool:
    """Whether its node does the same at each place on the last axis of its first input."""
    last = {-1, y.rank - 1}
    if inputs := inputs_of(y, "Mul"):
        return bool(inputs[1].known_shape == ())
    if inputs := inputs_of(y, "Gather"):
        return bool((setting_of(y, "axis") or 0) % inputs[0].rank < inputs[0].rank - 1)
    if inputs_of(y, "Unsqueeze") or inputs_of(y, "Slice"):
        axes = setting_of(y, "axes", 3 if inputs_of(y, "Slice") else 1)
        return type(axes) is list and last.isdisjoint(axes)
    return any(inputs_of(y, operator) for operator in ("Cos", "Sin", "Cast"))


def before_repeated_heads(x: Value) -> Value:
    """Keys or values as they were before each head was repeated for its group of queries."""
    merged = inputs_of(x, "Reshape")
    copies = inputs_of(merged[0], "Expand") if merged else []
    if not copies or not (source := inputs_of(copies[0], "Unsqueeze")):
        return x
    own: Value = source[0]
    if own.rank != 4 or merged[0].rank != 5 or setting_of(copies[0], "axes", 1) not in ([2], [-3]):
        return x
    batch, heads, count, *rest = merged[0].shape
    return own if own.shape == (batch, heads, *rest) and x.shape == (batch, heads * count, *rest) else x
