"""Resize and Upsample: `F.interpolate` where that is the same function, and otherwise one axis at a time."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from roundtrip.errors import UnsupportedError
from roundtrip.importers.operators.axes import precompute
from roundtrip.importers.operators.common import along, as_type, expect, widened
from roundtrip.importers.operators.sliding_window import compact
from roundtrip.importers.registry import imports

_HALF_PIXEL = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
_TRANSFORMS = (*_HALF_PIXEL, "align_corners", "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize")
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
_TORCH_MODES = {("linear", 3): "linear", ("linear", 4): "bilinear", ("linear", 5): "trilinear"}
_TORCH_MODES |= {("cubic", 4): "bicubic"} | {("nearest", rank): "nearest" for rank in (3, 4, 5)}
_SAFE_REPEATS = range(1, 33)


@dataclass(frozen=True)
class Method:
    mode: str
    transform: str
    rounding: str
    antialias: int = 0
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    extrapolation_value: float = 0.0


@imports("Resize", since=11)
def resize(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None,
    coordinate_transformation_mode: str,
    cubic_coeff_a: float,
    exclude_outside: int,
    extrapolation_value: float,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str,
    nearest_mode: str,
) -> Tensor:
    expect("mode", mode, ("nearest", "linear", "cubic"))
    expect("coordinate_transformation_mode", coordinate_transformation_mode, _TRANSFORMS)
    expect("nearest_mode", nearest_mode, _ROUNDINGS)
    expect("keep_aspect_ratio_policy", keep_aspect_ratio_policy, ("stretch", "not_larger", "not_smaller"))
    filtering = antialias, cubic_coeff_a, exclude_outside, extrapolation_value
    method = Method(mode, coordinate_transformation_mode, nearest_mode, *filtering)
    axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    if len(sizes or scales or ()) != len(axes):
        raise UnsupportedError(f"it needs one scale or one size for each of {len(axes)} axes.")
    factors, lengths = dict(zip(axes, scales or ())), dict(zip(axes, sizes or ()))
    if lengths and keep_aspect_ratio_policy != "stretch":
        pick = min if keep_aspect_ratio_policy == "not_larger" else max
        factor = pick(length / x.shape[axis] for axis, length in lengths.items())
        factors = dict.fromkeys(axes, factor)
        lengths = {axis: math.floor(factor * x.shape[axis] + 0.5) for axis in axes}
    crops = dict(zip(axes, zip(roi, roi[len(axes) :]))) if roi else {}
    return _resize(x, method, factors, lengths, crops)


@imports("Resize")
@imports("Upsample", since=7)
def upsample(x: Tensor, scales: list[float], *, mode: str) -> Tensor:
    # Before opset 11, the corners of pixels align. As in onnxruntime, shrinking takes the later pixel.
    expect("mode", mode, ("nearest", "linear", "bilinear"))
    method = Method(mode.removeprefix("bi"), "asymmetric", "by_scale")
    return _resize(x, method, dict(enumerate(scales)), {}, {})


def _resize(
    x: Tensor,
    method: Method,
    scales: dict[int, float],
    sizes: dict[int, int],
    crops: dict[int, tuple[float, float]],
) -> Tensor:
    if settings := _interpolation(x, method, scales, sizes):
        y: Tensor = F.interpolate(x, **settings)
        return y
    y = x if method.mode == "nearest" else widened(x)
    for axis in scales or sizes:
        length = int(x.shape[axis])
        # Scales are float32: 10 times 0.7 is 7 in that type, and less than 7 in a wider one.
        size = int(sizes[axis] if sizes else np.float32(scales[axis]) * np.float32(length))
        scale = float(scales[axis]) if scales else size / length if length else 1.0
        crop = crops.get(axis, (0, 1)) if method.transform == "tf_crop_and_resize" else (0, 1)
        if scale != 1 or crop != (0, 1):
            y = _resample(y, axis, _sources(method, length, size, scale, crop), scale, method)
    if y.dtype.is_floating_point and not x.dtype.is_floating_point:
        y = y.round().clamp(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    return as_type(y, x.dtype)


def _interpolation(
    x: Tensor, method: Method, scales: dict[int, float], sizes: dict[int, int]
) -> dict[str, Any] | None:
    """The arguments with which `F.interpolate` gives the same result, if there are any."""
    mode, spatial = _TORCH_MODES.get((method.mode, x.ndim)), range(2, x.ndim)
    if not mode or not x.dtype.is_floating_point or method.antialias or (scales and sizes):
        return None
    if not all(
        scales.get(axis, 1) == 1 and (axis not in sizes or sizes[axis] == x.shape[axis]) for axis in (0, 1)
    ):
        return None
    factors = [float(scales.get(axis, 1)) for axis in spatial]
    lengths = [sizes[axis] if axis in sizes else x.shape[axis] for axis in spatial] if sizes else []
    target = {"size": tuple(lengths)} if sizes else {"scale_factor": compact(factors)}
    if mode == "nearest":
        # At other ratios a source can fall on the edge of two pixels, and torch's rounding errors differ.
        ratios = [size / x.shape[axis] for axis, size in zip(spatial, lengths)] or factors
        repeats = _repeats_pixels(method) and all(ratio in _SAFE_REPEATS for ratio in ratios)
        return target | {"mode": mode} if repeats else None
    # torch rounds other products differently, and ignores a factor that leaves the size as it is.
    if not all((factor * 1024).is_integer() and not 1 < factor < 1.5 for factor in factors):
        return None
    if mode == "bicubic" and (method.cubic_coeff_a != -0.75 or method.exclude_outside):
        return None
    if method.transform == "align_corners":
        return target | {"mode": mode, "align_corners": True}
    centred = (
        method.transform == "half_pixel"
        or (method.transform == "half_pixel_symmetric" and all(map(float.is_integer, factors)))
        or (method.transform == "pytorch_half_pixel" and min(factors) >= 2 and not sizes)
        or (method.transform == "pytorch_half_pixel" and sizes and all(size > 1 for size in lengths))
    )
    return target | {"mode": mode, "align_corners": False} if centred else None


def _repeats_pixels(method: Method) -> bool:
    """Whether a whole factor makes that many copies of each pixel."""
    if method.transform in _HALF_PIXEL:
        return method.rounding.startswith("round")
    rounds_down = method.rounding in ("floor", "by_scale")
    return rounds_down and method.transform in ("asymmetric", "tf_half_pixel_for_nn")


def _sources(method: Method, length: int, size: int, scale: float, crop: tuple[float, float]) -> Any:
    """Where in the input each element of the output comes from."""
    # Which side of a pixel's edge a source falls on depends on the precision. This is onnxruntime's.
    transform = method.transform
    precompute(size)
    targets: Any = np.arange(size, dtype=np.float32 if method.mode == "nearest" else np.float64)
    if transform in ("align_corners", "tf_crop_and_resize"):
        start, end = map(float, crop)
        if size == 1:
            return targets + (transform == "tf_crop_and_resize") * (start + end) / 2 * (length - 1)
        return start * (length - 1) + targets * (end - start) * (length - 1) / (size - 1)
    if transform == "asymmetric" or (transform == "pytorch_half_pixel" and size == 1):
        return targets / scale
    offsets = {"tf_half_pixel_for_nn": 0, "half_pixel_symmetric": (length - size / scale) / 2 - 0.5}
    return (targets + 0.5) / scale + offsets.get(transform, -0.5)


def _resample(x: Tensor, axis: int, sources: Any, scale: float, method: Method) -> Tensor:
    last = int(x.shape[axis]) - 1

    def take(indices: Any) -> Tensor:
        return x.index_select(axis, torch.as_tensor(indices.clip(0, last).astype(np.int64), device=x.device))

    def spread(values: Any, dtype: torch.dtype) -> Tensor:
        return along(torch.as_tensor(values, dtype=dtype, device=x.device), axis, x.ndim)

    if method.mode == "nearest":
        y = take(_nearest(sources, method.rounding, scale))
    else:
        taps, weights = _filter(sources, last, scale, method)
        y = take(taps[0]) * spread(weights[0], x.dtype)
        for indices, weight in zip(taps[1:], weights[1:]):
            y = torch.addcmul(y, take(indices), spread(weight, x.dtype))
    if method.transform == "tf_crop_and_resize":
        y = y.masked_fill(spread((sources < 0) | (sources > last), torch.bool), method.extrapolation_value)
    return y


def _nearest(sources: Any, rounding: str, scale: float) -> Any:
    if rounding.startswith("round"):
        return np.ceil(sources - 0.5) if rounding == "round_prefer_floor" else np.floor(sources + 0.5)
    rounds_up = rounding == "ceil" or (rounding == "by_scale" and scale < 1)
    return np.ceil(sources) if rounds_up else np.floor(sources)


def _filter(sources: Any, last: int, scale: float, method: Method) -> tuple[Any, Any]:
    """The neighbours of each source and their weights: (taps, sources)."""
    stretch = min(scale, 1) if method.antialias and scale else 1
    reach = math.ceil((1 if method.mode == "linear" else 2) / stretch)
    precompute(2 * reach * max(len(sources), 1))
    taps = np.floor(sources) + np.arange(1 - reach, reach + 1)[:, None]
    distance, a = abs(taps - sources) * stretch, method.cubic_coeff_a
    if method.mode == "linear":
        weights = (1 - distance).clip(0)
    else:
        near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        far = a * (distance - 1) * (distance - 2) ** 2
        weights = np.select([distance <= 1, distance < 2], [near, far])
    if method.exclude_outside:
        weights = weights * ((taps >= 0) & (taps <= last))
    totals = weights.sum(0)
    return taps, weights / np.where(totals == 0, 1, totals)
