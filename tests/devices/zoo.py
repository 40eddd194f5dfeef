"""Models with each kind of constant that could stay behind on the wrong device or in the wrong dtype."""

import io
import warnings
from functools import cache

import onnx
import torch
import torch.nn.functional as F
from torch import nn

import roundtrip


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Hardswish())
        self.norm, self.slope, self.head = nn.GroupNorm(2, 8), nn.PReLU(8), nn.Linear(8, 400)
        self.mean = torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1)

    def forward(self, x):
        x = self.stem((x - self.mean.to(x)) / 2)
        x = x + F.interpolate(F.avg_pool2d(x, 2), size=x.shape[2:], mode="bilinear")
        x = self.slope(self.norm(F.pad(x, (1, 1, 1, 1), "reflect"))).clamp(-1, 2)
        return self.head(x.mean((2, 3))).softmax(1)


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(40, 8), nn.Embedding(16, 8)
        self.mix, self.norm = nn.Linear(8, 24), nn.LayerNorm(8)
        self.register_buffer("rates", torch.rand(8), persistent=False)

    def forward(self, ids):
        length = ids.shape[1]
        places = torch.arange(length, device=ids.device)
        x = self.words(ids) + self.places(places) + (places[:, None] * self.rates).sin()
        query, key, value = self.mix(x).chunk(3, -1)
        mask = torch.full((length, length), -1e4, dtype=x.dtype, device=x.device).triu(1)
        scores = (query @ key.transpose(1, 2) / 8**0.5 + mask).masked_fill((ids == 0)[:, None], -1e4)
        return F.gelu(self.norm(x + scores.softmax(-1) @ value)) @ self.words.weight.T


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 12, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(24, 4, batch_first=True)

    def forward(self, x):
        start = x.new_zeros(1, x.shape[0], 4)
        y = self.gru(self.lstm(x)[0], start)[0]
        return torch.where(y > 0, y, torch.zeros_like(y))[:, :, [0, 2, 3]]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.token, self.layer = nn.Parameter(torch.randn(1, 1, 8)), nn.TransformerEncoderLayer(8, 2, 40, 0.0)

    def forward(self, x):
        return self.layer(torch.cat([self.token.expand(-1, x.shape[1], -1), x]))[0]


MODELS = {
    "vision": (Vision, lambda: torch.rand(2, 3, 6, 6)),
    "language": (Language, lambda: torch.randint(1, 40, (2, 5))),
    "recurrent": (Recurrent, lambda: torch.randn(2, 5, 6)),
    "encoder": (Encoder, lambda: torch.randn(5, 2, 8)),
}
PRODUCERS = ["ours", "our nodes alone", "torch at opset 14"]


@cache
def file_and_input(name, producer):
    torch.manual_seed(0)
    model, x = MODELS[name][0]().eval(), MODELS[name][1]()
    if producer == "torch at opset 14":
        dynamic = {
            "input_names": ["x"],
            "dynamic_axes": {"x": {0: "rows", 1: "columns"} if name != "vision" else [0]},
        }
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model, (x,), buffer := io.BytesIO(), dynamo=False, opset_version=14, **dynamic)
        return onnx.load_from_string(buffer.getvalue()), x
    with warnings.catch_warnings(action="ignore", category=roundtrip.RoundtripWarning):
        file = roundtrip.to_onnx(model, x)
    if producer == "our nodes alone":
        file.ClearField("metadata_props")
    return file, x
