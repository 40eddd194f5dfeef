"""The result shapes of layers and views."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import sympy
import torch

from roundtrip.exporters.capture.internals import Min
from roundtrip.exporters.capture.shapes.rules import (
    Meta,
    Shaper,
    both,
    dim_of,
    dims_of,
    floor_div,
    per_axis,
    shapes,
)
from roundtrip.exporters.capture.sizes import plain
from roundtrip.exporters.tape import Dim
from roundtrip.program.graph import leaves

_ACTIVATIONS = "relu relu6 gelu silu mish hardswish hardsigmoid hardtanh leaky_relu elu selu celu softplus"


@shapes(*(f"F.{name}" for name in f"{_ACTIVATIONS} dropout dropout2d softmax log_softmax".split()))
@shapes(*both("relu sigmoid tanh exp log sqrt rsqrt erf sin cos softmax neg"), "Tensor.bernoulli")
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


@shapes("torch.ops.torchvision.nms")
def nms(s: Shaper, boxes: Meta, scores: Meta, iou_threshold: float) -> Meta | None:
    return Meta(torch.int64, (s.unknown(),)) if s.match(boxes.shape[0], scores.shape[0]) else None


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
        room = size + 2 * padding - dilation * (kernel - 1) - 1
        count = floor_div(room + (stride - 1 if ceil else 0), stride) + 1
        # The last window has to start inside the input.
        counts.append(plain(Min(count, floor_div(size + padding - 1, stride) + 1)) if ceil else plain(count))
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


def pool(
    rank: int, s: Shaper, x: Meta, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> Any:
    if per_axis(kernel, rank) == list(x.shape[-rank:]) and not any(per_axis(padding, rank)):
        return adaptive_pool(rank, s, x, 1)
    # Any other free kernel size has no ONNX form: the fake kernel pins it.
    if not all(isinstance(size, int) for size in per_axis(kernel, rank)):
        return None
    sizes = _windows(s, x.shape[-rank:], kernel, stride or kernel, padding, dilation, ceil=ceil)
    return Meta(x.dtype, (*x.shape[:-rank], *sizes)) if sizes and len(x.shape) - rank in (1, 2) else None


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
    return pool(rank, s, x, kernel, stride, padding, dilation, ceil_mode)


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
    return pool(rank, s, x, kernel_size, stride, padding, 1, ceil_mode)


def adaptive_pool(rank: int, s: Shaper, x: Meta, size: Any) -> Meta | None:
    sizes = [old if new is None else new for old, new in zip(x.shape[-rank:], per_axis(size, rank))]
    return Meta(x.dtype, (*x.shape[:-rank], *sizes)) if len(x.shape) - rank in (1, 2) else None


for _rank in (1, 2, 3):
    shapes(f"F.max_pool{_rank}d")(partial(max_pool, _rank))
    shapes(f"F.avg_pool{_rank}d")(partial(avg_pool, _rank))
    shapes(f"F.adaptive_avg_pool{_rank}d")(partial(adaptive_pool, _rank))


@shapes("Tensor.view", *both("reshape"))
def reshape(s: Shaper, x: Meta, *sizes: Any) -> Meta | None:
    if (shape := dims_of(sizes)) is None or shape.count(-1) > 1:
        return None
    total, given = math.prod(x.shape), math.prod(dim for dim in shape if dim != -1)
    if s.hint(total) is None or s.hint(given) is None:
        return Meta(x.dtype, tuple(_rest(s, total, given) if dim == -1 else dim for dim in shape), 0)
    if not s.hint(total) or not s.hint(given) or s.hint(given) < 0 or s.hint(total) % s.hint(given):
        return None
    ratio = sympy.sympify(total) / given
    above, below = map(plain, ratio.as_numer_denom())
    if -1 in shape:
        shape[shape.index(-1)] = floor_div(above, below)
    elif not s.match(above, below):
        return None
    return Meta(x.dtype, tuple(shape), 0)


def _rest(s: Shaper, total: Dim, given: Dim) -> Dim:
    ratio = sympy.sympify(total) / given if given != 0 else sympy.nan
    return plain(ratio) if ratio.is_integer else s.unknown()


@shapes(*both("flatten"))
def flatten(s: Shaper, x: Meta, start_dim: int = 0, end_dim: int = -1) -> Meta | None:
    start, end = range(len(x.shape))[start_dim], range(len(x.shape))[end_dim] + 1
    return Meta(x.dtype, (*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:]), 0)


@shapes(*both("permute"))
def permute(s: Shaper, x: Meta, *axes: Any) -> Meta | None:
    order = [range(len(x.shape))[axis] for axis in dims_of(axes) or ()]
    return (
        Meta(x.dtype, tuple(x.shape[i] for i in order), 0)
        if sorted(order) == [*range(len(x.shape))]
        else None
    )


@shapes(*both("transpose"))
def transpose(s: Shaper, x: Meta, dim0: int, dim1: int) -> Meta:
    shape = list(x.shape)
    shape[dim0], shape[dim1] = shape[dim1], shape[dim0]
    return Meta(x.dtype, tuple(shape), 0)


@shapes(*both("unsqueeze"))
def unsqueeze(s: Shaper, x: Meta, dim: int) -> Meta:
    at = range(len(x.shape) + 1)[dim]
    return Meta(x.dtype, (*x.shape[:at], 1, *x.shape[at:]), 0)


@shapes("Tensor.expand")
def expand(s: Shaper, x: Meta, *sizes: Any) -> Meta | None:
    if (wanted := dims_of(sizes)) is None or (new := len(wanted) - len(x.shape)) < 0 or -1 in wanted[:new]:
        return None
    shape = [old if size == -1 else size for old, size in zip(x.shape, wanted[new:])]
    fits = all(old == 1 or s.match(old, size) for old, size in zip(x.shape, shape))
    return Meta(x.dtype, (*wanted[:new], *shape), 0) if fits else None


@shapes(*both("split chunk unbind"))
def pieces(s: Shaper, x: Meta, *args: Any, **kwargs: Any) -> Any:
    axis = kwargs.get("dim", args[-1] if len(args) > (s.name[-6:] != "unbind") else 0)
    length = s.hint(x.shape[axis])
    # The number of pieces would follow a free axis, except with `chunk`.
    if leaves((args, kwargs), Meta) or length is None or ("chunk" in s.name and length is not x.shape[axis]):
        return None
    s.match(x.shape[axis], length)
    marks = [length if at == axis % len(x.shape) else 1 for at in range(len(x.shape))]
    parts = s.function(torch.empty(1).expand(marks), *args, **kwargs)
    before, after = x.shape[: axis % len(x.shape)], x.shape[axis % len(x.shape) + 1 :]
    cut = slice(len(before), len(before) + (parts[0].ndim == len(x.shape)))
    return tuple(Meta(x.dtype, (*before, *part.shape[cut], *after), 0) for part in parts)


@shapes(*both("tensor_split"))
def tensor_split(s: Shaper, x: Meta, indices: Any, dim: int = 0) -> Any:
    if type(indices) is not Meta or not indices.shape or (count := s.hint(indices.shape[0])) is None:
        return None
    s.match(indices.shape[0], count)
    axis = range(len(x.shape))[dim]
    return tuple(
        Meta(x.dtype, (*x.shape[:axis], s.unknown(), *x.shape[axis + 1 :]), 0) for _ in range(count + 1)
    )


@shapes("torch.cat", "torch.concat")
def cat(s: Shaper, tensors: Any, dim: int = 0) -> Meta | None:
    # torch passes over an empty vector, whatever the others' rank.
    first = next((x for x in tensors if x.shape != (0,)), tensors[0])
    tensors = [x for x in tensors if x.shape != (0,) or x.dtype != first.dtype]
    if any(x.dtype != first.dtype or len(x.shape) != len(first.shape) for x in tensors):
        return None
    shape, axis = list(first.shape), range(len(first.shape))[dim]
    shape[axis] = sum(x.shape[axis] for x in tensors)
    fits = all(s.match(shape[i], size) for x in tensors for i, size in enumerate(x.shape) if i != axis)
    return Meta(first.dtype, tuple(shape)) if fits else None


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
    weights = Meta(q.dtype, (*batch, *each_head, q.shape[0], keys + (bias_k is not None) + add_zero_attn))
    return replace(q, base=None), weights if kwargs.get("need_weights", True) else None
