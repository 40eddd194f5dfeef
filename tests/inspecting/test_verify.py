import copy
import io
from dataclasses import dataclass

import onnx
import pytest
import torch
from onnx import TensorProto, helper
from torch import nn

import roundtrip
from roundtrip import to_onnx, verify
from roundtrip.onnx.io import writer
from tests.onnxfile.models import model_of, value


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.relu = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True)
        self.norm.running_mean.normal_()
        self.before, self.after = 1.0, 1.0

    def forward(self, x):
        y = self.norm(self.conv(x * self.before))
        y += x
        return self.relu(y) * self.after


def tower():
    return nn.Sequential(Block(), Block(), Block(), nn.Flatten(), nn.Linear(100, 3)).eval()


IMAGES = torch.randn(2, 4, 5, 5, generator=torch.Generator().manual_seed(0))


def by_torch(model, x):
    """Another tool's file, in which BatchNorm is folded away."""
    torch.onnx.export(model, (x,), buffer := io.BytesIO(), dynamo=False)
    return buffer.getvalue()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("export", [to_onnx, by_torch])
def test_the_first_layer_that_diverges_is_named(export):
    model = tower()
    file = export(model, IMAGES)
    report = verify(model, file, IMAGES)
    assert report and report.first_divergence is None and max(report.errors.values()) < 1e-5
    faults = [
        ("0.conv", lambda m: m[0].conv.bias.data.add_(0.1)),
        ("2.conv", lambda m: m[2].conv.weight.data.mul_(1.01)),
        ("4", lambda m: m[4].bias.data.add_(0.001)),
        ("1.relu", lambda m: setattr(m[1], "relu", nn.GELU())),
        ("1", lambda m: setattr(m[1], "before", 1.1)),
        ("1", lambda m: setattr(m[1], "after", 1.1)),
    ]
    faults += [("1.norm", lambda m: m[1].norm.running_var.mul_(2))] * (export is to_onnx)
    for path, fault in faults:
        fault(faulty := copy.deepcopy(model))
        report = verify(faulty, file, IMAGES)
        assert (report.ok, report.first_divergence) == (False, path)
        assert f"diverges is `{path}`" in str(report)


def test_every_kind_of_source(tmp_path, monkeypatch):
    model = nn.Sequential(nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 40))
    proto, x = to_onnx(model, shapes=[("batch", 40)]), torch.randn(2, 40)
    monkeypatch.setattr(writer, "MAX_PROTOBUF_BYTES", 8000)
    roundtrip.save(model, tmp_path / "external.json", x)
    model[2].bias.data += 1
    for source in (
        proto,
        proto.SerializeToString(),
        io.BytesIO(proto.SerializeToString()),
        tmp_path / "external.json",
    ):
        assert verify(model, source, x).first_divergence == "2"
    next(tmp_path.glob("*.data")).unlink()
    with pytest.raises(roundtrip.RoundtripError, match="is missing"):
        verify(model, tmp_path / "external.json", x)


def masked(x):
    return x.masked_fill(x < 0.5, -1e9)


def beside_large(x):
    return torch.cat([x[:, :4] * 1000, x[:, 4:].sigmoid()], 1)


