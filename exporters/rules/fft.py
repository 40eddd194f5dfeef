"""Fourier transforms. The short-time ones are convolutions, which every opset and runtime has."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from roundtrip.exporters.lower.builder import Builder, Number, Size, Value
from roundtrip.exporters.lower.complex_tensors import Complex, exports_complex, split, stacked
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.complex_numbers import as_complex, conjugate
from roundtrip.exporters.rules.padding import pad
from roundtrip.exporters.rules.shapes import Axes, listed, roll
from roundtrip.exporters.rules.spatial import trailing


def fftn(
    name: str,
    op: Builder,
    x: Value | Complex,
    s: Sequence[Size | None] | None = None,
    dim: Sequence[int] | int | None = None,
    norm: str | None = None,
) -> Value | Complex:
    """`name` is "fft", "rfft" or "hfft", or an inverse. The last two keep half of the last axis in `dim`."""
    z = as_complex(op, x)
    if "h" in name:
        # These are the real transforms of the conjugate, run the other way.
        norm = {"forward": "backward", "ortho": "ortho"}.get(norm or "", "forward")
        if name == "hfft":
            return fftn("irfft", op, conjugate(op, z), s, dim, norm)
        return conjugate(op, as_complex(op, fftn("rfft", op, z, s, dim, norm)))
    rank, inverse = z.real.rank, name.startswith("i")
    dim = range(-len(s) if s else -rank, 0) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = [axis % rank for axis in dim]
    lengths = dict(zip(axes, s or [None] * len(axes)))
    # The halved axis goes first on the way there, and last on the way back.
    for axis in axes if inverse else reversed(axes):
        halved = "r" in name and axis == axes[-1]
        n, old = lengths[axis], op.size(z.real, axis)
        if n is None or n == -1:
            n = 2 * (old - 1) if halved and inverse else old
        if halved and inverse:
            counts = trailing(op, _mirror_counts(op, old, n, z.real.dtype), rank - axis - 1)
            z = z.map(partial(op.Mul, counts))
        z = _transform(op, z, axis, n, inverse, norm)
        if halved and not inverse:
            z = z.map(partial(op.slice, axis=axis, start=0, stop=n // 2 + 1))
    return z.real if name == "irfft" else z


def fft(name: str, op: Builder, x: Any, n: Size | None = None, dim: int = -1, norm: str | None = None) -> Any:
    return fftn(name, op, x, [n], dim, norm)


def fft2(name: str, op: Builder, x: Any, s: Any = None, dim: Any = (-2, -1), norm: str | None = None) -> Any:
    return fftn(name, op, x, s, dim, norm)


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    for _suffix, _rule in {"": fft, "2": fft2, "n": fftn}.items():
        # `irfft` and `hfft` of a real tensor involve no complex one.
        _target = f"torch.fft.{_name}{_suffix}"
        exports(_target)(exports_complex(_target)(partial(_rule, _name)))


def _shift(direction: int, op: Builder, x: Value, dim: Axes | None = None) -> Value:
    axes = list(range(x.rank)) if dim is None else listed([dim])
    return roll(op, x, [op.size(x, axis) // 2 * direction for axis in axes], axes) if axes else x


exports("torch.fft.fftshift")(partial(_shift, 1))
exports("torch.fft.ifftshift")(partial(_shift, -1))


@exports("torch.stft")
@exports_complex("torch.stft")
def stft(
    op: Builder,
    x: Value | Complex,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Value | Complex | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
) -> Value:
    if isinstance(x, Complex) or isinstance(window, Complex):
        raise NotImplementedError("the signal or the window is complex")
    bins = n_fft if onesided is False else n_fft // 2 + 1
    window = _window(op, window, win_length, n_fft, x.dtype)
    window = op.Div(window, math.sqrt(n_fft)) if normalized else window
    signal = op.unsqueeze(x, *([0, 1] if x.rank == 1 else [1]))
    signal = pad(op, signal, [n_fft // 2] * 2, pad_mode) if center else signal
    waves = _waves(op, bins, n_fft, x.dtype)
    z = waves.map(lambda wave: op.Conv(signal, op.Mul(wave, window), strides=[hop_length or n_fft // 4]))
    return stacked(op, z.map(lambda part: op.Squeeze(part, [0])) if x.rank == 1 else z)


@exports_complex("torch.istft")
def istft(
    op: Builder,
    z: Complex,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Value | Complex | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Size | None = None,
    return_complex: bool = False,
) -> Value:
    if return_complex or isinstance(window, Complex):
        raise NotImplementedError("the signal or the window is complex")
    dtype, has_batch, bins = z.real.dtype, z.real.rank == 3, n_fft // 2 + 1
    z = z.map(lambda part: op.slice(part if has_batch else op.unsqueeze(part, 0), 1, 0, bins))
    window = _window(op, window, win_length, n_fft, dtype)
    counts = op.Div(_mirror_counts(op, bins, n_fft, dtype), math.sqrt(n_fft) if normalized else n_fft)
    waves = _waves(op, bins, n_fft, dtype).map(partial(op.Mul, op.Mul(trailing(op, counts, 2), window)))
    overlap = partial(op.ConvTranspose, strides=[hop_length or n_fft // 4])
    total = op.Add(overlap(z.real, waves.real), overlap(z.imag, waves.imag))
    ones = op.full([1, 1, op.size(z.real, 2)], 1, dtype)
    signal = op.Div(total, overlap(ones, op.unsqueeze(op.Mul(window, window), 0, 1)))
    edge = n_fft // 2 if center else 0
    signal = pad(op, signal, [-edge, -edge if length is None else length + edge - op.size(signal, 2)])
    return op.Squeeze(signal, [1] if has_batch else [0, 1])


def _transform(op: Builder, z: Complex, axis: int, n: Size, inverse: bool, norm: str | None) -> Complex:
    sizes = op.sizes(z.real)
    # Before opset 20, DFT leaves the first axis alone.
    pair = op.unsqueeze(stacked(op, z), 0)
    pair = pad(op, pair, [0, 0] * (len(sizes) - axis) + [0, 0 if n is sizes[axis] else n - sizes[axis]])
    z = split(op, op.Squeeze(op.DFT(pair, axis=axis + 1, inverse=int(inverse)), [0]))
    if norm in (None, "backward"):
        return z
    scale: Any = n
    if norm == "ortho":
        scale = n.apply("Sqrt", n / 1) if isinstance(n, Number) else math.sqrt(n)
    return z.map(lambda part: op.node("Mul" if inverse else "Div", part, scale))


def _mirror_counts(op: Builder, bins: Size, n: Size, dtype: torch.dtype) -> Value:
    """How often each bin of a half spectrum occurs in the whole one."""
    k = op.arange(bins, dtype)
    left = op.Sub(n, op.Mul(k, 2))
    return op.Min(op.Clip(op.Add(left, 1), 0, 2), op.Add(k, 1))


def _window(op: Builder, window: Value | None, length: int | None, n_fft: int, dtype: torch.dtype) -> Value:
    window = op.cast(window or op.full([length or n_fft], 1, dtype), dtype)
    spare = n_fft - op.size(window, 0)
    return pad(op, window, [spare // 2, spare - spare // 2])


def _waves(op: Builder, bins: int, n: int, dtype: torch.dtype) -> Complex:
    """The Fourier basis as (bins, 1, n) filters. It is computed in the graph, to keep the file small."""
    k, t = op.arange(bins, torch.float64), op.arange(n, torch.float64)
    turns = op.Div(op.MatMul(trailing(op, k, 2), op.unsqueeze(t, 0)), n)
    # Sines alone, of angles folded into a quarter turn: the zeros of the basis are then exact.
    return Complex(_sine(op, op.Add(turns, 0.25), dtype), _sine(op, op.Neg(turns), dtype))


def _sine(op: Builder, turns: Value, dtype: torch.dtype) -> Value:
    shifted = op.Sub(turns, 0.25)
    folded = op.Sub(op.Abs(op.Sub(op.Sub(shifted, op.Floor(shifted)), 0.5)), 0.25)
    return op.Sin(op.cast(op.Mul(folded, 2 * math.pi), dtype))
