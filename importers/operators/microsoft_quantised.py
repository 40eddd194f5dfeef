"""onnxruntime's other quantised operators. Most are a float operator between dequantising and quantising."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from roundtrip.importers.operators import recurrent
from roundtrip.importers.operators.activations import softmax, softmax_over_tail
from roundtrip.importers.operators.common import MICROSOFT, expect
from roundtrip.importers.operators.microsoft_attention import attend_to_projection, expect_mask
from roundtrip.importers.operators.microsoft_fused import embed_layer_norm
from roundtrip.importers.operators.pooling import average_pool, global_average_pool, max_pool
from roundtrip.importers.operators.quantisation import dequantize, quantize
from roundtrip.importers.operators.quantised_layers import dynamic_quantize_matmul
from roundtrip.importers.operators.quantised_matmul import matmul_integer_to_float
from roundtrip.importers.operators.sliding_window import Ints, channels_back, channels_first, expect_window
from roundtrip.importers.registry import imports

# A quantised operand is three inputs in a row: values, scale and zero point. A result has the last two.


def _real(*inputs: Tensor) -> list[Tensor]:
    return [dequantize(*inputs[start : start + 3]) for start in range(0, len(inputs), 3)]


def _stored(y: Tensor, like: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    return quantize(y, scale, like.new_zeros(()) if zero is None else zero)


@imports("QLinearAdd", domain=MICROSOFT)
def qlinear_add(*inputs: Tensor) -> Tensor:
    a, b = _real(*inputs[:6])
    return _stored(a + b, inputs[0], *inputs[6:])


@imports("QLinearMul", domain=MICROSOFT)
def qlinear_mul(*inputs: Tensor) -> Tensor:
    a, b = _real(*inputs[:6])
    return _stored(a * b, inputs[0], *inputs[6:])


@imports("QLinearWhere", domain=MICROSOFT)
def qlinear_where(condition: Tensor, *inputs: Tensor) -> Tensor:
    a, b = _real(*inputs[:6])
    return _stored(torch.where(condition, a, b), inputs[0], *inputs[6:])


@imports("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    return quantize(torch.cat(_real(*inputs), axis), scale, zero)


@imports("QLinearSigmoid", domain=MICROSOFT)
def qlinear_sigmoid(*inputs: Tensor) -> Tensor:
    return _stored(torch.sigmoid(dequantize(*inputs[:3])), inputs[0], *inputs[3:])


@imports("QLinearLeakyRelu", domain=MICROSOFT)
def qlinear_leaky_relu(*inputs: Tensor, alpha: float = 0.01) -> Tensor:
    return _stored(F.leaky_relu(dequantize(*inputs[:3]), alpha), inputs[0], *inputs[3:])


@imports("QLinearSoftmax", domain=MICROSOFT)
def qlinear_softmax(*inputs: Tensor, axis: int = -1, opset: int) -> Tensor:
    function = softmax if opset >= 13 else softmax_over_tail
    return _stored(function(dequantize(*inputs[:3]), axis=axis), inputs[0], *inputs[3:])


@imports("QLinearGlobalAveragePool", domain=MICROSOFT)
def qlinear_global_average_pool(*inputs: Tensor, channels_last: int = 0) -> Tensor:
    y = global_average_pool(channels_first(dequantize(*inputs[:3]), channels_last))
    return _stored(channels_back(y, channels_last), inputs[0], *inputs[3:])


@imports("QLinearAveragePool", domain=MICROSOFT)
def qlinear_average_pool(
    *inputs: Tensor,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    kernel_shape: list[int],
    pads: Ints,
    strides: Ints,
) -> Tensor:
    expect_window(kernel_shape, auto_pad, pads, strides, None)
    pool = partial(average_pool, auto_pad=auto_pad, ceil_mode=ceil_mode, kernel_shape=kernel_shape, pads=pads)
    x = channels_first(dequantize(*inputs[:3]), channels_last)
    y = pool(x, count_include_pad=count_include_pad, strides=strides)
    return _stored(channels_back(y, channels_last), inputs[0], *inputs[3:])


@imports("NhwcMaxPool", domain=MICROSOFT)
def nhwc_max_pool(
    x: Tensor,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints,
    kernel_shape: list[int],
    pads: Ints,
    strides: Ints,
) -> Tensor:
    pool = partial(max_pool, auto_pad=auto_pad, ceil_mode=ceil_mode, kernel_shape=kernel_shape, pads=pads)
    return pool(x.movedim(-1, 1), dilations=dilations, strides=strides)[0].movedim(1, -1)


@imports("QAttention", domain=MICROSOFT)
def qattention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    past_present_share_buffer: int = 0,
    scale: float | None,
    unidirectional: int = 0,
    outputs: int,
) -> tuple[Tensor, ...]:
    expect("do_rotary", do_rotary, (0,))
    expect("past_present_share_buffer", past_present_share_buffer, (0,))
    expect_mask(mask, x)
    parts = matmul_integer_to_float(x, weight, x_scale, weight_scale, x_zero, weight_zero, bias).chunk(3, 2)
    return attend_to_projection(
        parts, mask, past, None, num_heads, mask_filter_value, scale, unidirectional, outputs
    )


@imports("QEmbedLayerNormalization", domain=MICROSOFT)
def qembed_layer_norm(
    ids: Tensor, segments: Tensor | None, *inputs: Tensor, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    stored, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:]
    # Only the rows that are looked up are dequantised, and the ids then count through those.
    stored = (stored[0][ids.flatten()], *stored[1:])
    weights = [None if x is None else dequantize(x, *scaling) for x, *scaling in zip(stored, scales, zeros)]
    rows = torch.arange(ids.numel(), device=ids.device).view_as(ids)
    return embed_layer_norm(rows, segments, *weights, mask, epsilon=epsilon)  # type: ignore[arg-type,misc]


@imports("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_quantize_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    hidden: Tensor | None,
    cell: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero: Tensor,
    r_scale: Tensor,
    r_zero: Tensor,
    *,
    activation_alpha: list[float] | None,
    activation_beta: list[float] | None,
    activations: list[str] | None,
    clip: float | None,
    direction: str = "forward",
    hidden_size: int,
    input_forget: int = 0,
) -> tuple[Tensor, ...]:
    functions = recurrent.lstm_activations(activations, activation_alpha, activation_beta)

    def run(
        index: int, x: Tensor, lengths: Tensor | None, state: recurrent.State
    ) -> tuple[Tensor, recurrent.State]:
        offset = recurrent.summed(bias, index)
        projected = dynamic_quantize_matmul(x, w[index], w_scale[index], w_zero[index], offset)
        recur = partial(dynamic_quantize_matmul, b=r[index], b_scale=r_scale[index], b_zero=r_zero[index])
        peephole = recurrent.row(peepholes, index)
        step = partial(recurrent.lstm_step, recur, functions[index], peephole, clip, input_forget)
        return recurrent.unrolled(step, projected, lengths, state)

    return recurrent.both_ways(run, x, lengths, [hidden, cell], hidden_size, direction, batch_first=0)
