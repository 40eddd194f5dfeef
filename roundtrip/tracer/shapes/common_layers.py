"""The result shapes of common layers."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from sympy import S

from roundtrip._torch import Min
from roundtrip.ir.graph import leaves
from roundtrip.ir.tape import Dim
from roundtrip.tracer.shapes.registry import (
    KernelError,
    Meta,
    Shaper,
    both,
    dim_of,
    floor_div,
    per_axis,
    shapes,
)
from roundtrip.tracer.symbolic_sizes import plain

_ACTIVATIONS = "relu relu6 gelu silu mish hardswish hardsigmoid hardtanh leaky_relu elu selu celu softplus"


@shapes(*(f"F.{name}" for name in f"{_ACTIVATIONS} dropout dropout2d softmax log_softmax normalize".split()))
@shapes(*both("relu sigmoid tanh exp log sqrt rsqrt erf sin cos softmax neg"), "Tensor.bernoulli")
@shapes("torch._standard_gamma", "torch._sample_dirichlet", "torch._dirichlet_grad")
@shapes("torch.fake_quantize_per_tensor_affine", "torch.fake_quantize_per_channel_affine")
def same(s: Shaper, x: Meta, *args: Any, **kwargs: Any) -> Meta | None:
    if not x.dtype.is_floating_point or kwargs.get("dtype") or any(type(a) is torch.dtype for a in args):
        return None
    return replace(x, base=0 if kwargs.get("training") is False else None)


@shapes("Tensor.contiguous", "Tensor.detach", "Tensor.data", "Tensor.cpu", "Tensor.cuda")
def itself(s: Shaper, x: Meta, *args: Any, **kwargs: Any) -> Meta:
    return replace(x, base=0)


@shapes("F.batch_norm")
def batch_norm(s: Shaper, x: Meta, mean: Any, variance: Any, **settings: Any) -> Meta | None:
    channels = mean or settings.get("weight")
    return x if channels is None or s.match(x.shape[1], channels.shape[0]) else None


@shapes("torch.native_batch_norm")
def native_batch_norm(s: Shaper, x: Meta, *args: Any) -> tuple[Meta, ...] | None:
    """Its kernel does not check the vectors' lengths, so the check must never try others."""
    vectors, training = [vector for vector in args[:4] if vector], args[4]
    statistic = Meta(vectors[0].dtype if vectors else x.dtype, (x.shape[1] if training else 0,))
    return (x, statistic, statistic) if all(s.match(x.shape[1], v.shape[0]) for v in vectors) else None


@shapes("F.group_norm")
def group_norm(s: Shaper, x: Meta, groups: int, weight: Any = None, **settings: Any) -> Meta | None:
    if weight:
        return x if s.match(x.shape[1], weight.shape[0]) else None
    return x if groups == 1 or s.match(plain(x.shape[1] % groups), 0) else None


@shapes("F.layer_norm", "F.rms_norm")
def layer_norm(s: Shaper, x: Meta, normalized: Any, **settings: Any) -> Meta | None:
    tail = x.shape[-len(normalized) :]
    return x if len(tail) == len(normalized) and all(map(s.match, tail, map(dim_of, normalized))) else None


@shapes("F.linear")
def linear(s: Shaper, x: Meta, weight: Meta, bias: Any = None) -> Meta | None:
    s.one_dtype(x, weight, bias)
    if len(weight.shape) != 2 or not s.match(x.shape[-1], weight.shape[1]):
        return None
    return Meta(x.dtype, (*x.shape[:-1], weight.shape[0]))


@shapes("torch.rnn_tanh_cell", "torch.rnn_relu_cell", "torch.gru_cell", "torch.lstm_cell")
def cell(s: Shaper, x: Meta, state: Any, input_weight: Meta, state_weight: Meta, *biases: Any) -> Any:
    states = leaves(state, Meta)
    s.one_dtype(x, input_weight, *states)
    shape = (x.shape[0], state_weight.shape[1])
    pairs = [(x.shape[1], input_weight.shape[1]), *(pair for h in states for pair in zip(h.shape, shape))]
    if not all(s.match(a, b) for a, b in pairs):
        return None
    return (Meta(x.dtype, shape),) * 2 if states[1:] else Meta(x.dtype, shape)


@shapes("F.embedding")
def embedding(s: Shaper, indices: Meta, weight: Meta, **settings: Any) -> Meta | None:
    return None if indices.dtype.is_floating_point else Meta(weight.dtype, (*indices.shape, weight.shape[1]))


def _windows(s: Shaper, sizes: Any, *settings: Any, ceil: bool = False) -> list[Dim] | None:
    counts = []
    for size, kernel, stride, padding, dilation in zip(
        sizes, *(per_axis(item, len(sizes)) for item in settings)
    ):
        offset = 2 * padding - dilation * (kernel - 1) - 1 + (stride - 1 if ceil else 0)
        count = size + (offset + 1) if stride == 1 else floor_div(size + offset, stride) + 1
        # The last window has to start inside the input.
        counts.append(plain(Min(S(count), S(floor_div(size + padding - 1, stride) + 1)) if ceil else count))
    return counts if all(s.hint(count) is None or s.hint(count) > 0 for count in counts) else None


