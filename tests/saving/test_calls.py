"""A model keeps several forms of `forward`, and further methods."""

import copy
import pickle
import runpy

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import roundtrip
from roundtrip import edit
from roundtrip.errors import CallError, ExportError


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Dropout(0.5), nn.Linear(6, 2))
        self.decoder = nn.Sequential(nn.Linear(2, 5), nn.ReLU(), nn.Linear(5, 4))
        self.scale = nn.Parameter(torch.rand(2))

    def encode(self, x, normalise=False):
        z = self.encoder(x) * self.scale
        return F.normalize(z) if normalise else z

    def decode(self, z):
        return self.decoder(z)

    def error(self, x):
        return (self(x) - x).abs().mean()

    def weighted(self, x):
        return x * {3: 0.5}.get(x.shape[0], 2.0)

    def forward(self, x, mask=None, labels=None):
        y = self.decode(self.encode(x if mask is None else x * mask))
        return y if labels is None else (F.cross_entropy(y, labels), y)


def calls(n):
    x = torch.randn(n, 4)
    return [
        ("forward", {"x": x}),
        ("forward", {"x": x, "labels": torch.randint(4, (n,))}),
        ("forward", {"x": x, "mask": x > 0}),
        ("encode", {"x": x}),
        ("encode", {"x": x, "normalise": True}),
        ("decode", {"z": x[:, :2]}),
        ("error", {"x": x}),
    ]


def assert_same_calls(model, back, methods=("forward", "encode", "decode", "error")):
    for training in (True, False):
        for name, arguments in calls(5) + calls(1):
            results = []
            for side in (model, back) if name in methods else ():
                torch.manual_seed(0)
                results.append(getattr(side.train(training), name)(**arguments))
            torch.testing.assert_close(results[:1], results[1:], rtol=0, atol=0)


@pytest.fixture(scope="module")
def saved():
    model, examples = Coder().eval(), {}
    for name, arguments in calls(3):
        examples.setdefault(name, []).append(arguments)
    return model, roundtrip.to_onnx(model, examples=examples.pop("forward"), methods=examples)


def test_every_call_comes_back_and_the_graph_is_the_first(saved):
    model, proto = saved
    back = roundtrip.load(proto)
    assert_same_calls(model, back)
    assert [value.name for value in proto.graph.input] == ["x"]
    assert {tensor.name for tensor in proto.graph.initializer} == set(model.state_dict())
    with pytest.raises(CallError, match="was not saved"):
        back(torch.ones(2, 4), torch.ones(2, 4), torch.ones(2).long())


def test_the_calls_survive_saving_copying_and_source(saved, tmp_path):
    model, proto = saved
    back = roundtrip.load(proto)
    assert roundtrip.to_onnx(back).SerializeToString() == proto.SerializeToString()
    assert roundtrip.compare(model, back) == []
    source = runpy.run_path(str(roundtrip.to_source(back, tmp_path)))["load"]()
    for other in (
        copy.deepcopy(back),
        pickle.loads(pickle.dumps(back)),
        source,
        roundtrip.load(proto, fuse=True),
    ):
        assert_same_calls(model, other)
    without = roundtrip.load(roundtrip.to_onnx(back, methods={}, check=False))
    assert "(root): decode differs" in roundtrip.compare(back, without)


def test_an_edit_keeps_what_it_leaves_alone_and_names_the_rest(saved):
    model, proto = saved
    back = roundtrip.load(proto)
    edit.replace_head(back, 3, dry_run=True)
    edit.fuse(back)
    edit.freeze(back, up_to="encoder")
    assert_same_calls(model, back)
    account = edit.replace_head(back, 3)
    assert "dropped: `decode`, `error` and the other forms of `forward`" in str(account)
    assert not hasattr(back, "decode")
    with pytest.raises(CallError, match="was not saved"):
        back(**calls(2)[1][1])
    assert_same_calls(model, roundtrip.load(roundtrip.to_onnx(back)), ["encode"])


def test_a_bound_method_has_only_the_weights_that_it_reads(saved):
    model, z = saved[0], torch.randn(3, 2)
    proto = roundtrip.to_onnx(model.decode, z)
    back = roundtrip.load(proto)
    wanted = {name for name in model.state_dict() if name.startswith("decoder.")}
    assert {tensor.name for tensor in proto.graph.initializer} == set(back.state_dict()) == wanted
    assert torch.equal(back(z), model.decode(z))
    [result] = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"z": z.numpy()})
    torch.testing.assert_close(torch.from_numpy(result), model.decode(z))
    assert roundtrip.to_onnx(back).SerializeToString() == proto.SerializeToString()
    assert roundtrip.to_onnx(roundtrip.load(saved[1]).decode).graph == proto.graph


def test_a_method_is_held_to_its_own_fixed_sizes(tmp_path):
    model, x = Coder().eval(), torch.randn(3, 4)
    with pytest.warns(roundtrip.RoundtripWarning, match="axis 0 of `x` is fixed.*in `weighted`"):
        back = roundtrip.load(proto := roundtrip.to_onnx(model, x, methods={"weighted": x}))
    assert roundtrip.to_onnx(back).SerializeToString() == proto.SerializeToString()
    source = runpy.run_path(str(roundtrip.to_source(back, tmp_path)))["load"]()
    for side in (back, pickle.loads(pickle.dumps(back)), source):
        assert torch.equal(side.weighted(x), x / 2)
        assert side(x[:2]).shape == (2, 4)
        with pytest.raises(Exception, match="fixed at 3"):
            side.weighted(x[:2])


class ByRank(nn.Module):
    def forward(self, x):
        return x.flip(0) if x.ndim == 1 else x * {3: 0.5}.get(x.shape[0], 2.0)


@pytest.mark.parametrize("model", [ByRank(), nn.Sequential(ByRank(), nn.Tanh())])
def test_forms_may_differ_only_in_rank(model):
    with pytest.warns(roundtrip.RoundtripWarning, match="in a further example"):
        proto = roundtrip.to_onnx(model, examples=[torch.randn(4), torch.randn(3, 4)])
    back = roundtrip.load(proto)
    for x in (torch.randn(6), torch.randn(3, 2)):
        assert torch.equal(back(x), model(x))
    for x in (torch.randn(2, 2), torch.randn(3, 2, 2)):
        with pytest.raises(CallError):
            back(x)
    assert roundtrip.to_onnx(back).SerializeToString() == proto.SerializeToString()


def test_the_check_covers_each_method():
    class Sly(Coder):
        def sly(self, x):
            return x + 1 if torch.Tensor.__instancecheck__(x) and x.__class__ is torch.Tensor else x * 2

    with pytest.raises(ExportError, match="would differ from it in `sly`"):
        roundtrip.to_onnx(Sly(), torch.randn(3, 4), methods={"sly": torch.randn(3)})


@pytest.mark.parametrize("name", ["missing", "encoder", "forward", "train", "__call__"])
def test_only_further_methods_can_be_named(name):
    with pytest.raises(ExportError, match=name):
        roundtrip.to_onnx(Coder(), torch.randn(3, 4), methods={name: torch.randn(3, 4)})
