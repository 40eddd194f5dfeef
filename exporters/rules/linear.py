"""Fully connected layers and convolutions."""

from collections.abc import Callable
from typing import Any

import torch

from roundtrip.exporters.lower.builder import Builder, Number, TooOld, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.spatial import Sizes, batched, per_axis, trailing
from roundtrip.onnx.inference import unknown_size


@exports("F.linear")
def linear(op: Builder, x: Value, weight: Value, bias: Value | None = None) -> Value:
    if x.rank == weight.rank == 2 and not x.loose and x.dtype.is_floating_point and (bias or op.opset >= 11):
        return op.Gemm(x, weight, bias, transB=1)
    return affine(op, x, op.transpose(weight, 0, -1), bias)


def affine(op: Builder, x: Value, matrix: Value, bias: Value | None) -> Value:
    is_rotated = x.producer and x.producer.op_type == "Transpose" and x.producer.attributes["perm"][0] == 1
    if is_rotated and x.dtype == torch.float16 and x.rank > matrix.rank == 2:
        # onnxruntime crashes while it fuses such a Transpose into a half-precision product.
        *outer, width = op.sizes(x)
        product = op.MatMul(op.reshape(x, [op.product(outer), width]), matrix)
        product = op.reshape(product, [*outer, op.size(matrix, 1)])
    else:
        product = op.MatMul(x, matrix)
    return op.Add(product, bias) if bias else product


@exports("F.bilinear", "torch.bilinear")
def bilinear(op: Builder, input1: Value, input2: Value, weight: Value, bias: Value | None = None) -> Value:
    outputs, left, right = op.sizes(weight)
    matrix = op.reshape(op.transpose(weight, 0, 1), [left, outputs * right])
    half = op.reshape(op.MatMul(input1, matrix), [*op.sizes(input1)[:-1], outputs, right])
    product = op.Squeeze(op.MatMul(half, op.unsqueeze(input2, -1)), [-1])
    return op.Add(product, bias) if bias else product


@exports("F.conv1d", "F.conv2d", "F.conv3d")
def conv(
    op: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Value:
    axes = weight.rank - 2
    pads = per_axis(0 if isinstance(padding, str) else padding, axes) * 2
    if padding == "same":
        totals = [d * (k - 1) for d, k in zip(per_axis(dilation, axes), op.sizes(weight)[2:])]
        pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    if any(isinstance(size, Number) for size in pads):
        others = [0] * (x.rank - axes)
        x, pads = op.Pad(x, others + pads[:axes] + others + pads[axes:]), [0] * len(pads)
    return batched(op, x, axes, _kernel(op, "Conv", weight, bias, stride, dilation, group=groups, pads=pads))


@exports("F.conv_transpose1d", "F.conv_transpose2d", "F.conv_transpose3d")
def conv_transpose(
    op: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Value:
    axes = weight.rank - 2
    wanted = per_axis(output_padding, axes)
    strides, pads = per_axis(stride, axes), per_axis(padding, axes)
    # `output_size=` makes the padding depend on symbolic sizes: add the most there can be, then cut.
    most = [max(pair) - 1 for pair in zip(strides, per_axis(dilation, axes))]
    added = [limit if isinstance(size, Number) else size for size, limit in zip(wanted, most)]
    # onnxruntime adds less than a stride. More is had by cutting less off, and past that there is only bias.
    inside = [min(size, step - 1) for size, step in zip(added, strides)]
    ends = [pad + part - size for pad, part, size in zip(pads, inside, added)]
    settings = {"group": groups, "pads": pads + [max(end, 0) for end in ends], "output_padding": inside}
    early = bias if min(ends) >= 0 else None
    y = batched(op, x, axes, _kernel(op, "ConvTranspose", weight, early, stride, dilation, **settings))
    if min(ends) < 0:
        y = op.Pad(y, [0] * (2 * y.rank - axes) + [max(-end, 0) for end in ends])
        y = op.Add(y, trailing(op, bias, axes)) if bias else y
    for axis in range(-axes, 0):
        if isinstance(wanted[axis], Number):
            y = op.slice(y, axis, 0, op.size(y, axis) - added[axis] + wanted[axis])
    return y


@exports("torch.convolution")
def convolution(
    op: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Value:
    if transposed:
        return conv_transpose(op, x, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv(op, x, weight, bias, stride, padding, dilation, groups)


@exports("F.conv_tbc")
def conv_tbc(op: Builder, x: Value, weight: Value, bias: Value, pad: int = 0) -> Value:
    y = conv(op, op.permute(x, [1, 2, 0]), op.transpose(weight, 0, 2), bias, padding=pad)
    return op.permute(y, [2, 0, 1])


def _kernel(
    op: Builder, operator: str, weight: Value, bias: Value | None, stride: Sizes, dilation: Sizes, **more: Any
) -> Callable[[Value], Value]:
    kernel = weight.shape[2:]
    more |= {"strides": per_axis(stride, len(kernel)), "dilations": per_axis(dilation, len(kernel))}
    more["kernel_shape"] = kernel if all(type(size) is int for size in kernel) else None
    if isinstance(more["group"], Number):
        return lambda x: _group_by_group(op, operator, x, weight, bias, **more)
    return lambda x: _ranked(op.node(operator, x, weight, bias, **more), x.rank)


def _ranked(y: Value, rank: int) -> Value:
    """ONNX infers nothing where the kernel's size is dynamic."""
    return y if y.known_shape else y.declare(tuple(unknown_size() for _ in range(rank)))


def _group_by_group(
    op: Builder, operator: str, x: Value, weight: Value, bias: Value | None, group: Number, **settings: Any
) -> Value:
    """ONNX fixes the number of groups, so Scan goes over its dynamic factor, which is usually the batch."""
    if op.opset < 9:
        raise TooOld("the number of groups has to be fixed")
    factor = 1 if group.expr is None else group.expr.as_coeff_Mul()[0]
    fixed = int(factor) if factor % 1 == 0 else 1
    rounds = group // fixed

    def in_rounds(y: Value, axis: int) -> Value:
        sizes = op.sizes(y)
        ratio = None if group.expr is None else y.shape[axis] * fixed / group.expr
        each = int(ratio) if ratio is not None and ratio.is_Integer else sizes[axis] // rounds
        return op.reshape(y, [*sizes[:axis], rounds, each, *sizes[axis + 1 :]])

    parts = [op.transpose(in_rounds(x, 1), 0, 1), *[in_rounds(y, 0) for y in (weight, bias) if y]]

    def one_round(*inputs: Value) -> Value:
        return _ranked(op.node(operator, *inputs, group=fixed, **settings), x.rank)

    body = op.subgraph(one_round, *[Value.of(y.dtype, y.shape[1:]) for y in parts])
    stacked = op.Scan(*parts, body=body, num_scan_inputs=len(parts))
    y = op.transpose(stacked.declare((parts[0].shape[0], *body.outputs[0].shape)), 0, 1)
    batch, _, channels, *space = op.sizes(y)
    return op.reshape(y, [batch, rounds * channels, *space])
