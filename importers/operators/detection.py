"""The operators of object detectors: pooling over regions, and choosing among boxes."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from roundtrip.importers.operators.common import as_type, expect, whole, widened
from roundtrip.importers.registry import imports


@imports("RoiAlign")
@whole
def roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str = "output_half_pixel",
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
) -> Tensor:
    expect("mode", mode, ("avg", "max"))
    expect(
        "coordinate_transformation_mode", coordinate_transformation_mode, ("half_pixel", "output_half_pixel")
    )
    _, channels, height, width = x.shape
    centred = coordinate_transformation_mode == "half_pixel"
    corners = widened(boxes) * spatial_scale - 0.5 * centred
    starts, extents = corners[:, :2], corners[:, 2:] - corners[:, :2]
    bins = (extents if centred else extents.clamp(min=1)) / extents.new_tensor([output_width, output_height])
    samples = (torch.full_like(bins, sampling_ratio) if sampling_ratio > 0 else bins.ceil()).long()
    pixels = widened(x).permute(0, 2, 3, 1).reshape(-1, channels)
    # These zeros come from the input, so that a backward pass works even with no boxes.
    y = pixels[:0].sum(0).repeat(len(boxes), output_height * output_width, 1)
    # Boxes with the same number of samples in a bin go together. A box with none gives zeros.
    for across, down in {(across, down) for across, down in samples.tolist() if across > 0 and down > 0}:
        group = (samples == samples.new_tensor([across, down])).all(1)
        columns, column_weights = _taps(starts[group, 0], bins[group, 0], output_width, across, width)
        rows, row_weights = _taps(starts[group, 1], bins[group, 1], output_height, down, height)
        rows = (images[group, None, None] * height + rows) * width
        taps = (rows[:, :, None, :, None] + columns[:, None, :, None]).flatten(3).flatten(0, 2)
        weights = (row_weights[:, :, None, :, None] * column_weights[:, None, :, None]).reshape(taps.shape)
        if mode == "avg":
            shares = as_type(weights, pixels.dtype) / (across * down)
            pooled = F.embedding_bag(taps, pixels, mode="sum", per_sample_weights=shares)
        else:
            # As in onnxruntime and ONNX's reference, this is the largest term and not the largest sample.
            pooled = (pixels[taps] * as_type(weights, pixels.dtype)[..., None]).amax(1)
        y[group] = pooled.unflatten(0, (len(rows), -1))
    return as_type(y.mT.unflatten(2, (output_height, output_width)).contiguous(), x.dtype)


def _taps(starts: Tensor, sizes: Tensor, bins: int, samples: int, length: int) -> tuple[Tensor, Tensor]:
    """Along one axis, the pixels on both sides of each sample and their weights: (boxes, bins, taps)."""
    bin_index, sample_index = (torch.arange(count, device=starts.device) for count in (bins, samples))
    starts, sizes = starts[:, None, None], sizes[:, None, None]
    places = starts + bin_index[:, None] * sizes + (sample_index + 0.5) * sizes / samples
    inside = (places >= -1) & (places <= length)
    places = places.clamp(0, length - 1)
    low = places.long()
    weights = [(1 - (places - low)) * inside, (places - low) * inside]
    return torch.cat([low, (low + 1).clamp(max=length - 1)], 2), torch.cat(weights, 2)


@imports("MaxRoiPool")
@whole
def max_roi_pool(x: Tensor, boxes: Tensor, *, pooled_shape: list[int], spatial_scale: float) -> Tensor:
    scaled = widened(boxes[:, 1:]) * spatial_scale
    corners = (scaled + 0.5 * scaled.sign()).long().tolist()
    pooled = [
        _max_by_bin(_max_by_bin(x[image], 1, top, bottom, pooled_shape[0]), 2, left, right, pooled_shape[1])
        for image, (left, top, right, bottom) in zip(boxes[:, 0].long().tolist(), corners)
    ]
    return torch.stack(pooled) if pooled else x.new_zeros(0, x.shape[1], *pooled_shape)


def _max_by_bin(x: Tensor, axis: int, first: int, last: int, bins: int) -> Tensor:
    """A bin that is outside the image gives zero."""
    edges = np.arange(bins + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / bins)
    starts, ends = (
        (rounded(edges) + first).clip(0, x.shape[axis]).astype(int) for rounded in (np.floor, np.ceil)
    )
    parts = [x.narrow(axis, start, end - start) for start, end in zip(starts, ends[1:])]
    return torch.stack([part.amax(axis) if part.shape[axis] else part.sum(axis) for part in parts], axis)


@imports("NonMaxSuppression")
@whole
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: int | None = None,
    overlap: float | None = None,
    threshold: float | None = None,
    *,
    center_point_box: int,
) -> Tensor:
    expect("center_point_box", center_point_box, (0, 1))
    # The choice is one small step after another, which is faster on arrays than on any device.
    first, second = np.split(widened(boxes).numpy(force=True), 2, -1)
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    corners = np.concatenate([np.minimum(first, second), np.maximum(first, second)], -1)
    chosen = []
    for image, classes in enumerate(widened(scores).numpy(force=True)):
        for label, values in enumerate(classes):
            order = np.arange(len(values)) if threshold is None else np.flatnonzero(values > threshold)
            order = order[np.argsort(-values[order], kind="stable")]
            chosen += [(image, label, box) for box in _greedy(corners[image], order, most or 0, overlap or 0)]
    return torch.tensor(chosen, dtype=torch.int64, device=boxes.device).reshape(-1, 3)


def _greedy(corners: Any, order: Any, most: int, overlap: float) -> list[int]:
    kept: list[int] = []
    while len(order) and len(kept) < most:
        kept.append(int(order[0]))
        low, high = corners[order, :2], corners[order, 2:]
        areas = (high - low).prod(1)
        shared = (np.minimum(high, high[0]) - np.maximum(low, low[0])).clip(0).prod(1)
        ratios = np.divide(shared, areas[0] + areas - shared, out=np.zeros_like(shared), where=shared > 0)
        order = order[1:][ratios[1:] <= overlap]
    return kept
