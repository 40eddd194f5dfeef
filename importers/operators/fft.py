"""Fourier transforms, windows and mel filters. A complex number is a last axis of two."""

import math

import numpy as np
import torch
from torch import Tensor

from roundtrip.importers.operators.axes import precompute
from roundtrip.importers.operators.casts import torch_dtype
from roundtrip.importers.operators.common import as_type, expect, whole, widened
from roundtrip.importers.registry import imports


@imports("DFT")
@whole
def dft(
    x: Tensor, length: int | None = None, axis: int | None = None, *, inverse: int = 0, onesided: int
) -> Tensor:
    return as_type(_transform(widened(x), length, -2 if axis is None else axis, inverse, onesided), x.dtype)


def _transform(x: Tensor, length: int | None, axis: int, inverse: int, onesided: int) -> Tensor:
    expect("the size of the last axis", x.shape[-1], (1,) if onesided and not inverse else (1, 2))
    signal = x[..., 0] if x.shape[-1] == 1 else torch.complex(x[..., 0], x[..., 1])
    functions = [[torch.fft.fft, torch.fft.rfft], [torch.fft.ifft, torch.fft.irfft]]
    function = functions[bool(inverse)][bool(onesided)]
    # Some FFT libraries refuse an empty batch, and the meta device knows the shape without one.
    y: Tensor = function(signal if x.numel() else signal.to("meta"), length, axis % x.ndim)
    y = torch.view_as_real(y.resolve_conj()) if y.is_complex() else y[..., None]
    return y if x.numel() else x.new_zeros(y.shape)


@imports("STFT")
@whole
def stft(
    x: Tensor, step: int, window: Tensor | None = None, length: int | None = None, *, onesided: int
) -> Tensor:
    length = length or (x.shape[1] if window is None else window.shape[0])
    # In float32 a steady signal's weak bins cancel to exactly 0, and the phase that speech models take
    # as `atan(imag / real)` is then NaN.
    real = widened(x) if x.is_mps else x.double()
    frames = (real if x.ndim == 3 else real[..., None]).unfold(1, length, step).mT
    frames = frames if window is None else frames * window[:, None]
    y = _transform(frames, None, -2, inverse=0, onesided=onesided and frames.shape[-1] == 1)
    return as_type(y[:, :, : length // 2 + 1] if onesided else y, x.dtype)


@imports("HannWindow")
def hann_window(size: int, *, output_datatype: int, periodic: int) -> Tensor:
    dtype = torch_dtype(output_datatype)
    return (0.5 - 0.5 * _angles(size, periodic).cos()).to(dtype)


@imports("HammingWindow")
def hamming_window(
    size: int, *, alpha: float = 25 / 46, beta: float = 21 / 46, output_datatype: int, periodic: int
) -> Tensor:
    dtype = torch_dtype(output_datatype)
    return (alpha - beta * _angles(size, periodic).cos()).to(dtype)


@imports("BlackmanWindow")
def blackman_window(size: int, *, output_datatype: int, periodic: int) -> Tensor:
    dtype, angles = torch_dtype(output_datatype), _angles(size, periodic)
    return (0.42 - 0.5 * angles.cos() + 0.08 * (2 * angles).cos()).to(dtype)


def _angles(size: int, periodic: int) -> Tensor:
    return torch.arange(size, dtype=torch.float64) * (2 * math.pi) / (size if periodic else size - 1)


@imports("MelWeightMatrix")
def mel_weight_matrix(
    bands: int, length: int, rate: int, lowest: float, highest: float, *, output_datatype: int
) -> Tensor:
    dtype = torch_dtype(output_datatype)
    precompute((abs(int(bands)) + 2) * (abs(int(length)) // 2 + 1))
    low, high = np.log1p([float(lowest) / 700, float(highest) / 700])
    hertz = 700 * np.expm1(np.linspace(low, high, int(bands) + 2, endpoint=False))
    edges, bins = (int(length) + 1) * hertz // int(rate), np.arange(int(length) // 2 + 1)[:, None]
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    rising, falling = (bins - left) / (centre - left).clip(1), (right - bins) / (right - centre).clip(1)
    weights = np.select([bins < centre, bins > centre], [rising, falling], 1).clip(0)
    return torch.tensor(weights).to(dtype)