WRONG = {
    "beside masked scores": (masked, lambda x: masked(x + 0.01)),
    "beside large values": (beside_large, lambda x: beside_large(x) + 0.01),
    "tiny outputs": (lambda x: x * 1e-5, lambda x: x * 1.5e-5),
    "many classes": (
        lambda x: (x.repeat(1, 500) / 50).softmax(1),
        lambda x: (x.repeat(1, 500) / -50).softmax(1),
    ),
    "NaN": (lambda x: x.abs(), lambda x: x.abs().sqrt() ** 2 + 0 * x.log()),
    "infinity": (lambda x: x + torch.inf, lambda x: x - torch.inf),
    "a broadcastable shape": (lambda x: x[:1] * 0, lambda x: x * 0),
    "dtype": (lambda x: x, lambda x: x.double()),
    "large integers": (lambda x: x.long() * 0 + 2**60, lambda x: x.long() * 0 + 2**60 + 1),
    "one output fewer": (lambda x: (x + 1, x + 2), lambda x: x + 1),
    "swapped outputs": (lambda x: (x + 1, x + 2), lambda x: (x + 2, x + 1)),
    "swapped keys": (lambda x: {"a": x + 1, "b": x + 2}, lambda x: {"b": x + 1, "a": x + 2}),
    "a size": (lambda x: (x + 1, x.shape[0]), lambda x: (x + 1, x.shape[0] + 1)),
    "deep in the nesting": (lambda x: {"a": [x, (x + 1,)]}, lambda x: {"a": [x, (x + 1.01,)]}),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_file_is_never_ok(name):
    x = torch.randn(3, 8)
    files = [to_onnx(function, x) for function in WRONG[name]]
    found = [[verify(function, file, x).ok for file in files] for function in WRONG[name]]
    assert found == [[True, False], [False, True]]


@dataclass
class Scores:
    logits: torch.Tensor
    rest: tuple
    nothing: None = None


def scaled_linear():
    layer = nn.Linear(8, 500)
    layer.weight.data *= 1e4
    return layer


RIGHT = {
    "large values that cancel": scaled_linear,
    "a saturated sigmoid": lambda: lambda x: (x - 20).sigmoid(),
    "nothing but rounding": lambda: lambda x: (x * 3.3).softmax(1).sum(1) - 1,
    "a norm of equal values": lambda: (
        lambda x: nn.functional.instance_norm(x[..., None].expand(-1, -1, 5) / 3)
    ),
    "nesting": lambda: lambda x: Scores(x + 1, ([x * 2, None], {"k": x.argmax(1)}, 7, x.shape[0])),
    "nothing at all": lambda: lambda x: x[:, :0] + 1,
    "half precision inside": lambda: nn.Sequential(
        Cast(torch.half), nn.Linear(8, 64).half(), nn.GELU(), Cast(torch.float)
    ),
}


class Cast(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def forward(self, x):
        return x.to(self.dtype)


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_file_is_ok(name):
    model, x = RIGHT[name](), torch.randn(3, 8)
    report = verify(model, to_onnx(model, x), x)
    assert report.ok, report


def test_a_model_that_amplifies_rounding_agrees_with_a_note():
    class Coarse(nn.Linear):
        def forward(self, x):
            return x + (super().forward(x) * 50).round() / 50

    model, x = nn.Sequential(*(Coarse(128, 128) for _ in range(4))), torch.randn(500, 128)
    file = to_onnx(model, x)
    for layer in model:
        layer.weight.data *= 1 + 1e-6 * torch.randn(128, 128)
    report = verify(model, file, x)
    assert report.ok and report.errors["output"] > 0.01 and "Rounding alone" in str(report)
    assert not verify(model, file, x, tolerance=1e-4)
    model[3].bias.data += 0.4
    assert not verify(model, file, x)


def test_ids_that_are_floats_excuse_nothing():
    table, ids = nn.Embedding(9, 4), torch.arange(9.0)
    file = to_onnx(lambda ids: table(ids.long()), ids)
    table.weight.data += 0.01
    assert not verify(lambda ids: table(ids.long()), file, ids)


def test_made_up_ids_reach_the_whole_table():
    file = to_onnx(nn.Embedding(100, 2), torch.ones(4, 20, dtype=torch.long))
    model = roundtrip.load(file)
    assert verify(model, file)
    model.weight.data[50:] += 1
    assert not verify(model, file)


def test_tolerance():
    x = torch.randn(3, 8)
    file = to_onnx(lambda x: x + 1e-3, x)
    assert [verify(lambda x: x + 0, file, x, tolerance=t).ok for t in (None, 1e-2)] == [False, True]
    assert not verify(lambda x: x + 1.001e-3, file, x, tolerance=0)


def test_inputs_and_outputs_go_by_name():
    a, b = torch.randn(2, 3, 4)
    file = to_onnx(lambda b, a: {"low": a - b, "high": a * b}, (b, a))
    assert verify(lambda a, b: {"high": a * b, "low": a - b}, file, (a, b)).ok
    assert "takes ['b', 'a']" in verify(lambda a: a, file, a).problem


def test_padding_in_an_encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
    example = {
        "src": torch.randn(2, 5, 8),
        "src_key_padding_mask": torch.arange(5) > torch.tensor([[4], [2]]),
    }
    assert verify(model, to_onnx(model, example), example).ok


def test_the_model_the_example_and_the_random_state_stay_as_they_were():
    class Restless(Block):
        def forward(self, x):
            self.norm.running_mean += 1
            self.last = x.mul_(2) + torch.rand(1)
            return super().forward(x)

    model, x = Restless(), IMAGES.clone()
    model.norm.eval()
    file, before, state = to_onnx(Block(), x), copy.deepcopy(model), torch.get_rng_state()
    assert not verify(model, file, x)
    assert roundtrip.compare(model, before) == [] and (model.training, model.norm.training) == (True, False)
    assert torch.equal(x, IMAGES) and torch.equal(state, torch.get_rng_state())


def test_what_cannot_be_compared_says_why():
    def foreign(*nodes):
        return model_of(nodes, inputs=[value("x", [2, 3])], outputs=[value("y", [2, 3])])

    noisy = foreign(helper.make_node("RandomNormalLike", ["x"], ["y"]))
    void = foreign(helper.make_node("Sub", ["x", "x"], ["z"]), helper.make_node("Div", ["z", "z"], ["y"]))
    for file, cause in [(noisy, "draws random numbers"), (void, "all of `y` NaN")]:
        with pytest.raises(roundtrip.RoundtripError, match=cause):
            verify(roundtrip.load(file), file)
    model = nn.Linear(3, 2)
    report = verify(model, foreign(helper.make_node("Relu", ["x"], ["y"])), torch.ones(5, 3))
    assert not report and "cannot be compared" in str(report) and "cannot run the file" in report.problem
    for odd, cause in [(model, "does not know its inputs"), (nn.Linear(3, 2, device="meta"), "meta device")]:
        with pytest.raises(roundtrip.RoundtripError, match=cause):
            verify(odd, void)
    with pytest.raises(roundtrip.RoundtripError, match="not initialised"):
        verify(nn.LazyLinear(2), void, torch.ones(2, 3))


def test_sequences_go_in_and_come_out():
    sequence = [helper.make_tensor_sequence_value_info(name, TensorProto.FLOAT, [2]) for name in "sy"]
    node = helper.make_node("SequenceInsert", ["s", "x"], ["y"])
    file = model_of([node], inputs=[sequence[0], value("x", [2])], outputs=sequence[1:])
    onnx.checker.check_model(file)
    example = [torch.randn(2), torch.randn(2)], torch.randn(2)
    assert verify(lambda s, x: [*s, x], file, example).ok
    assert not verify(lambda s, x: [x, *s], file, example)
