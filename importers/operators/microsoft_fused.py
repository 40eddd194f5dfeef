"""What onnxruntime's optimisers fuse, apart from attention."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from roundtrip.importers.operators.activations import named_activation, selu, swish
from roundtrip.importers.operators.common import MICROSOFT, as_type
from roundtrip.importers.operators.convolutions import conv
from roundtrip.importers.operators.matmul import gemm, matmul
from roundtrip.importers.operators.norms import layer_norm, rms_norm
from roundtrip.importers.operators.sliding_window import Ints
from roundtrip.importers.registry import imports


def _sum(x: Tensor, *others: Tensor | None) -> Tensor:
    for other in others:
        x = x if other is None else x + other
    return x


@imports("BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias)


@imports("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.gelu(_sum(x, bias), approximate="tanh")


@imports("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(x, alpha=alpha)


@imports("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    offset: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: int,
) -> tuple[Tensor, ...]:
    total = _sum(x, skip, bias)
    return *layer_norm(total, scale, offset, epsilon=epsilon, outputs=outputs), total


@imports("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: int,
) -> tuple[Tensor, ...]:
    total = _sum(x, skip, bias)
    y, *inverse = rms_norm(total, scale, epsilon=epsilon, outputs=outputs)
    return (y, torch.zeros_like(inverse[0]), inverse[0], total) if inverse else (y,)


@imports("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_norm(
    ids: Tensor,
    segments: Tensor | None,
    word_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    offset: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,  # It only tells shape inference whether the second output is read.
) -> tuple[Tensor, ...]:
    by_position = (
        position_table[: ids.shape[1]] if positions is None else F.embedding(positions, position_table)
    )
    by_segment = None if segments is None or segment_table is None else F.embedding(segments, segment_table)
    total = _sum(F.embedding(ids, word_table), by_position, by_segment)
    lengths = torch.zeros_like(ids[:, 0]) if mask is None else (mask == 1).sum(1, dtype=torch.int32)
    return F.layer_norm(total, scale.shape, scale, offset, epsilon), as_type(lengths, torch.int32), total


@imports("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    y = matmul(_arranged(a, transBatchA, transA), _arranged(b, transBatchB, transB))
    return y if alpha == 1 else y * alpha


def _arranged(x: Tensor, rows_first: int, transposed: int) -> Tensor:
    x = x.movedim(0, -2) if rows_first else x
    return x.transpose(-1, -2) if transposed and x.ndim > 1 else x


@imports("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str,
    activation_alpha: float | None,
    activation_beta: float | None,
    activation_gamma: float | None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    finish: Callable[[Tensor], Tensor]
    if activation == "Selu" and activation_alpha is not None and activation_gamma is not None:
        finish = partial(selu, alpha=activation_alpha, gamma=activation_gamma)
    else:
        given = (iter([] if value is None else [value]) for value in (activation_alpha, activation_beta))
        finish = named_activation(activation, *given)
    return finish(gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB))


@imports("FusedConv", domain=MICROSOFT)
def fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    *,
    activation: str | None,
    activation_params: list[float] | None,
    auto_pad: str = "NOTSET",
    dilations: Ints,
    group: int = 1,
    kernel_shape: Ints,
    pads: Ints,
    strides: Ints,
) -> Tensor:
    settings = iter(activation_params or ())
    finish = named_activation(activation, settings, settings) if activation else _sum
    convolve = partial(conv, auto_pad=auto_pad, dilations=dilations, kernel_shape=kernel_shape, pads=pads)
    return finish(_sum(convolve(x, weight, bias, group=group, strides=strides), skip))
