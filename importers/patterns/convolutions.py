"""Conv and ConvTranspose."""

from typing import Any

from roundtrip.importers.frontend.constants import constant
from roundtrip.importers.frontend.queries import Weight, dims
from roundtrip.importers.patterns.formula import Behind, Term, op
from roundtrip.importers.patterns.linear import biased, require_own_bias
from roundtrip.importers.patterns.registry import Rule, Seen, layer, recognises, require
from roundtrip.importers.patterns.windows import WindowAttributes
from roundtrip.onnx.graph import Node, Value

# TensorFlow's converter ends a slice here to take all of an axis.
TO_THE_END = 10**9


def _bias(own: Weight | None, added: Weight | None, channels: int, rank: int, axis: int = 1) -> Weight | None:
    require(not (own and added), "it has a bias already")
    require(not own or own.shape == (channels,), "the bias is not one value per channel")
    require(not added or added.lies_along(axis, channels, rank), "the sum is not one value per channel")
    return added.reshape(channels) if added else own


def _convolution(w: Weight, b: Weight | None, groups: int, window: WindowAttributes) -> Rule:
    require(groups > 0 and w.shape[0] % groups == 0, "the groups do not divide the channels")
    made = layer(
        f"Conv{len(window.kernel)}d",
        {"weight": w, "bias": b},
        in_channels=w.shape[1] * groups,
        out_channels=w.shape[0],
        kernel_size=window.kernel,
        stride=window.stride,
        padding=window.padding or (0,) * len(window.kernel),
        dilation=window.dilation,
        groups=groups,
        bias=b is not None,
    )
    return made if window.padding else window.padded(made)


def _takes_all(node: Node) -> bool:
    bounds = [constant(value) for value in node.inputs[1:]]
    if node.op_type != "Slice" or len(bounds) < 3 or any(bound is None for bound in bounds):
        return False
    starts, ends, axes, *steps = (bound.tolist() for bound in bounds if bound is not None)
    sizes = dims(node.inputs[0]) if node.inputs[0] else ()
    limits = [sizes[axis] if -len(sizes) <= axis < len(sizes) else None for axis in axes]
    whole = all(end >= (size if isinstance(size, int) else TO_THE_END) for end, size in zip(ends, limits))
    return whole and not any(starts) and all(step == 1 for row in steps for step in row)


def _flat_convolution(x: Term, w: Term, the: Any) -> Term:
    def transposed(inner: Term, order: Term) -> Term:
        inner = Behind(inner, _takes_all)
        return Behind(op.Transpose(inner, perm=order), _takes_all) | inner

    product = op.Conv(transposed(op.Unsqueeze(x, axes=the.new), the.before), w, the.own, others=the.given)
    squeezed = op.Squeeze(transposed(product, the.after), axes=the.old)
    added: Term = the.added
    return squeezed + added | squeezed


@recognises(_flat_convolution)
def flat_convolution(
    x: Value,
    w: Weight,
    own: Weight | None,
    added: Weight | None,
    given: Any,
    new: Any,
    old: Any,
    before: Any,
    after: Any,
) -> Rule:
    """TensorFlow writes Conv1d as a Conv2d with a spatial axis of size 1."""
    require(len(w.shape) == 4 and new and old and len(new) == len(old) == 1, "it is not one axis of four")
    before, after = before or (0, 1, 2, 3), after or (0, 1, 2, 3)
    require(sorted(before) == sorted(after) == [0, 1, 2, 3], "the orders are not of four axes")
    flat, window = before.index(new[0] % 4), WindowAttributes.of(given, w.shape[2:], ())
    require(flat >= 2 and after[old[0] % 4] == flat and w.shape[flat] == 1, "the extra axis is in use")
    require(not window.pads or not any(window.pads[flat - 2 :: 2]), "the extra axis is padded")
    kept = 3 - flat
    window = WindowAttributes(
        (window.kernel[kept],),
        (window.stride[kept],),
        (window.dilation[kept],),
        window.pads and window.pads[kept::2],
        window.extra_first,
    )
    first, last = _without(before, new[0] % 4), _without(after, flat)
    b = _bias(own, added, w.shape[0], 3, last.index(1))
    convolve = _convolution(w.reshape(*w.shape[:2], -1), b, given["group"], window)
    return lambda x: _permuted(convolve(_permuted(x, first)), last)


def _without(order: tuple[int, ...], dropped: int) -> tuple[int, ...]:
    return tuple(axis - (axis > dropped) for axis in order if axis != dropped)


def _permuted(x: Any, order: tuple[int, ...]) -> Any:
    return x if order == (0, 1, 2) else x.permute(*order)


def _either_convolution(x: Term, w: Term, the: Any) -> Term:
    product = op.Conv(x, w, the.own, others=the.given) | op.ConvTranspose(x, w, the.own, others=the.given)
    return biased(product.named(the.product), the.added, the.total)


@recognises(_either_convolution)
def convolution(
    x: Value,
    w: Weight,
    own: Weight | None,
    added: Weight | None,
    given: Any,
    product: Seen,
    total: Seen | None,
) -> Rule:
    require_own_bias(product, total)
    if (node := product.producer) and node.op_type == "ConvTranspose":
        return _transposed_convolution(w, own, added, given)
    window = WindowAttributes.of(given, w.shape[2:], dims(x)[2:])
    return _convolution(w, _bias(own, added, w.shape[0], len(w.shape)), given["group"], window)


def _channels_last(x: Term, w: Term, b: Term, the: Any) -> Term:
    product = op.Conv(x, w, others=the.given) | op.ConvTranspose(x, w, others=the.given)
    return (op.Transpose(product.named(the.product), perm=the.order) + b).named(the.total)


@recognises(_channels_last)
def convolution_with_later_bias(
    x: Value, w: Weight, b: Weight, given: Any, order: Any, product: Seen, total: Seen
) -> Rule:
    """Keras moves the channels to the end first."""
    rank, node = len(w.shape), product.producer
    require(node and not any(node.inputs[2:]), "it has a bias already")
    require(order == (0, *range(2, rank), 1), "the channels do not go to the end")
    require(b.lies_along(-1, b.tensor.numel(), rank), "the sum is not one value per channel")
    require_own_bias(product, total)
    convolve = convolution(x, w, b.reshape(-1), None, given, product, None)
    return lambda x: convolve(x).permute(*order)


def _transposed_convolution(w: Weight, own: Weight | None, added: Weight | None, given: Any) -> Rule:
    require("output_shape" not in given and "SAME" not in given["auto_pad"], "the padding follows the size")
    window, groups = WindowAttributes.of(given, w.shape[2:], ()), given["group"]
    count, channels = len(window.kernel), w.shape[1] * groups
    extra = given.get("output_padding") or (0,) * count
    require(groups > 0 and w.shape[0] % groups == 0, "the groups do not divide the channels")
    require(len(extra) == count, "the attributes disagree")
    require(all(0 <= more < step for more, step in zip(extra, window.stride)), "torch cannot add so much")
    b = _bias(own, added, channels, len(w.shape))
    made = layer(
        f"ConvTranspose{count}d",
        {"weight": w, "bias": b},
        in_channels=w.shape[0],
        out_channels=channels,
        kernel_size=window.kernel,
        stride=window.stride,
        padding=window.padding or (0,) * count,
        output_padding=extra,
        groups=groups,
        bias=b is not None,
        dilation=window.dilation,
    )
    pads = window.pads or ()
    crop = [slice(start or None, -end or None) for start, end in zip(pads, pads[count:])]
    return made if window.padding else lambda x: made(x)[(..., *crop)]
