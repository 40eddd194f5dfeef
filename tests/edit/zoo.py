"""Small models, each with one way for channels to travel, and the ways to come by them."""

import copy
import io
import warnings
from functools import cache

import torch
import torch.nn.functional as F
from torch import nn

import roundtrip
from roundtrip import edit


def conv(given, made, size=3, **options):
    return nn.Conv2d(given, made, size, padding=size // 2, **options)


def images(batch):
    return torch.randn(batch, 3, 8, 8)


def vectors(batch):
    return torch.randn(batch, 6)


def sequences(batch):
    return torch.randn(batch, 5, 6)


def tokens(batch):
    return torch.randint(0, 11, (batch, 5))


def mlp():
    return nn.Sequential(
        nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 10), nn.Tanh(), nn.Linear(10, 4), nn.Softmax(-1)
    )


def cnn():
    features = [
        conv(3, 8),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        conv(8, 6),
        nn.PReLU(6),
    ]
    return nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.2), nn.Linear(96, 4))


class Residual(nn.Module):
    def __init__(self, given, made):
        super().__init__()
        self.first, self.norm, self.second = conv(given, 6), nn.BatchNorm2d(6), conv(6, made)
        self.relu = nn.ReLU(inplace=True)
        self.shortcut = None if given == made else conv(given, made, 1)

    def forward(self, x):
        y = self.second(self.relu(self.norm(self.first(x))))
        y += x if self.shortcut is None else self.shortcut(x)
        return self.relu(y)


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = conv(3, 8)
        self.blocks = nn.Sequential(Residual(8, 8), Residual(8, 12), Residual(12, 12))
        self.pool, self.head = nn.AdaptiveAvgPool2d(1), nn.Linear(12, 4)

    def forward(self, x):
        return self.head(self.pool(self.blocks(self.stem(x))).view(-1, 12))


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.side, self.norm = conv(3, 8), conv(8, 6), nn.BatchNorm2d(22)
        self.head = conv(22, 4, 1)

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.norm(torch.cat([x, self.side(x).relu(), x], 1))).mean((2, 3))


