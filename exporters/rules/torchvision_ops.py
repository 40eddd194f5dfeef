"""torchvision's operators. They are registered by name, so torchvision need not be installed."""

import torch

from roundtrip.exporters.lower.builder import END, Builder, TooOld, Value
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.rules.grid_sample import sample
from roundtrip.exporters.rules.image_patches import window_pixels
from roundtrip.exporters.rules.interpolation_filters import LINEAR
from roundtrip.exporters.rules.linear import conv


@exports("torch.ops.torchvision.nms")
def nms(op: Builder, dets: Value, scores: Value, iou_threshold: float) -> Value:
    boxes, scores = (op.cast(x, torch.float32) for x in (op.unsqueeze(dets, 0), op.unsqueeze(scores, 0, 1)))
    # Each row is a batch, a class and a box.
    return op.Gather(op.NonMaxSuppression(boxes, scores, [END], [float(iou_threshold)]), 2, axis=1)


@exports("torch.ops.torchvision.roi_align")
def roi_align(
    op: Builder,
    x: Value,
    rois: Value,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Value:
    if aligned and op.opset < 16:
        raise TooOld("RoiAlign cannot align")
    mode = "half_pixel" if aligned else "output_half_pixel"
    return op.RoiAlign(
        x,
        op.slice(rois, 1, 1),
        op.cast(op.Gather(rois, 0, axis=1), torch.int64),
        coordinate_transformation_mode=mode if op.opset >= 16 else None,
        output_height=pooled_height,
        output_width=pooled_width,
        sampling_ratio=max(sampling_ratio, 0),
        spatial_scale=float(spatial_scale),
    )


@exports("torch.ops.torchvision.roi_pool")
def roi_pool(
    op: Builder, x: Value, rois: Value, spatial_scale: float, pooled_height: int, pooled_width: int
) -> tuple[Value, Value]:
    shape = [pooled_height, pooled_width]
    pooled = op.MaxRoiPool(x, rois, pooled_shape=shape, spatial_scale=float(spatial_scale))
    # The second result serves only the backward pass, so no node computes it.
    return pooled, Value.of(torch.int32, pooled.known_shape)


@exports("torch.ops.torchvision.deform_conv2d")
def deform_conv2d(
    op: Builder, x: Value, weight: Value, offset: Value, mask: Value, bias: Value, *rest: int
) -> Value:
    strides, pads, dilations = rest[0:2], rest[2:4], rest[4:6]
    groups, offset_groups, use_mask = rest[6:]
    if op.has("DeformConv"):
        settings: dict[str, object] = {"strides": strides, "pads": pads * 2, "dilations": dilations}
        settings |= {"offset_group": offset_groups}
        return op.DeformConv(x, weight, offset, bias, mask if use_mask else None, group=groups, **settings)
    # Read the displaced pixels into channels, then mix them with a 1x1 convolution.
    batch, channels, height, width = op.sizes(x)
    outputs, inputs, *kernel = op.sizes(weight)
    space, images = op.sizes(offset)[2:], batch * offset_groups
    shifts = op.reshape(offset, [images, *kernel, 2, *space])
    points = []
    for axis in (0, 1):
        pixels = op.Sub(
            window_pixels(op, space[axis], kernel[axis], dilations[axis], strides[axis]), pads[axis]
        )
        pixels = op.unsqueeze(op.cast(pixels, offset.dtype), 1 - axis, 3 - axis)
        points.append(op.Add(op.Gather(shifts, axis, axis=3), pixels))
    read = sample(op, op.reshape(x, [images, channels // offset_groups, height, width]), points, LINEAR)
    read = op.Mul(read, op.reshape(mask, [images, 1, *kernel, *space])) if use_mask else read
    columns = op.reshape(read, [batch, op.product([channels, *kernel]), *space])
    return conv(
        op, columns, op.reshape(weight, [outputs, op.product([inputs, *kernel]), 1, 1]), bias, groups=groups
    )
