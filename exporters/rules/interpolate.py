"""`F.interpolate`: one Resize node where that gives torch's result, and gathered pixels elsewhere."""

from dataclasses import dataclass
from typing import Any

import torch

from roundtrip.errors import ExportError
from roundtrip.exporters.lower.builder import Builder, Size, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.adaptive_pooling import adaptive_avg_pool
from roundtrip.exporters.rules.interpolation_filters import CUBIC, LANCZOS, LINEAR, SMOOTH_CUBIC
from roundtrip.exporters.rules.spatial import per_axis, trailing, whole


@dataclass
class ResizedAxis:
    index: int
    old: Size
    new: Size
    # The scale that pixels are placed by, where it is not `new / old`.
    factor: Any = None

    def whole_factor(self) -> int | None:
        """The scale, if it is a whole number at every size."""
        old, new = (getattr(size, "expr", size) for size in (self.old, self.new))
        if self.factor is None and (old is None or new is None):
            return None
        scale: Any = new / old if self.factor is None else self.factor
        is_whole = isinstance(scale, int | float) and scale % 1 == 0
        return int(scale) if is_whole or getattr(scale, "is_Integer", False) else None


@exports("F.interpolate")
def interpolate(
    op: Builder,
    x: Value,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Value:
    settings = enumerate(per_axis(scale_factor if size is None else size, x.rank - 2), 2)
    if size is None:
        axes = [_scaled(op, x, index, factor, not recompute_scale_factor) for index, factor in settings]
    else:
        axes = [ResizedAxis(index, op.size(x, index), whole(op, new)) for index, new in settings]
    if mode == "area":
        return adaptive_avg_pool(len(axes), op, x, [axis.new for axis in axes])
    if mode.startswith("nearest"):
        return _nearest(op, x, axes, mode == "nearest-exact")
    if not x.dtype.is_floating_point:
        raise ExportError(
            f"ONNX cannot round {mode} resizing of {x.dtype} as torch does. Call `.float()` first."
        )
    if resized := _resize_node(op, x, axes, mode, bool(align_corners), antialias):
        return resized
    for axis in axes:
        x = _filtered(op, x, axis, mode, bool(align_corners), antialias)
    return x


def _scaled(op: Builder, x: Value, index: int, factor: Any, keep: bool) -> ResizedAxis:
    old = op.size(x, index)
    if not isinstance(factor, Value) and factor % 1 == 0:
        return ResizedAxis(index, old, old * int(factor), factor)
    new = old * factor
    exact = isinstance(new, float) and new.is_integer()
    return ResizedAxis(index, old, whole(op, new), factor if keep and not exact else None)


def _nearest(op: Builder, x: Value, axes: list[ResizedAxis], centred: bool) -> Value:
    # Resize divides by the scale and torch multiplies by its inverse. In float32 they pick different
    # pixels now and then, though never for a whole factor below 41.
    factors = [axis.whole_factor() or 0 for axis in axes]
    if all(0 < factor < 41 for factor in factors) and x.dtype.is_floating_point:
        scales = op.constant([1, 1, *factors], torch.float32)
        if op.opset < 11:
            return op.Resize(x, scales) if op.opset == 10 else op.Upsample(x, scales=scales)
        return _resize(op, x, scales, None, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    for axis in reversed(axes):
        step = _step(op, axis)
        if len(axes) == 2 and not centred and axis.factor:
            # torch's kernel for small images ignores the factor if a size stays the same or doubles.
            large = op.greatest(axes[0].new + axes[1].new - 128, 0)
            step = _step(op, axis, large + _square((axis.new - axis.old) * (axis.new - 2 * axis.old)))
        targets = op.arange(axis.new, torch.float32)
        sources = op.Floor(op.Mul(op.Add(targets, 0.5) if centred else targets, step))
        x = op.Gather(x, _clamped(op, sources, axis), axis=axis.index)
    return x


def _resize_node(
    op: Builder, x: Value, axes: list[ResizedAxis], mode: str, align_corners: bool, antialias: bool
) -> Value | None:
    if op.opset < (18 if antialias else 11) or mode == "lanczos" or (antialias and align_corners):
        return None
    attributes: dict[str, Any] = {"mode": "linear"}
    if mode == "bicubic":
        attributes = {"mode": "cubic", "cubic_coeff_a": -0.5 if antialias else -0.75}
    if antialias:
        attributes |= {"antialias": 1, "exclude_outside": 1}
    attributes["coordinate_transformation_mode"] = "align_corners" if align_corners else "half_pixel"
    factors = [axis.whole_factor() or axis.factor for axis in axes]
    if all(map(_is_safe, factors)) and not (align_corners and any(factor % 1 for factor in factors)):
        return _resize(op, x, op.constant([1, 1, *factors], torch.float32), None, **attributes)
    if align_corners or all(axis.whole_factor() or not axis.factor for axis in axes):
        return _resize(op, x, None, [*op.sizes(x)[:2], *[axis.new for axis in axes]], **attributes)
    return None


def _is_safe(factor: Any) -> bool:
    """Whether a scale is exact in float32 and changes every size: torch copies an axis that stays."""
    return isinstance(factor, int | float) and factor * 256 % 1 == 0 and not 1 < factor < 1.5


def _resize(
    op: Builder, x: Value, scales: Value | None, sizes: list[Size] | None, **attributes: Any
) -> Value:
    absent = op.constant([], torch.float32) if op.opset < 13 else None
    return op.Resize(x, absent, scales or absent, sizes, **attributes)


def _filtered(
    op: Builder, x: Value, axis: ResizedAxis, mode: str, align_corners: bool, antialias: bool
) -> Value:
    cubic = SMOOTH_CUBIC if antialias else CUBIC
    radius, weight = {"bicubic": cubic, "lanczos": LANCZOS}.get(mode, LINEAR)
    dtype = torch.promote_types(x.dtype, torch.float32)
    if align_corners:
        ratio = (axis.old - 1) * op.least(axis.new - 1, 1) / op.greatest(axis.new - 1, 1)
        step: Any = op.greatest(ratio, 1 - op.least(_square(axis.new - axis.old), 1))
    else:
        step = _step(op, axis, 1 if mode == "bicubic" and not antialias else _square(axis.new - axis.old))
    targets = op.unsqueeze(op.arange(axis.new, dtype), 1)
    if align_corners and not antialias:
        centres = op.Mul(targets, step)
    else:
        centres = op.Sub(op.Mul(op.Add(targets, 0.5), step), 0.5)
    stretch = op.greatest(step, 1.0) if antialias else 1
    reach = whole(op, radius * stretch) + int(antialias)
    taps = op.Add(op.Floor(centres), op.Sub(op.arange(2 * reach, dtype), reach - 1))
    distances = op.Sub(taps, centres)
    weights = weight(op, op.Div(distances, stretch) if antialias else distances)
    if antialias:
        weights = op.Mul(weights, op.cast(op.And(op.Greater(taps, -1), op.Less(taps, axis.old)), dtype))
        weights = op.Div(weights, op.ReduceSum(weights, axes=[1]))
    pixels = op.Gather(op.cast(x, dtype), _clamped(op, taps, axis), axis=axis.index)
    weighted = op.Mul(pixels, trailing(op, weights, x.rank - axis.index - 1))
    return op.ReduceSum(weighted, axes=[axis.index + 1], keepdims=0)


def _step(op: Builder, axis: ResizedAxis, by_factor: Size = 1) -> Any:
    """How far apart the new pixels are, in old ones. Where `by_factor` is 0, the sizes alone decide."""
    if axis.factor is None:
        return axis.old / axis.new
    share = op.least(by_factor, 1)
    return 1 / axis.factor if share == 1 else share / axis.factor + (1 - share) * axis.old / axis.new


def _square(size: Size) -> Size:
    return size * size


def _clamped(op: Builder, positions: Value, axis: ResizedAxis) -> Value:
    return op.cast(op.Sub(op.Relu(positions), op.Relu(op.Sub(positions, axis.old - 1))), torch.int64)