class Split(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.left, self.right = conv(3, 12), conv(6, 8), conv(3, 5)
        self.head = conv(16, 4, 1)

    def forward(self, x):
        a, b = self.stem(x).chunk(2, 1)
        a, c = self.left(a).split([3, 5], 1)
        return self.head(torch.cat([b, self.right(a), c], 1))


def grouped():
    layers = [conv(3, 16), nn.BatchNorm2d(16), conv(16, 8, groups=4), nn.ReLU(), conv(8, 16, groups=8)]
    return nn.Sequential(*layers, nn.ConvTranspose2d(16, 6, 2, 2, groups=2), conv(6, 4, 1))


class Mobile(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.depthwise = conv(3, 12), conv(12, 12, groups=12)
        self.squeeze, self.excite, self.head = nn.Linear(12, 4), nn.Linear(4, 12), conv(12, 4, 1)

    def forward(self, x):
        x = F.hardswish(self.depthwise(self.stem(x)))
        batch, channels, _, _ = x.shape
        gate = self.excite(self.squeeze(x.mean((2, 3))).relu()).sigmoid()
        return F.adaptive_avg_pool2d(self.head(x * gate.view(batch, channels, 1, 1)), 1).flatten(1)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.both, self.head = nn.Linear(6, 16), nn.Linear(8, 12), nn.Linear(6, 4)

    def forward(self, x):
        value, gate = self.both(F.glu(self.stem(x))).chunk(2, -1)
        return self.head(value * F.silu(gate))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.down, self.up = conv(3, 8), conv(8, 16, stride=2), nn.ConvTranspose2d(16, 6, 2, 2)
        self.head = conv(18, 4, 1)

    def forward(self, x):
        near = self.stem(x)
        far = self.down(near).relu()
        return self.head(torch.cat([near, self.up(far), F.pixel_shuffle(far, 2)], 1))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.qkv = nn.Linear(6, 8), nn.Linear(8, 48)
        self.out, self.head = nn.Linear(16, 8), nn.Linear(8, 4)

    def forward(self, x):
        x = self.stem(x)
        batch, length, _ = x.shape
        q, k, v = self.qkv(x).reshape(batch, length, 3, 4, 4).permute(2, 0, 3, 1, 4).unbind(0)
        mixed = (q @ k.transpose(-2, -1) * 0.5).softmax(-1) @ v
        return self.head(x + self.out(mixed.transpose(1, 2).reshape(batch, length, 16)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(12, 12) for _ in range(4))
        self.norm = nn.LayerNorm(12)
        self.mlp = nn.Sequential(nn.Linear(12, 16), nn.GELU(), nn.Linear(16, 12))

    def forward(self, x, mask):
        parts = (self.query, self.key, self.value)
        q, k, v = (part(x).view(*x.shape[:2], 3, 4).transpose(1, 2) for part in parts)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm(x))


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks = nn.Embedding(11, 12), nn.ModuleList([Block(), Block(), Block()])
        self.head = nn.Linear(12, 11, bias=False)
        self.head.weight = self.stem.weight

    def forward(self, ids):
        x, mask = self.stem(ids), (ids == 0)[:, None, None] * -9.0
        for block in self.blocks:
            x = block(x, mask)
        return self.head(x)


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 4, 4)
        self.token, self.places = nn.Parameter(torch.randn(1, 1, 16)), nn.Parameter(torch.randn(1, 5, 16))
        layer = nn.TransformerEncoderLayer(16, 4, 20, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        x = self.stem(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1) + self.places
        return self.head(self.encoder(x)[:, 0])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(6, 8)
        self.lstm = nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True)
        self.gru, self.head = nn.GRU(12, 7, batch_first=True), nn.Linear(7, 4)

    def forward(self, x):
        return self.head(self.gru(self.lstm(self.stem(x))[0])[1][-1])


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = conv(3, 8), nn.GroupNorm(2, 8)
        self.classes, self.boxes = nn.Linear(8, 3), conv(8, 4, 1)

    def forward(self, x):
        x = self.norm(self.stem(x)).relu()
        return {"classes": self.classes(x.amax((2, 3))).log_softmax(1), "boxes": self.boxes(x).sigmoid()}


MODELS = {
    "mlp": (mlp, vectors),
    "cnn": (cnn, images),
    "resnet": (ResNet, images),
    "joined": (Joined, images),
    "split": (Split, images),
    "grouped": (grouped, images),
    "mobile": (Mobile, images),
    "gated": (Gated, vectors),
    "unet": (UNet, images),
    "attention": (Attention, sequences),
    "language": (Language, tokens),
    "vision": (Vision, images),
    "recurrent": (Recurrent, sequences),
    "two heads": (TwoHeads, images),
}
# The model itself, our file of it, and the file of torch's TorchScript exporter.
ORIGINS = ("original", "ours", "torch")


def varied(model):
    """In eval mode, with no two weights equal."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor += 0.2 * (torch.rand_like if name.endswith("_var") else torch.randn_like)(tensor)
    return model.eval()


def torch_file(model, x, *, dynamic=True, dynamo=False, opset=None):
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            shapes = [{0: "batch"}] if dynamic else None
            program = torch.onnx.export(model, (x,), dynamic_shapes=shapes, verbose=False)
            return program.model_proto.SerializeToString()
        file, axes = io.BytesIO(), {"x": {0: "batch"}} if dynamic else None
        options = {"input_names": ["x"], "dynamic_axes": axes, "opset_version": opset or 17}
        torch.onnx.export(model, (x,), file, dynamo=False, **options)
        return file.getvalue()


def get(name, origin="ours", *, dynamic=True):
    """A fresh copy of a model, and an input. Without `dynamic`, the batch is fixed at 1."""
    return copy.deepcopy(_made(name, origin, dynamic))


@cache
def _made(name, origin, dynamic):
    make, inputs = MODELS[name]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model, x = varied(make()), inputs(2 if dynamic else 1)
    shapes = [("batch" if dynamic else 1, *x.shape[1:])]
    if origin == "original":
        edit.set_shapes(model, shapes, example=x)
        return model, x
    if origin == "ours":
        return roundtrip.load(roundtrip.to_onnx(model, x, shapes=shapes)), x
    return roundtrip.load(torch_file(model, x, dynamic=dynamic, dynamo=origin == "dynamo")), x
