"""`precision=`, with onnxruntime and the float model as the judges."""

import logging
import subprocess
import sys
import tempfile
from collections import OrderedDict

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import roundtrip
from roundtrip.errors import ExportError
from tests.importing.graphs import operators, run, run_onnxruntime
from tests.real_files import FILES

slow = pytest.mark.slow
# The precision, whether it is calibrated, and the relative error that so many bits allow.
MODES = {"float16": ("float16", False, 0.003), "dynamic": ("int8", False, 0.04)}
MODES |= {"static": ("int8", True, 0.05), "int4": ("int4", False, 0.2)}


def convolutional():
    norm = nn.BatchNorm2d(32)
    norm.running_mean.normal_(), norm.running_var.uniform_(0.1, 2)
    layers = {"stem": nn.Conv2d(3, 32, 3, bias=False), "norm": norm, "act": nn.ReLU()}
    layers |= {
        "mix": nn.Conv2d(32, 64, 3, groups=2),
        "clip": nn.Hardtanh(0.1, 2),
        "pool": nn.AdaptiveAvgPool2d(2),
    }
    layers |= {"flat": nn.Flatten(), "head": nn.Linear(256, 64)}
    return nn.Sequential(OrderedDict(layers)), torch.randn(8, 3, 8, 8)


class Language(nn.Module):
    """Its weights are tied, split and rearranged on the way to their layers, and its mask is -3e38."""

    def __init__(self):
        super().__init__()
        self.table, self.places = nn.Embedding(200, 32), nn.Embedding(64, 32)
        self.norm, self.head = nn.LayerNorm(32), nn.Linear(32, 200, bias=False)
        self.head.weight = self.table.weight
        self.lstm, self.block = nn.LSTM(32, 32), nn.TransformerEncoderLayer(32, 2, 64)

    def forward(self, ids):
        x = self.lstm(self.norm(self.table(ids) + self.places(ids % 64)).transpose(0, 1))[0]
        hidden = (ids == 0) * torch.finfo(x.dtype).min
        return self.head(self.block(x, src_key_padding_mask=hidden)).transpose(0, 1)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.twice, self.left, self.right = (nn.Linear(64, 64) for _ in range(3))
        # A name that the quantisers want for themselves.
        self.twice.weight_scale = nn.Parameter(torch.full((64,), 3.0))

    def forward(self, x):
        y = self.twice(self.twice(x) * self.twice.weight_scale)
        return torch.cond(x.sum() > 0, lambda y: self.left(y), lambda y: self.right(y), (y,))


MODELS = {
    "convolutional": convolutional,
    "language": lambda: (Language(), torch.randint(200, (8, 5)) * (torch.arange(5) < 4)),
    "branching": lambda: (Branching(), torch.randn(8, 64)),
}


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["convolutional", *(pytest.param(x, marks=slow) for x in list(MODELS)[1:])])
def test_a_small_copy_runs_and_loads_as_what_it_is(name, mode, tmp_path, monkeypatch, capfd):
    torch.manual_seed(0)
    (model, x), (precision, calibrates, allowed) = MODELS[name](), MODES[mode]
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    options = {"input_names": ["in"], "output_names": ["out"], "metadata": {"author": "me"}}
    batches = DataLoader(TensorDataset(x, torch.arange(8)), 4) if calibrates else None
    path, expected = tmp_path / "m.onnx", model.eval()(x)
    roundtrip.save(
        model, path, x, precision=precision, calibration=batches, external_data="m.data", **options
    )
    assert capfd.readouterr() == ("", "") and logging.root.manager.disable == 0
    assert not [item for item in scratch.iterdir() if not item.name.startswith("torch")]
    assert sorted(item.name for item in tmp_path.iterdir()) == ["m.data", "m.onnx", "scratch"]

    onnx.checker.check_model(path, full_check=True)
    small, whole = onnx.load(path), roundtrip.to_onnx(model, x, check=False, **options)
    assert (small.graph.input, small.graph.output) == (whole.graph.input, whole.graph.output)
    assert {item.key: item.value for item in small.metadata_props} == {"author": "me"}
    sizes = [sum(item.ByteSize() for item in proto.graph.initializer) for proto in (small, whole)]
    assert sizes[0] < {"float16": 0.52, "int8": 0.36, "int4": 0.33}[precision] * sizes[1]

    back = roundtrip.load(path, fuse=False)
    assert error(run_onnxruntime(path, x[:3])[0], model(x[:3])) < allowed
    assert error(back(x), expected) < allowed
    floats = roundtrip.load(path, fuse=False, dequantize=True)
    for key, layer in model.named_children():
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.Embedding | nn.LayerNorm):
            assert isinstance(back.get_submodule(key), type(layer))
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.Embedding | nn.LSTM):
            assert type(floats.get_submodule(key)) is type(layer)
    if precision != "float16":
        again = roundtrip.to_onnx(back, x, check=False)
        assert sum(item.ByteSize() for item in again.graph.initializer) < 1.05 * sizes[0]


