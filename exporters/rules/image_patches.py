"""Moving pixels between space and channels: shuffles, `unfold` and `fold`."""

import math
from collections.abc import Sequence

import torch

from roundtrip.exporters.lower.builder import Builder, Size, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.spatial import Sizes, batched, per_axis


@exports("F.pixel_shuffle")
def pixel_shuffle(op: Builder, x: Value, upscale_factor: int) -> Value:
    r = upscale_factor
    if x.rank == 4 and op.opset >= 11 and x.dtype.is_floating_point:
        return op.DepthToSpace(x, blocksize=r, mode="CRD")
    *outer, channels, height, width = op.sizes(x)
    blocks = op.reshape(x, [op.product([*outer, channels // (r * r)]), r, r, height, width])
    return op.reshape(
        op.permute(blocks, [0, 3, 1, 4, 2]), [*outer, channels // (r * r), height * r, width * r]
    )


@exports("F.pixel_unshuffle")
def pixel_unshuffle(op: Builder, x: Value, downscale_factor: int) -> Value:
    r = downscale_factor
    *outer, channels, height, width = op.sizes(x)
    blocks = op.reshape(x, [op.product([*outer, channels]), height // r, r, width // r, r])
    return op.reshape(
        op.permute(blocks, [0, 2, 4, 1, 3]), [*outer, channels * r * r, height // r, width // r]
    )


@exports("F.channel_shuffle", "F.native_channel_shuffle")
def channel_shuffle(op: Builder, x: Value, groups: int) -> Value:
    batch, channels, *space = op.sizes(x)
    grouped = op.reshape(x, [batch, groups, channels // groups, op.product(space)])
    return op.reshape(op.transpose(grouped, 1, 2), op.sizes(x), x.shape)


@exports("F.unfold")
def unfold(
    op: Builder, x: Value, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Value:
    kernel, dilations, pads, strides = (
        per_axis(item, 2) for item in (kernel_size, dilation, padding, stride)
    )
    *outer, channels, height, width = op.sizes(x)
    counts = _counts([height, width], kernel, dilations, pads, strides)
    x = op.Pad(x, ([0] * (x.rank - 2) + pads) * 2) if any(pads) else x
    first = x.rank - 2
    for axis in (1, 0):
        pixels = window_pixels(op, counts[axis], kernel[axis], dilations[axis], strides[axis])
        x = op.Gather(x, pixels, axis=first + axis)
    return op.reshape(op.transpose(x, -3, -2), [*outer, channels * op.product(kernel), op.product(counts)])


@exports("F.fold")
def fold(
    op: Builder,
    x: Value,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
) -> Value:
    settings = (output_size, kernel_size, dilation, padding, stride)
    sizes, kernel, dilations, pads, strides = (per_axis(item, 2) for item in settings)
    if op.has("Col2Im"):
        attributes = {"dilations": dilations, "pads": pads * 2, "strides": strides}
        return batched(op, x, 1, lambda x: op.Col2Im(x, sizes, kernel, **attributes))
    # A transposed convolution whose filters each place one pixel of a block.
    area = math.prod(kernel)
    outer = [*op.sizes(x)[:-2], op.size(x, -2) // area]
    blocks = op.reshape(x, [op.product(outer), area, *_counts(sizes, kernel, dilations, pads, strides)])
    placing = op.constant(torch.eye(area, device="cpu").view(area, 1, *kernel), x.dtype)
    image = op.ConvTranspose(blocks, placing, dilations=dilations, strides=strides)
    ends = [size + pad - made for size, pad, made in zip(sizes, pads, op.sizes(image)[2:])]
    image = op.Pad(image, [0] * 6 + [op.greatest(end, 0) for end in ends])
    image = op.Slice(image, pads, [size + pad for size, pad in zip(sizes, pads)], [2, 3])
    return op.reshape(image, [*outer, *sizes])


def window_pixels(op: Builder, count: Size, kernel: Size, dilation: int, stride: int) -> Value:
    """The position of each pixel of each window along one axis, as (kernel, count)."""
    return op.Add(op.unsqueeze(op.Mul(op.arange(kernel), dilation), 1), op.Mul(op.arange(count), stride))


def _counts(sizes: Sequence[Size], *settings: Sequence[int]) -> list[Size]:
    return [(size + (2 * p - d * (k - 1) - 1)) // s + 1 for size, k, d, p, s in zip(sizes, *settings)]
