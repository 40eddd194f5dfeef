"""Models in half precision, doubles and integers, and autocast regions."""

from itertools import permutations

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx.reference import ReferenceEvaluator
from torch import nn

import roundtrip
from tests.export.judge import agree, agrees, assert_clean, export, operators, run
from tests.export.nn.helpers import perturbed


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(2, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU(), nn.MaxPool2d(2)
        )
        self.block = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        tokens = self.stem(x).flatten(2).transpose(1, 2)
        return self.head(self.block(tokens).mean(1) / tokens.size(1) ** 0.5).softmax(-1)


class Regions(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype
        self.first, self.norm, self.second = nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2)

    def forward(self, x):
        with torch.autocast("cpu", self.dtype):
            hidden = self.norm(self.first(x))
            scores = hidden @ hidden.T + x[:, :1]
            with torch.autocast("cpu", enabled=False):
                exact = self.second(hidden.float())
            loss = F.mse_loss(hidden[:, :2], exact)
        return hidden, scores, exact, loss


def by_reference(proto, x):
    """onnxruntime has few kernels for bfloat16 and doubles, so ONNX's own evaluator is the judge."""
    data = x.float().numpy().astype(ml_dtypes.bfloat16) if x.dtype == torch.bfloat16 else x.numpy()
    results = ReferenceEvaluator(proto).run(None, {proto.graph.input[0].name: data})
    return [torch.from_numpy(np.asarray(result).astype(np.float64)) for result in results]


def element_types(proto):
    return {onnx.TensorProto.DataType.Name(x.type.tensor_type.elem_type) for x in proto.graph.value_info}


def test_half_precision_model():
    agrees(perturbed(Mixed()).half(), [torch.randn(n, 2, n + 2, 6).half() for n in (2, 5, 1)], since=11)


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_half_precision_layer_after_a_transpose(order):
    layer, x = nn.Linear(3, 3).half(), torch.randn(3, 3, 3).half()

    def function(x):
        return layer(x.permute(order)), x.cos().permute(order) @ layer.weight

    agree(export(function, x), function, [x])


@pytest.mark.parametrize("opset", [15, 22])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float64, 1e-6)])
def test_model_in_another_precision(dtype, tolerance, opset):
    model = perturbed(Mixed()).to(dtype)
    proto = export(model, torch.randn(2, 2, 4, 6, dtype=dtype), opset=opset)
    assert_clean(proto.graph)
    assert ("FLOAT" in element_types(proto)) <= (dtype == torch.bfloat16)
    x, back = torch.randn(3, 2, 6, 4, dtype=dtype), roundtrip.load(proto)
    torch.testing.assert_close(by_reference(proto, x)[0], model(x).double(), rtol=0, atol=tolerance)
    assert torch.equal(back(x), model(x))


def test_doubles_keep_their_digits_in_onnxruntime():
    layer = nn.Linear(4, 4).double()
    examples = [torch.randn(n, 4, dtype=torch.float64) for n in (2, 5, 1)]
    agrees(lambda x: (layer(x).relu() * 0.1 + 1 / 3).softmax(1).sum(0) / x.size(0), examples, 9, 1e-14)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_integer_model(dtype):
    def function(x):
        y = (x * 37 + 11).clamp(3, 100) // 3 % 7
        y[y > 4] = 1
        picked = torch.where(x > 50, x, y).flip(0).cumsum(1)
        return y, picked, x @ x.T, x.max(1), x.float().mean(), F.pad(x, (1, 0)).tril(), x.sort(stable=True)

    agrees(function, [torch.randint(100, (n, 4), dtype=dtype) for n in (2, 5, 1)], since=11)


@pytest.mark.parametrize("opset", [9, 12, 20])
def test_large_integers_keep_their_digits(opset):
    def function(x):
        return (
            x + 1,
            x * 3 % 1_000_003,
            x // 7,
            x.clamp(min=2**60),
            x.maximum(x - 1),
            x > 2**60 + 1,
            x == 2**60,
        )

    x = torch.arange(-3, 4) + 2**60
    agree(export(function, x, opset=opset), function, [x])


def test_autocast_region_in_half_precision():
    model = perturbed(Regions(torch.float16))
    found = agrees(model, [torch.randn(n, 4) for n in (2, 5, 1)], since=9, tolerance=1e-2)
    assert found[20].count("Cast") < 12


def test_autocast_region_in_bfloat16():
    model, x = perturbed(Regions(torch.bfloat16)), torch.randn(5, 4)
    proto = export(model, torch.randn(2, 4))
    assert [output.type.tensor_type.elem_type for output in proto.graph.output][::2] == [16, 1]
    torch.testing.assert_close(by_reference(proto, x), [y.double() for y in model(x)], rtol=0.05, atol=0.1)


@pytest.mark.parametrize("opset", [7, 9, 12])
def test_bfloat16_needs_opset_13(opset):
    x = torch.randn(2, 4)
    for model, example in [
        (nn.Hardswish(), x.bfloat16()),
        (nn.Identity(), x.bfloat16()),
        (Regions(torch.bfloat16), x),
    ]:
        with pytest.raises(roundtrip.RoundtripError, match="lowest opset that works is 13"):
            export(model, example, opset=opset)


def test_sums_in_half_precision_do_not_overflow_on_the_way():
    x = torch.full((4, 300), 250.0).half()
    proto = export(lambda x: (x.mean(1), x.var(1), (x * 1e-9) * 1e9), x)
    assert "Cast" in operators(proto)
    assert [y.flatten()[0].item() for y in run(proto, x)[:2]] == [250, 0]