def test_weights_that_meet_rounded_activations_cannot_saturate_a_16_bit_sum():
    model, x = convolutional()
    for batches, layers in [(None, ["head"]), ([x], ["stem", "mix", "head"])]:
        proto = roundtrip.to_onnx(model, x, precision="int8", calibration=batches, check=False)
        stored = {item.name: onnx.numpy_helper.to_array(item) for item in proto.graph.initializer}
        assert all(2 * 255 * int(abs(stored[f"{name}.weight_quantized"]).max()) < 2**15 for name in layers)
        assert ("BatchNormalization" in operators(proto.graph)) == (batches is None)


@pytest.mark.parametrize("mode", ["dynamic", *(pytest.param(x, marks=slow) for x in ("static", "int4"))])
def test_tuning_by_less_than_a_step_survives_being_quantised_again(mode):
    torch.manual_seed(0)
    precision, calibrates, _ = MODES[mode]
    x = torch.arange(64)
    options = {"precision": precision, "calibration": [x] if calibrates else None, "check": False}

    def shipped(model):
        return roundtrip.load(roundtrip.to_onnx(model, x, **options), dequantize=True, fuse=False)

    # A table, a product of rounded activations, and two around a gate.
    model = shipped(
        nn.Sequential(
            nn.Embedding(20000, 64),
            nn.Linear(64, 64),
            nn.ReLU(),
            nn.Linear(64, 64),
            nn.GELU(),
            nn.Linear(64, 64),
        )
    )
    weights = {name: weight.detach() for name, weight in model.named_parameters() if weight.ndim == 2}
    before = {name: weight.clone() for name, weight in weights.items()}
    for weight in weights.values():
        weight += torch.randn_like(weight).sign() * weight.abs().max() / (60 if mode == "int4" else 800)
    after = shipped(model).state_dict()
    assert len(weights) == 4
    for name, weight in weights.items():
        change = weight - before[name]
        assert ((after[name] - before[name]) * change).sum() / change.square().sum() == pytest.approx(
            1, abs=0.2
        )


@torch.no_grad()
def test_rounding_errors_cancel_over_a_smooth_image():
    torch.manual_seed(0)
    model, x = nn.Conv2d(8, 16, 5), torch.ones(1, 8, 5, 5)
    found = run_onnxruntime(roundtrip.to_onnx(model, x, precision="int8", check=False), x)[0]
    # Rounded each on its own, 200 weights would be about four steps off.
    assert (found - model(x)).abs().max() < 0.51 * model.weight.abs().max() / 127


@torch.no_grad()
def test_layers_that_rounding_would_ruin_keep_float_arithmetic():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8), nn.ReLU(), nn.Conv2d(8, 8, 1)]
    model, x = nn.Sequential(*layers), torch.randn(8, 3, 8, 8)
    # One channel is a thousand times as large as the others, until the next layer.
    model[0].weight[0] *= 1000
    model[2].weight[0] /= 1000
    for layer in model[::2]:
        layer.bias.zero_()
    proto = roundtrip.to_onnx(model, x, precision="int8", calibration=[x], check=False)
    assert error(run_onnxruntime(proto, x)[0], model(x)) < 0.05
    assert "QuantizeLinear" in operators(proto.graph)


@torch.no_grad()
def test_a_bias_far_larger_than_its_filter_does_not_overflow():
    torch.manual_seed(0)
    model, x = nn.Conv2d(3, 4, 1), torch.randn(8, 3, 4, 4)
    model.weight[0], model.bias[0] = 1e-12, 2
    proto = roundtrip.to_onnx(nn.Sequential(model, nn.Tanh()), x, precision="int8", calibration=[x])
    assert "QuantizeLinear" in operators(proto.graph)
    assert error(run_onnxruntime(proto, x)[0], model(x).tanh()) < 0.05


def test_verify_has_onnxruntime_keep_float_products_float():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)), torch.randn(2, 4, 64)
    proto = roundtrip.to_onnx(model, x, precision="int8", check=False)
    assert roundtrip.verify(roundtrip.load(proto), proto, x, tolerance=1e-5).ok


