"""Models as functions of their number of classes, and a judge of `replace_head` on them."""

import random
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import roundtrip
from roundtrip import edit
from tests.edit.detectors import STRIDES, WIDTHS, Detector, Ssd, YoloV5, YoloV8, YoloX
from tests.edit.judging import attempt, run
from tests.edit.zoo import torch_file, varied

# What follows a layer's scores, whose last axis is the classes.
ENDINGS = {
    "logits": lambda y, n: y,
    "softmax": lambda y, n: y.softmax(-1),
    "sigmoid": lambda y, n: (y / 1.5).sigmoid(),
    "rows": lambda y, n: F.log_softmax(y.reshape(-1, n), 1),
    "spelt softmax": lambda y, n: y.exp() / y.exp().sum(-1, keepdim=True),
    "best": lambda y, n: y.softmax(-1).max(-1),
    "gathered": lambda y, n: (y, y.gather(-1, y.argmax(-1, keepdim=True))),
    "centred": lambda y, n: y - y.sum(-1, keepdim=True) / n,
    "blank": lambda y, n: (y, y.argmax(-1) != 0),
    "expected": lambda y, n: (y.softmax(-1) * torch.arange(n).float()).sum(-1),
    "flat best": lambda y, n: (lambda at: (y, at // n, at % n))(y.flatten(1).argmax(1)),
}
# These cannot be told from numbers that have nothing to do with the classes.
TRAPS = {
    "entropy": lambda y, n: (y, (y.softmax(-1) * y.log_softmax(-1)).sum(-1) / torch.tensor(n + 0.0).log()),
    "one hot": lambda y, n: F.one_hot(y.argmax(-1), n),
    "last is blank": lambda y, n: (y, y.argmax(-1) != n - 1),
    "table": lambda y, n: (y, torch.linspace(0, 1, n)[y.argmax(-1)]),
    "bins": lambda y, n: (y.softmax(-1) * torch.linspace(0, 1, n)).sum(-1),
}


class Classifier(nn.Module):
    """`kind` says where its scores come from."""

    def __init__(self, classes, kind, ending):
        super().__init__()
        self.classes, self.kind, self.ending = classes, kind, (ENDINGS | TRAPS)[ending]
        self.stem = nn.Conv2d(3, 6, 8, 8)
        self.rows = {"shuffled": 4, "sub-centres": 3}.get(kind, 1)
        made = classes * self.rows + {"background": 1, "padded": 3}.get(kind, 0)
        self.head = nn.Conv2d(6, made, 1) if kind in ("pooled", "map", "shuffled") else nn.Linear(6, made)

    def forward(self, x):
        x, n = self.stem(x).tanh(), self.classes
        if self.kind == "pooled":
            y = F.adaptive_avg_pool2d(self.head(x), 1).view(x.size(0), n)
        elif self.kind == "map":
            y = F.interpolate(self.head(x), scale_factor=2.0, mode="bilinear").permute(0, 2, 3, 1)
        elif self.kind == "shuffled":
            y = F.pixel_shuffle(self.head(x), 2).permute(0, 2, 3, 1)
        elif self.kind == "tokens":
            y = self.head(x.flatten(2).transpose(1, 2))
        elif self.kind == "sub-centres":
            y = self.head(x.mean((2, 3))).view(-1, n, 3).max(2)[0]
        elif self.kind == "background":
            y = self.head(x.mean((2, 3))).softmax(1)[:, 1:]
        else:
            y = self.head(x.mean((2, 3)))
            y = y[:, :n] if self.kind == "padded" else y
        return self.ending(y, n)

    def class_rows(self):
        start = int(self.kind == "background")
        return {"head": start + torch.arange(self.classes * self.rows).view(self.classes, -1).T}


class SlicedYolo(YoloV5):
    """As YOLOv3, v4 and v7 are exported: by slices, with the objectness apart or not."""

    def __init__(self, classes, height, width, anchors, ending):
        super().__init__(classes, height, width, anchors)
        self.ending = ending

    def forward(self, images):
        found = []
        for at, x in enumerate(self.backbone(images)):
            x = self.m[at](x)
            x = x.view(x.size(0), self.anchors, -1, *x.shape[2:]).permute(0, 1, 3, 4, 2)
            xy, wh = (
                (x[..., :2].sigmoid() + self.grid[at]) * STRIDES[at],
                x[..., 2:4].exp() * self.anchor_grid[at],
            )
            scores = [x[..., 4:]] if self.ending == "joined" else [x[..., 4:5], x[..., 5:]]
            found.append(torch.cat([xy, wh, *(y.sigmoid() for y in scores)], -1).flatten(1, 3))
        y = torch.cat(found, 1)
        if self.ending == "scores":
            return y[..., :4], y[..., 5:] * y[..., 4:5]
        return (y[..., :4], *(y[..., 5:] * y[..., 4:5]).max(2)) if self.ending == "best" else y


class TopYolo(YoloV8):
    """As YOLOv10 is exported: the best few of all points' classes."""

    def forward(self, images):
        boxes, scores = super().forward(images).permute(0, 2, 1).split([4, self.classes], -1)
        points = scores.amax(-1).topk(5)[1].unsqueeze(-1)
        boxes = boxes.gather(1, points.repeat(1, 1, 4))
        scores, at = scores.gather(1, points.repeat(1, 1, self.classes)).flatten(1).topk(5)
        boxes = boxes.gather(1, (at // self.classes).unsqueeze(-1).repeat(1, 1, 4))
        return torch.cat([boxes, scores[..., None], (at % self.classes)[..., None].float()], -1)


class MaskYolo(YoloV8):
    """With coefficients of masks behind the classes, and their prototypes as a second output."""

    def __init__(self, classes, height, width):
        super().__init__(classes, height, width)
        self.cv4, self.proto = nn.ModuleList(nn.Conv2d(w, 6, 1) for w in WIDTHS), nn.Conv2d(WIDTHS[0], 6, 1)

    def forward(self, images):
        features = self.backbone(images)
        weights = torch.cat([conv(x).flatten(2) for conv, x in zip(self.cv4, features)], 2)
        return torch.cat([super().forward(images), weights], 1), F.silu(self.proto(features[0]))


class Retina(Detector):
    """One head runs on every level, and nothing is decoded. With a centre-ness it is FCOS."""

    def __init__(self, classes, height, width, anchors, ending):
        super().__init__(classes)
        self.anchors, self.ending = anchors, ending
        self.necks = nn.ModuleList(nn.Conv2d(given, 8, 1) for given in WIDTHS)
        self.sizes = [classes, 4, 1] if ending == "centres" else [classes, 4]
        self.heads = nn.ModuleList(nn.Conv2d(8, anchors * each, 3, padding=1) for each in self.sizes)

    def forward(self, images):
        features, found = [neck(x).relu() for neck, x in zip(self.necks, self.backbone(images))], []
        for head, each in zip(self.heads, self.sizes):
            maps = [y.view(y.size(0), -1, each, *y.shape[2:]) for y in map(head, features)]
            found.append(torch.cat([y.permute(0, 3, 4, 1, 2).reshape(y.size(0), -1, each) for y in maps], 1))
        return (found[0].sigmoid(), *found[1:]) if self.ending == "sigmoid" else tuple(found)

    def class_rows(self):
        return {"heads.0": torch.arange(self.anchors * self.classes).view(self.anchors, -1)}


class Levels(YoloX):
    """Each level's maps are outputs of their own, as they are for small devices."""

    def forward(self, images):
        features = [stem(x) for stem, x in zip(self.stems, self.backbone(images))]
        scores = [head(x).sigmoid() for head, x in zip(self.cls_preds, features)]
        return *scores, *(head(x) for head, x in zip(self.reg_preds, features))


KINDS = ["vector", "pooled", "map", "shuffled", "tokens", "sub-centres", "background", "padded"]


def family(draw, height, width):
    """A function from a number of classes to a model."""
    size, anchors = {"height": height, "width": width}, draw.randint(1, 3)
    families = [
        partial(YoloV5, **size, anchors=anchors),
        partial(YoloV8, **size, bins=draw.choice([2, 4, 5])),
        partial(YoloX, **size, decodes=draw.random() < 0.5),
        partial(Ssd, **size, anchors=[draw.randint(1, 6) for _ in STRIDES]),
        partial(
            SlicedYolo, **size, anchors=anchors, ending=draw.choice(["joined", "apart", "scores", "best"])
        ),
        partial(draw.choice([TopYolo, MaskYolo, Levels]), **size),
        partial(Retina, **size, anchors=anchors, ending=draw.choice(["raw", "sigmoid", "centres"])),
        *[partial(Classifier, kind=draw.choice(KINDS), ending=draw.choice(list(ENDINGS)))] * 4,
    ]
    return draw.choice(families)


def drawn(seed, dynamo):
    """The arguments of `judge`."""
    draw = random.Random(seed)
    height, width = draw.choice([(32, 32), (32, 64), (64, 64)])
    make, old, new = (
        family(draw, height, width),
        draw.choice([1, 2, 3, 4, 5, 6, 8, 9, 16, 80]),
        draw.randint(1, 9),
    )
    keep = draw.sample(range(old), draw.randint(1, min(old, new))) if draw.random() < 0.5 else []
    batch = draw.choice([1, 2, None])
    return make, old, new, keep, (batch, 3, height, width), "dynamo" if dynamo else draw.choice([11, 13, 17])


def judge(make, old, new, keep, shape, origin, **options):
    """Whether an edit is made. If it is, the result has to be that of the same weights at the new classes.

    `origin` is "dynamo", an opset for the TorchScript exporter, "ours" or "original".
    """
    model, x = varied(make(old)), torch.randn(shape[0] or 2, *shape[1:])
    expected = rebuilt(model, make(new).eval(), keep)
    if origin == "ours":
        model = roundtrip.load(roundtrip.to_onnx(model, x, shapes=[(shape[0] or "batch", *shape[1:])]))
    elif origin != "original":
        dynamo = origin == "dynamo"
        model = roundtrip.load(torch_file(model, x, dynamic=not shape[0], dynamo=dynamo, opset=origin))
    options |= {"keep": keep or None, "example": x if origin == "original" else None}
    before = set(model.parameters())
    known = torch.cat([tensor.detach().flatten() for tensor in (*before, *model.buffers())])
    if not attempt(model, lambda model: edit.replace_head(model, new, **options)):
        return None
    # A table that numbers the classes is rebuilt, though it may have been loaded as a parameter.
    for name, parameter in model.named_parameters():
        if parameter in before or (_counts(parameter) and not name.endswith("bias")):
            continue
        is_fresh = (~torch.isin(parameter, known) | (parameter == 0)).view(len(parameter), -1)
        _fill(parameter.data, is_fresh.float().mean(1) > 0.5)
    x = torch.randn(shape[0] or 3, *shape[1:])
    torch.testing.assert_close(run(model, x), run(expected, x), rtol=1e-4, atol=1e-4)
    return model


def rebuilt(old, new, keep):
    """`new`, with the weights of `old` for all but the classes that are not kept."""
    rows, old_rows, state = new.class_rows(), old.class_rows(), old.state_dict()
    for name, tensor in new.state_dict().items():
        if (path := name.rpartition(".")[0]) not in rows:
            tensor.copy_(state[name])
            continue
        tensor[_others(tensor, rows[path])] = state[name][_others(state[name], old_rows[path])]
        tensor[rows[path][:, : len(keep)]] = state[name][old_rows[path][:, keep]]
        is_fresh = torch.zeros(len(tensor), dtype=torch.bool)
        is_fresh[rows[path][:, len(keep) :]] = True
        _fill(tensor, is_fresh)
    return new


def _counts(tensor):
    return tensor.flatten().tolist() == list(range(tensor.numel()))


def _others(tensor, rows):
    return ~torch.isin(torch.arange(len(tensor)), rows.flatten())


def _fill(tensor, rows):
    """Fresh weights are random, so both sides get the same ones in their place."""
    fresh = tensor[rows]
    tensor[rows] = 0.4 * torch.arange(1, fresh.numel() + 1).square().sin().view_as(fresh)
