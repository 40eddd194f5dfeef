"""Tiny detectors, each with its decoding as its project exports it.

`DETECTORS[style](classes, height, width)` takes images of that size, a multiple of 32 each way. Its weights
do not depend on the size, and `class_rows` says which of them belong to a class.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

STRIDES = (8, 16, 32)
WIDTHS = (6, 10, 14)


def block(given, made, kernel=3, stride=1):
    return nn.Sequential(nn.Conv2d(given, made, kernel, stride, (kernel - 1) // 2), nn.SiLU())


class Pyramid(nn.Module):
    """Features at each stride. The coarsest are added back into the middle ones."""

    def __init__(self):
        super().__init__()
        self.stem = block(3, WIDTHS[0], 8, 8)
        self.stages = nn.ModuleList(block(a, b, 3, 2) for a, b in pairwise(WIDTHS))
        self.lateral = block(WIDTHS[2], WIDTHS[1], 1)

    def forward(self, x):
        fine = self.stem(x)
        middle = self.stages[0](fine)
        coarse = self.stages[1](middle)
        return [fine, middle + F.interpolate(self.lateral(coarse), scale_factor=2.0), coarse]


def cells(height, width, stride):
    """The column and row of each cell, as (rows, columns, 2)."""
    rows, columns = torch.meshgrid(
        torch.arange(height // stride), torch.arange(width // stride), indexing="ij"
    )
    return torch.stack((columns, rows), 2).float()


class Detector(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.classes, self.backbone = classes, Pyramid()

    def class_rows(self):
        """For the path of each layer that scores classes: its output channels, as (anchors, classes)."""
        raise NotImplementedError


class YoloV5(Detector):
    """One layer a level gives each anchor's box, objectness and classes: (batch, boxes, 5 + classes)."""

    def __init__(self, classes, height, width, anchors=3):
        super().__init__(classes)
        self.anchors = anchors
        self.m = nn.ModuleList(nn.Conv2d(given, anchors * (classes + 5), 1) for given in WIDTHS)
        self.grid, self.anchor_grid = [], []
        for stride in STRIDES:
            shape = (1, anchors, height // stride, width // stride, 2)
            sizes = torch.tensor([[1.25 + at, 1.625 + 1.5 * at] for at in range(anchors)]) * stride
            self.grid.append(cells(height, width, stride).expand(shape) - 0.5)
            self.anchor_grid.append(sizes.view(1, anchors, 1, 1, 2).expand(shape).contiguous())

    def forward(self, images):
        found, each = [], self.classes + 5
        for at, x in enumerate(self.backbone(images)):
            x = self.m[at](x)
            batch, _, rows, columns = x.shape
            x = x.view(batch, self.anchors, each, rows, columns).permute(0, 1, 3, 4, 2).contiguous()
            xy, wh, scores = x.sigmoid().split((2, 2, self.classes + 1), 4)
            xy = (xy * 2 + self.grid[at]) * STRIDES[at]
            wh = (wh * 2) ** 2 * self.anchor_grid[at]
            found.append(torch.cat((xy, wh, scores), 4).view(batch, self.anchors * rows * columns, each))
        return torch.cat(found, 1)

    def class_rows(self):
        return {
            f"m.{at}": torch.arange(m.out_channels).view(self.anchors, -1)[:, 5:]
            for at, m in enumerate(self.m)
        }


class Dfl(nn.Module):
    """The expected value of each side's distribution over bins."""

    def __init__(self, bins):
        super().__init__()
        self.bins, self.conv = bins, nn.Conv2d(bins, 1, 1, bias=False).requires_grad_(False)
        self.conv.weight.data[:] = torch.arange(bins).view(1, bins, 1, 1)

    def forward(self, x):
        batch, _, points = x.shape
        return self.conv(x.view(batch, 4, self.bins, points).transpose(2, 1).softmax(1)).view(
            batch, 4, points
        )


class YoloV8(Detector):
    """Boxes and classes have branches of their own, around anchor points: (batch, 4 + classes, points)."""

    def __init__(self, classes, height, width, bins=4):
        super().__init__(classes)
        self.bins, self.dfl = bins, Dfl(bins)
        self.cv2 = nn.ModuleList(nn.Sequential(block(w, 8), nn.Conv2d(8, 4 * bins, 1)) for w in WIDTHS)
        self.cv3 = nn.ModuleList(nn.Sequential(block(w, 9), nn.Conv2d(9, classes, 1)) for w in WIDTHS)
        points = [cells(height, width, stride).view(-1, 2) + 0.5 for stride in STRIDES]
        self.points = torch.cat(points).T.contiguous()
        self.strides = torch.cat([torch.full((1, len(p)), float(s)) for p, s in zip(points, STRIDES)], 1)

    def forward(self, images):
        levels = [torch.cat((a(x), b(x)), 1) for x, a, b in zip(self.backbone(images), self.cv2, self.cv3)]
        joined = torch.cat([x.view(x.shape[0], 4 * self.bins + self.classes, -1) for x in levels], 2)
        sides, scores = joined.split((4 * self.bins, self.classes), 1)
        before, after = self.dfl(sides).chunk(2, 1)
        first, last = self.points.unsqueeze(0) - before, self.points.unsqueeze(0) + after
        boxes = torch.cat(((first + last) / 2, last - first), 1) * self.strides
        return torch.cat((boxes, scores.sigmoid()), 1)

    def class_rows(self):
        return {f"cv3.{at}.1": torch.arange(self.classes)[None] for at in range(len(STRIDES))}


class YoloX(Detector):
    """Boxes, objectness and classes each have a convolution: (batch, cells, 5 + classes)."""

    def __init__(self, classes, height, width, decodes=True):
        super().__init__(classes)
        self.decodes, self.stems = decodes, nn.ModuleList(block(given, 8, 1) for given in WIDTHS)
        self.cls_preds, self.reg_preds, self.obj_preds = (
            nn.ModuleList(nn.Conv2d(8, made, 1) for _ in WIDTHS) for made in (classes, 4, 1)
        )
        grids = [cells(height, width, stride).view(1, -1, 2) for stride in STRIDES]
        self.grids = torch.cat(grids, 1)
        self.strides = torch.cat(
            [torch.full((1, g.shape[1], 1), float(s)) for g, s in zip(grids, STRIDES)], 1
        )

    def forward(self, images):
        levels = []
        for at, x in enumerate(self.backbone(images)):
            x = self.stems[at](x)
            parts = self.reg_preds[at](x), self.obj_preds[at](x).sigmoid(), self.cls_preds[at](x).sigmoid()
            levels.append(torch.cat(parts, 1).flatten(start_dim=2))
        y = torch.cat(levels, 2).permute(0, 2, 1)
        if not self.decodes:
            return y
        xy, wh = (y[..., 0:2] + self.grids) * self.strides, torch.exp(y[..., 2:4]) * self.strides
        return torch.cat([xy, wh, y[..., 4:]], -1)

    def class_rows(self):
        return {f"cls_preds.{at}": torch.arange(self.classes)[None] for at in range(len(STRIDES))}


class Ssd(Detector):
    """Levels differ in their priors: scores (batch, priors, classes) and boxes (batch, priors, 4)."""

    def __init__(self, classes, height, width, anchors=(4, 6, 2)):
        super().__init__(classes)
        self.classification_headers, self.regression_headers = (
            nn.ModuleList(
                nn.Conv2d(given, count * each, 3, padding=1) for given, count in zip(WIDTHS, anchors)
            )
            for each in (classes, 4)
        )
        priors, image = [], torch.tensor([width, height])
        for stride, count in zip(STRIDES, anchors):
            centres = ((cells(height, width, stride) + 0.5) * stride / image).view(-1, 1, 2)
            sizes = torch.tensor([[1.0 + at / 2, 2.0 - at / 4] for at in range(count)]) * stride / image
            priors.append(torch.cat(torch.broadcast_tensors(centres, sizes), 2).view(-1, 4))
        self.priors = torch.cat(priors)[None]

    def forward(self, images):
        features = self.backbone(images)
        scores = self._rows(self.classification_headers, features, self.classes)
        offsets = self._rows(self.regression_headers, features, 4)
        centres = offsets[..., :2] * 0.1 * self.priors[..., 2:] + self.priors[..., :2]
        sizes = torch.exp(offsets[..., 2:] * 0.2) * self.priors[..., 2:]
        return scores.softmax(2), torch.cat([centres - sizes / 2, centres + sizes / 2], 2)

    @staticmethod
    def _rows(headers, features, each):
        levels = [header(x).permute(0, 2, 3, 1).contiguous() for header, x in zip(headers, features)]
        return torch.cat([x.view(x.size(0), -1, each) for x in levels], 1)

    def class_rows(self):
        return {
            f"classification_headers.{at}": torch.arange(header.out_channels).view(-1, self.classes)
            for at, header in enumerate(self.classification_headers)
        }


DETECTORS = {"yolov5": YoloV5, "yolov8": YoloV8, "yolox": YoloX, "ssd": Ssd}