class Squares(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        y = self.layer(x)
        return y * (y.pow(2).mean(-1, keepdim=True) + 1e-12).rsqrt() + torch.arange(x.size(0))[:, None]


def test_squares_and_positions_stay_in_float32():
    model, x = Squares(), 1000 * torch.randn(3000, 8)
    # On a CPU onnxruntime computes in float32 whatever the graph says, and torch does not.
    back = roundtrip.load(roundtrip.to_onnx(model, x, precision="float16", check=False))
    assert back.layer.weight.dtype == torch.float16
    torch.testing.assert_close(back(x), model(x), rtol=0, atol=0.02)


def linear(fill=None, dtype=torch.float32):
    layer = nn.Linear(4, 2, dtype=dtype)
    layer.weight.data[0] = fill or 1
    return layer, torch.ones(3, 4, dtype=dtype)


@pytest.mark.parametrize(
    ("case", "options", "message"),
    [
        (linear(), {"precision": "int3"}, 'Give "float16"'),
        (linear(), {"precision": "int4", "calibration": []}, "`calibration` is for"),
        (linear(), {"precision": "int8", "opset": 11}, "opset 13"),
        (linear(), {"precision": "int8", "methods": {"forward": ()}}, "`methods` would be lost"),
        (linear(), {"precision": "int8", "calibration": []}, "no batches"),
        (linear(), {"precision": "int8", "calibration": [torch.ones(3, 5)]}, r"batch 1.*shape \(3, 5\)"),
        (linear(), {"precision": "int8", "calibration": [torch.ones(3, 4).double()]}, "float64"),
        (linear(), {"precision": "int8", "calibration": [torch.ones(3, 4) * torch.nan]}, "NaN"),
        (linear(1e5), {"precision": "float16"}, "`weight` reaches 1e\\+05"),
        (linear(3e4), {"precision": "float16"}, "Gemm` reaches 1.2e\\+05"),
        (linear(dtype=torch.float64), {"precision": "int8"}, r"model.float\(\)"),
        ((nn.ReLU(), torch.ones(2)), {"precision": "float16"}, "no parameters"),
        ((nn.LayerNorm(2), torch.ones(2)), {"precision": "int8"}, "no layer with a matrix"),
        ((nn.Conv1d(2, 2, 1), torch.ones(1, 2, 3)), {"precision": "int4"}, 'Use "int8"'),
    ],
)
def test_refusals_leave_the_old_file(case, options, message, tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(b"old")
    with pytest.raises(ExportError, match=message):
        roundtrip.save(case[0], path, case[1], **options)
    assert path.read_bytes() == b"old"


def test_a_quantised_model_is_not_quantised_again():
    model = roundtrip.load(roundtrip.to_onnx(*linear(), precision="int8"))
    with pytest.raises(ExportError, match="quantised already"):
        roundtrip.to_onnx(model, precision="int8")


@slow
def test_logging_is_left_unconfigured():
    script = """
import logging, torch, roundtrip
for precision in ("int8", "int4"):
    roundtrip.to_onnx(torch.nn.Linear(32, 2), torch.ones(1, 32), precision=precision)
assert not logging.root.handlers and logging.root.level == logging.WARNING
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.download
@pytest.mark.parametrize("way", ["dequantised", "adapters"])
def test_minilm_is_tuned_and_shipped_as_int8_again(way, tmp_path):
    import peft

    torch.manual_seed(0)
    file, path = FILES["minilm-int8"], tmp_path / "tuned.onnx"
    model = roundtrip.load(file.path(), dequantize=way == "dequantised")
    if way == "adapters":
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["query", "value"]))
    training, held_out = (list(file.inputs(size).values()) for size in (1, 0))
    before, target = run(model, *held_out)[0].mean(1).detach(), torch.randn(384)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trained, 1e-4 if way == "dequantised" else 5e-3)
    for _ in range(10):
        optimiser.zero_grad()
        (-F.cosine_similarity(run(model.train(), *training)[0].mean(1), target, -1).mean()).backward()
        optimiser.step()
    tuned = run(model.eval(), *held_out)[0].mean(1)
    assert F.cosine_similarity(tuned, before).max() < 0.95

    roundtrip.save(model, path, precision="int8" if way == "dequantised" else None)
    onnx.checker.check_model(path, full_check=True)
    assert path.stat().st_size == pytest.approx(file.path().stat().st_size, rel=0.1)
    for inputs in (held_out, training):
        shipped, expected = run_onnxruntime(path, *inputs)[0].mean(1), run(model, *inputs)[0].mean(1)
        assert F.cosine_similarity(shipped, expected).min() > 0.99