@shapes("F.conv1d", "F.conv2d", "F.conv3d")
def conv(
    s: Shaper,
    x: Meta,
    weight: Meta,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Meta | None:
    s.one_dtype(x, weight, bias)
    if len(x.shape) != len(weight.shape):
        return None
    padding = 0 if padding == "valid" else padding
    sizes = x.shape[2:]
    if padding != "same":
        sizes = _windows(s, sizes, weight.shape[2:], stride, padding, dilation)
    if sizes is None or not s.match(x.shape[1], weight.shape[1] * dim_of(groups)):
        return None
    return Meta(x.dtype, (x.shape[0], weight.shape[0], *sizes))


def max_pool(
    rank: int,
    s: Shaper,
    x: Meta,
    kernel: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:
    if per_axis(kernel, rank) == list(x.shape[-rank:]) and not any(per_axis(padding, rank)):
        return adaptive_pool(rank, s, x, 1)
    if not all(isinstance(size, int) for size in per_axis(kernel, rank)):
        # ONNX's windows have a fixed size, but those that tile an axis are a reshape and a reduction.
        axes = list(zip(x.shape[-rank:], per_axis(kernel, rank), per_axis(stride or kernel, rank)))
        tiles = all(k in (n, step) and 0 < (s.hint(k) or 0) <= (s.hint(n) or 0) for n, k, step in axes)
        if not tiles or ceil_mode or any(per_axis(padding, rank)) or set(per_axis(dilation, rank)) != {1}:
            return None
        return adaptive_pool(rank, s, x, [1 if k == n else floor_div(n, k) for n, k, _ in axes])
    sizes = _windows(s, x.shape[-rank:], kernel, stride or kernel, padding, dilation, ceil=ceil_mode)
    return Meta(x.dtype, (*x.shape[:-rank], *sizes)) if sizes and len(x.shape) - rank in (1, 2) else None


def avg_pool(
    rank: int,
    s: Shaper,
    x: Meta,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    *_: Any,
    **__: Any,
) -> Any:
    return max_pool(rank, s, x, kernel_size, stride, padding, 1, ceil_mode)


def adaptive_pool(rank: int, s: Shaper, x: Meta, size: Any) -> Meta | None:
    sizes = [old if new is None else new for old, new in zip(x.shape[-rank:], per_axis(size, rank))]
    return Meta(x.dtype, (*x.shape[:-rank], *sizes)) if len(x.shape) - rank in (1, 2) else None


for _rank in (1, 2, 3):
    shapes(f"F.max_pool{_rank}d")(partial(max_pool, _rank))
    shapes(f"F.avg_pool{_rank}d")(partial(avg_pool, _rank))
    shapes(f"F.adaptive_avg_pool{_rank}d")(partial(adaptive_pool, _rank))


@shapes("F.scaled_dot_product_attention")
def attention(s: Shaper, q: Meta, k: Meta, v: Meta, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
    pairs = [*zip(q.shape[:-2], k.shape[:-2]), *zip(k.shape[:-1], v.shape[:-1]), (q.shape[-1], k.shape[-1])]
    if not q.dtype == k.dtype == v.dtype or not len(q.shape) == len(k.shape) == len(v.shape):
        return None
    if any(a != b and (1 in (a, b) or not s.match(a, b)) for a, b in pairs):
        return None
    if attn_mask is not None and s.broadcast((*q.shape[:-1], k.shape[-2]), attn_mask.shape) is None:
        return None
    return Meta(q.dtype, (*q.shape[:-1], v.shape[-1]))


@shapes("F.multi_head_attention_forward")
def multi_head(
    s: Shaper, q: Meta, k: Meta, v: Meta, width: int, heads: int, *args: Any, **kwargs: Any
) -> Any:
    _, _, bias_k, _, add_zero_attn, *_ = args
    if kwargs.get("static_k") or kwargs.get("static_v"):
        return None
    batch, keys = q.shape[1:-1], k.shape[0]
    is_apart = kwargs.get("use_separate_proj_weight")
    widths = [kwargs[f"{name}_proj_weight"].shape[1] if is_apart else width for name in "qkv"]
    pairs = [
        *zip(batch, k.shape[1:]),
        *zip(k.shape[:-1], v.shape),
        *zip((x.shape[-1] for x in (q, k, v)), widths),
    ]
    if padding := kwargs.get("key_padding_mask"):
        pairs += zip(padding.shape, (*batch, keys))
    if mask := kwargs.get("attn_mask"):
        pairs += zip(mask.shape[-2:], (q.shape[0], keys))
    if not len(q.shape) == len(k.shape) == len(v.shape) or not all(s.match(a, b) for a, b in pairs):
        return None
    each_head = () if kwargs.get("average_attn_weights", True) else (heads,)
    weights = Meta(
        q.dtype, (*batch, *each_head, q.shape[0], keys + int(bias_k is not None) + int(add_zero_attn))
    )
    return replace(q, base=None), weights if kwargs.get("need_weights", True) else None


@shapes("torch.lstm", "torch.gru", "torch.rnn_tanh", "torch.rnn_relu")
def recurrent(s: Shaper, x: Meta, *args: Any) -> tuple[Meta, ...] | None:
    # A packed sequence has its batch sizes before the state.
    packed = len(x.shape) == 2
    state, both_ways = args[packed], args[-1 if packed else -2]
    # On a packed sequence, torch reads past the end of rows that are too short.
    if not s.match(x.shape[-1], width := args[packed + 1][0].shape[1]):
        raise KernelError(f"`{s.name}` takes rows of {width}", [(x.shape[-1], width)])
    states = [state] if type(state) is Meta else list(state)
    return Meta(x.dtype, (*x.shape[:-1], states[0].shape[-1] * (2 if both_ways else 1))), *states
