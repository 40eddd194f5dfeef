"""Models as functions of their sizes, and a judge of `set_shapes` that builds them again at the new ones."""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn

import roundtrip
from roundtrip import edit
from tests.edit.judging import attempt, run
from tests.edit.zoo import torch_file, varied

WIDTH = 12
EXPORTERS = ("ours", "torchscript", "dynamo")


class Formula(nn.Module):
    """`function(self, x)`, with these layers and buffers."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            if isinstance(member, nn.Module | nn.Parameter):
                setattr(self, name, member)
            else:
                self.register_buffer(name, member, persistent=False)

    def forward(self, x):
        return self.function(self, x)


def linear(given=WIDTH, made=WIDTH):
    return nn.Linear(given, made)


def conv(given=WIDTH, made=WIDTH, kernel=3, stride=1):
    return nn.Conv2d(given, made, kernel, stride, (kernel - 1) // 2)


def waves(n):
    angles = torch.arange(n)[:, None] * torch.exp(torch.arange(0, WIDTH, 2) * -math.log(1e4) / WIDTH)
    return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)


def attend(m, x, causal=False, fused=False):
    batch, n, _ = x.shape
    q, k, v = m.qkv(x).view(batch, n, 3, 2, WIDTH // 2).permute(2, 0, 3, 1, 4)
    if fused:
        y = F.scaled_dot_product_attention(q, k, v, is_causal=causal)
    else:
        scores = q @ k.transpose(-1, -2) / math.sqrt(q.size(-1))
        if causal:
            scores = scores.masked_fill(torch.ones(n, n).triu(1).bool(), -math.inf)
        y = scores.softmax(-1) @ v
    return x + y.transpose(1, 2).reshape(batch, n, WIDTH)


def pairs(m, x):
    y = m.layer(x.reshape(x.size(0), x.size(1) // 2, 2 * WIDTH))
    return y.reshape(x.shape)


def coordinates(m, x):
    rows, columns = torch.meshgrid(*(torch.linspace(-1, 1, n) for n in x.shape[2:]), indexing="ij")
    return m.layer(torch.cat([x, torch.stack([rows, columns]).expand(x.size(0), -1, -1, -1)], 1))


def windows(m, x):
    batch, _, h, w = x.shape
    y = x.view(batch, WIDTH, h // 2, 2, w // 2, 2).permute(0, 2, 4, 1, 3, 5).reshape(-1, WIDTH * 4)
    return m.layer(y).view(batch, h // 2, w // 2, WIDTH, 2, 2).permute(0, 3, 1, 4, 2, 5).reshape(x.shape)


def as_tokens(m, x):
    return m.inner(x.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(x.shape)


def shuffle(_, x):
    batch, _, h, w = x.shape
    return x.view(batch, 3, 4, h, w).transpose(1, 2).reshape(batch, WIDTH, h, w)


def centres(h, w):
    return (
        torch.stack(torch.meshgrid(torch.arange(h), torch.arange(w), indexing="ij")[::-1], 2).view(-1, 2)
        + 0.5
    )


# Each takes the length, and keeps the shape (batch, length, WIDTH).
SEQUENCE_BLOCKS = {
    "mlp": lambda n: nn.Sequential(nn.LayerNorm(WIDTH), linear(), nn.GELU()),
    "attention": lambda n: Formula(attend, qkv=linear(made=3 * WIDTH)),
    "causal": lambda n: Formula(lambda m, x: attend(m, x, True), qkv=linear(made=3 * WIDTH)),
    "fused causal": lambda n: Formula(lambda m, x: attend(m, x, True, True), qkv=linear(made=3 * WIDTH)),
    "encoder": lambda n: nn.TransformerEncoderLayer(WIDTH, 2, 16, 0.0, batch_first=True),
    "sinusoids": lambda n: Formula(lambda m, x: x + m.table, table=waves(n)),
    "convolution": lambda n: Formula(
        lambda m, x: m.layer(F.pad(x.transpose(1, 2), (2, 0))).transpose(1, 2),
        layer=nn.Conv1d(WIDTH, WIDTH, 3),
    ),
    "recurrent": lambda n: Formula(lambda m, x: m.layer(x)[0], layer=nn.GRU(WIDTH, WIDTH, batch_first=True)),
    "rows": lambda n: Formula(lambda m, x: m.layer(x.reshape(-1, WIDTH)).view(x.shape), layer=linear()),
    "pairs": lambda n: Formula(pairs, layer=linear(2 * WIDTH, 2 * WIDTH)),
    "context": lambda n: Formula(
        lambda m, x: m.layer(torch.cat([x, x.mean(1, True).expand(-1, x.size(1), -1)], 2)),
        layer=linear(2 * WIDTH),
    ),
    "token": lambda n: Formula(
        lambda m, x: m.inner(torch.cat([m.token.expand(x.size(0), -1, -1), x], 1))[:, 1:],
        token=nn.Parameter(torch.randn(1, 1, WIDTH)),
        inner=Formula(attend, qkv=linear(made=3 * WIDTH)),
    ),
    "shift": lambda n: Formula(lambda m, x: x + torch.cat([x[:, :1], x[:, :-1]], 1)),
}
SEQUENCE_HEADS = {
    "each": lambda n: linear(made=5),
    "mean": lambda n: Formula(lambda m, x: x.mean(1)),
    "first": lambda n: Formula(lambda m, x: x[:, 0]),
    "last": lambda n: Formula(lambda m, x: x[:, -1]),
    "flat": lambda n: Formula(lambda m, x: x.reshape(x.size(0), -1)),
    "weighted": lambda n: Formula(lambda m, x: (m.layer(x).softmax(1) * x).sum(1), layer=linear(made=1)),
}
# Each takes the height and width, and keeps the shape (batch, WIDTH, height, width).
PICTURE_BLOCKS = {
    "convolution": lambda h, w: nn.Sequential(conv(), nn.BatchNorm2d(WIDTH), nn.ReLU()),
    "group norm": lambda h, w: nn.Sequential(conv(), nn.GroupNorm(3, WIDTH), nn.SiLU()),
    "gate": lambda h, w: Formula(
        lambda m, x: x * m.layer(F.adaptive_avg_pool2d(x, 1)).sigmoid(), layer=conv(kernel=1)
    ),
    "skip": lambda h, w: Formula(
        lambda m, x: x + F.interpolate(m.layer(x), size=x.shape[2:], mode="bilinear"), layer=conv(stride=2)
    ),
    "nearest": lambda h, w: Formula(lambda m, x: x + F.interpolate(F.max_pool2d(x, 2), size=x.shape[2:])),
    "image pooling": lambda h, w: Formula(
        lambda m, x: m.layer(torch.cat([x, F.interpolate(x.mean((2, 3), True), x.shape[2:])], 1)),
        layer=conv(2 * WIDTH),
    ),
    "pixel shuffle": lambda h, w: nn.Sequential(
        nn.PixelUnshuffle(2), conv(4 * WIDTH, 4 * WIDTH, 1), nn.PixelShuffle(2)
    ),
    "focus": lambda h, w: Formula(
        lambda m, x: m.layer(torch.cat([x[..., ::2, ::2], x[..., 1::2, 1::2]], 1)),
        layer=nn.ConvTranspose2d(2 * WIDTH, WIDTH, 2, 2),
    ),
    "coordinates": lambda h, w: Formula(coordinates, layer=conv(WIDTH + 2)),
    "windows": lambda h, w: Formula(windows, layer=linear(4 * WIDTH, 4 * WIDTH)),
    "attention": lambda h, w: Formula(as_tokens, inner=Formula(attend, qkv=linear(made=3 * WIDTH))),
    "channel shuffle": lambda h, w: Formula(shuffle),
}
PICTURE_HEADS = {
    "each": lambda h, w: conv(made=5),
    "classes": lambda h, w: nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), linear(made=5)),
    "whole kernel": lambda h, w: nn.Sequential(nn.AvgPool2d((h, w)), nn.Flatten(), linear(made=5)),
    "doubled": lambda h, w: nn.Upsample(scale_factor=2, mode="bilinear"),
    "rows": lambda h, w: Formula(lambda m, x: x.permute(0, 2, 3, 1).reshape(x.size(0), -1, 4)),
    "centres": lambda h, w: Formula(
        lambda m, x: (x[:, :2].flatten(2).transpose(1, 2) + m.grid) * 2, grid=centres(h, w)
    ),
}

# Each has a variant with the number spelt out, whose file from another tool is the same.
AMBIGUOUS = {
    "sum over length": (lambda x: x.sum(1) / x.size(1), lambda x: x.sum(1) / 10),
    "reciprocal": (lambda x: x.sum(1) * (1 / len(x[0])), lambda x: x.sum(1) * 0.1),
    "root": (lambda x: x / math.sqrt(x.size(1)), lambda x: x / math.sqrt(10)),
    "last by number": (lambda x: x[:, x.size(1) - 1], lambda x: x[:, 9]),
    "middle": (lambda x: x[:, x.size(1) // 2], lambda x: x[:, 5]),
    "all but one": (lambda x: x[:, : x.size(1) - 1], lambda x: x[:, :9]),
    "differences": (
        lambda x: x[:, 1 : x.size(1) - 1] - x[:, : x.size(1) - 2],
        lambda x: x[:, 1:9] - x[:, :8],
    ),
    "resized": (
        lambda x: F.interpolate(x.transpose(1, 2), size=2 * x.size(1)),
        lambda x: F.interpolate(x.transpose(1, 2), size=20),
    ),
    "halves": (
        lambda x: x.view(1, 2, x.size(1) // 2, -1).amax(2),
        lambda x: x.view(1, x.size(1) // 5, 5, -1).amax(2),
    ),
    "ramp": (
        lambda x: x * (torch.arange(x.size(1)) / x.size(1))[:, None],
        lambda x: x * (torch.arange(x.size(1)) / 10)[:, None],
    ),
    "filled": (lambda x: F.pad(x, (0, 0, 0, 16 - x.size(1))), lambda x: F.pad(x, (0, 0, 0, 6))),
    "spread": (lambda x: x[:, :1].expand(-1, x.size(1), -1), lambda x: x[:, :1].expand(-1, 10, -1)),
}


def drawn(seed):
    """A function from sizes to a model, the old and the new shape of its input, and what to ask for."""
    draw = random.Random(seed)
    if draw.random() < 0.5:
        old, new = ((n,) for n in draw.sample([4, 6, 8, 10, 12, 16, 24], 2))
        blocks, heads, shape = SEQUENCE_BLOCKS, SEQUENCE_HEADS, lambda sizes: (*sizes, WIDTH)
        stem, inner, names = linear, lambda sizes: sizes, ("length",)
    else:
        old, new = draw.sample([(8, 8), (8, 16), (16, 8), (12, 12), (16, 16), (12, 24), (24, 16)], 2)
        blocks, heads, shape = PICTURE_BLOCKS, PICTURE_HEADS, lambda sizes: (3, *sizes)
        stem, inner, names = (
            lambda: conv(3, stride=2),
            lambda sizes: [n // 2 for n in sizes],
            ("height", "width"),
        )
    parts = [*draw.sample(sorted(blocks), 2), draw.choice(sorted(heads))]

    def build(sizes):
        torch.manual_seed(seed)
        made = [table[name](*inner(sizes)) for table, name in zip((blocks, blocks, heads), parts)]
        return varied(nn.Sequential(stem(), *made))

    batch = draw.choice([1, 1, 2])
    wish = draw.choice([(batch, *shape(new)), (batch, *shape(names)), ("batch", *shape(new))])
    rows = 3 if wish[0] == "batch" else batch
    return parts, build(old), build(new), (batch, *shape(old)), (rows, *shape(new)), wish


def exported(model, x, exporter):
    if exporter == "ours":
        return roundtrip.load(roundtrip.to_onnx(model, x, shapes=[tuple(x.shape)]))
    return roundtrip.load(torch_file(model, x, dynamic=False, dynamo=exporter == "dynamo"))


def is_equal(model, expected, x):
    with torch.no_grad():
        pairs = list(zip(run(model, x), run(expected, x), strict=True))
    return all(a.shape == b.shape and torch.allclose(a, b, 1e-4, 1e-4) for a, b in pairs)


def verdict(model, expected, x, wish, **options):
    if attempt(model, lambda m: edit.set_shapes(m, [wish], **options)) is None:
        return "refused"
    return "equal" if is_equal(model, expected, x) else "wrong"
