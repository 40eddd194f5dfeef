import torch
from torchvision import ops

from tests.export.judge import agrees, drawn, pick
from tests.export.nn.helpers import images, ints


def boxes(count, extent=12):
    corners = torch.rand(count, 2) * extent - 1
    return torch.cat([corners, corners + torch.rand(count, 2) * extent], 1)


def regions(x):
    count = 3 * len(x) - 2
    return torch.cat([torch.randint(len(x), (count, 1)), boxes(count)], 1)


@drawn
def test_nms(data):
    overlap = pick(data, 0.5, 0.1)
    examples = [(boxes(count), torch.randn(count)) for count in (9, 40, 1, 0)]
    agrees(lambda boxes, scores: ops.nms(boxes, scores, overlap), examples, since=10)


@drawn
def test_region_pooling(data):
    size, scale = ints(data, 1, 3, 2), pick(data, 1.0, 0.5)
    settings = pick(data, -1, 2), pick(data, True, False)

    def both(x, rois):
        return ops.roi_align(x, rois, size, scale, *settings), ops.roi_pool(x, rois, size, scale)

    agrees(both, [(x, regions(x)) for x in images(data, 2)], since=16 if settings[1] else 10)


@drawn
def test_deformable_convolution(data):
    kernel, groups, masked = ints(data, 1, 3, 2), pick(data, 1, 2), pick(data, True, False)
    settings = ints(data, 1, 2, 2), ints(data, 0, 1, 2), ints(data, 1, 2, 2)
    layer = ops.DeformConv2d(4, 6, kernel, *settings, groups=pick(data, 1, 2), bias=pick(data, True, False))
    count = groups * kernel[0] * kernel[1]
    shifts, masks = (torch.nn.Conv2d(4, n * count, kernel, *settings) for n in (2, 1))
    agrees(
        lambda x: layer(x, shifts(x) * 3, masks(x) if masked else None), images(data, 2, 4, low=5), since=9
    )
