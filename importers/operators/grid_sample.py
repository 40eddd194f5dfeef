"""GridSample, AffineGrid, and the operators that crop an image or move its pixels between axes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from roundtrip.importers.operators.common import MICROSOFT, as_type, expect, widened
from roundtrip.importers.operators.sliding_window import pad_sides
from roundtrip.importers.registry import imports

# Opset 20 renamed the modes.
_MODES = {"linear": "bilinear", "cubic": "bicubic"}
_MODES |= {name: name for name in ("nearest", "bilinear", "bicubic")}


@imports("GridSample")
@imports("GridSample", domain=MICROSOFT)
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    expect("mode", mode, _MODES)
    expect("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    expect("the number of spatial axes", x.ndim - 2, (1, 2, 3))
    real = widened(x)
    grid = as_type(grid, real.dtype)
    if x.ndim == 3:
        real, grid = real[:, :, None], F.pad(grid, (0, 1))[:, None]
    y = F.grid_sample(real, grid, _MODES[mode], padding_mode, align_corners=bool(align_corners))
    return as_type(y[:, :, 0] if x.ndim == 3 else y, x.dtype)


@imports("AffineGrid")
def affine_grid(theta: Tensor, size: list[int], *, align_corners: int) -> Tensor:
    return F.affine_grid(theta, size, align_corners=bool(align_corners))


@imports("CenterCropPad")
def center_crop_pad(x: Tensor, shape: list[int], *, axes: list[int] | None) -> Tensor:
    before, after = [0] * x.ndim, [0] * x.ndim
    for axis, size in zip(axes or range(x.ndim), shape):
        # Whether it crops or pads, the odd element is at the end.
        growth = size - x.shape[axis]
        before[axis] = (growth + (growth < 0)) // 2
        after[axis] = growth - before[axis]
    return pad_sides(x, before, after)


@imports("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    expect("mode", mode, ("DCR", "CRD"))
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return torch.pixel_shuffle(x, blocksize)


@imports("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    expect("mode", mode, ("DCR", "CRD"))
    # `pixel_unshuffle` returns an empty batch in the shape that it came in.
    blocks: Tensor = x.unflatten(3, (-1, blocksize)).unflatten(2, (-1, blocksize))
    return blocks.permute((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)).flatten(1, 3)
