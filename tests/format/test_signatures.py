"""The table of signatures against the installed torch, and saved files under a torch that has changed."""

from types import FunctionType

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import roundtrip
from roundtrip import RoundtripWarning
from roundtrip.errors import ExportError
from roundtrip.ir import functions, layers, signatures
from roundtrip.ir.signatures import TABLE, SignatureMismatch

X = torch.linspace(-2, 2, 8).view(2, 4)
IS_OLDER = torch.__version__ < signatures.TABLE_TORCH.rstrip(".")
# Those that some releases from 2.14 on lack.
ELSEWHERE = {"F.quantize_tensor", "F.quantize_tensor_dual", "F.scaled_addmm", "F.scaled_addmm_"}


def installed(name):
    """Its overloads in this torch, or None if it lacks the name."""
    if name.startswith("nn."):
        layer = name.removeprefix("nn.")
        return signatures.installed(name, layers._constructor(layer)) if layer in layers.LAYERS else None
    if (function := functions.resolve(name)) is None:
        return None
    is_python = type(function) is FunctionType
    return signatures.installed(name, function) if is_python else signatures.native_signatures(name)


@pytest.mark.skipif(IS_OLDER, reason="the table has names and arguments that came later")
def test_torch_has_not_drifted_from_the_table():
    """If it has, see that `for_torch` bridges or refuses the difference, and then list it here."""
    found = {name: installed(name) for name in TABLE}
    assert {name for name in TABLE if found[name] is None} <= ELSEWHERE
    drifted = {name for name in TABLE if found[name] and not {*signatures.overloads(name)} <= {*found[name]}}
    # The table leaves out their unsafe arguments.
    assert drifted == {functions.CHECKPOINT, "torch.segment_reduce"}


class Leaky(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.LeakyReLU()

    def forward(self, x):
        spelt = F.leaky_relu(x, negative_slope=0.01) + F.leaky_relu(x, negative_slope=0.25, inplace=False)
        return spelt + F.leaky_relu(x) + self.layer(x)


def new_default(input, negative_slope=0.5, inplace=False):
    return F.leaky_relu_(input.clone(), negative_slope)


def new_argument(input, negative_slope=0.01, inplace=False, *, shift=0.0):
    return F.leaky_relu_(input + shift, negative_slope)


def renamed(input, slope=0.01, inplace=False):
    return F.leaky_relu_(input.clone(), slope)


@pytest.mark.parametrize("changed", [new_default, new_argument])
def test_a_file_means_the_same_under_a_changed_function(changed, monkeypatch):
    expected, proto = Leaky()(X), roundtrip.to_onnx(Leaky(), X)
    monkeypatch.setattr(F, "leaky_relu", changed)
    model = roundtrip.load(proto)
    assert type(model).__name__ == "Leaky" and torch.equal(model(X), expected)


def test_a_model_saved_under_a_changed_default_means_the_same_without_it(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(F.leaky_relu, "__defaults__", (0.5, False))
        patch.setattr(nn.LeakyReLU.__init__, "__defaults__", (0.75, False))
        expected, proto = Leaky()(X), roundtrip.to_onnx(Leaky(), X)
    assert not torch.equal(Leaky()(X), expected)
    assert torch.equal(roundtrip.load(proto)(X), expected)


def test_a_setting_that_the_record_leaves_out_keeps_its_default(monkeypatch):
    monkeypatch.setattr(nn.LeakyReLU.__init__, "__defaults__", (0.75, False))
    assert layers.construct(nn.LeakyReLU, {}, None).negative_slope == 0.01


def test_a_renamed_keyword_uses_the_nodes(monkeypatch):
    expected, proto = Leaky()(X), roundtrip.to_onnx(Leaky(), X)
    monkeypatch.setattr(F, "leaky_relu", renamed)
    with pytest.warns(RoundtripWarning, match=r"leaky_relu` does not mean the same.*from its nodes"):
        model = roundtrip.load(proto)
    torch.testing.assert_close(model(X), expected)


def test_a_call_that_the_format_cannot_say_is_refused_at_save(monkeypatch):
    def shifted(input, negative_slope=0.01, inplace=False, *, shift=0.0):
        if torch.overrides.has_torch_function((input,)):
            return torch.overrides.handle_torch_function(shifted, (input,), input, shift=shift)
        return new_argument(input, shift=shift)

    shifted.__name__ = "leaky_relu"
    monkeypatch.setattr(F, "leaky_relu", shifted)
    assert torch.equal(roundtrip.load(roundtrip.to_onnx(lambda x: shifted(x), X))(X), shifted(X))
    with pytest.raises(ExportError, match=r"does not mean the same.*shift"):
        roundtrip.to_onnx(lambda x: shifted(x, shift=1.0), X)


@pytest.mark.parametrize(
    ("now", "count", "keywords", "expected"),
    [
        (["input, other, *, alpha=2", "input, other, alpha=2"], 2, {}, {"alpha": 1}),
        (["input, other, *, alpha=2", "input, other, alpha=2"], 2, {"alpha": 3}, {"alpha": 3}),
        (["input, other"], 2, {"alpha": 1}, {}),
        (["input, other"], 2, {"alpha": 3}, None),
        (["other, input, *, alpha=1"], 2, {}, None),
        (["input, addend, *, alpha=1"], 2, {}, {}),
        (["input, addend, *, alpha=1"], 1, {"other": 1}, None),
        (["input, other, mode, *, alpha=1"], 2, {}, None),
    ],
)
def test_native_operators_are_bound_too(now, count, keywords, expected, monkeypatch):
    monkeypatch.setattr(signatures, "TABLE_TORCH", "0.")
    monkeypatch.setattr(signatures, "native_signatures", lambda name: tuple(now))
    if expected is None:
        with pytest.raises(SignatureMismatch):
            signatures.for_torch("torch.add", torch.add, count, keywords)
    else:
        assert signatures.for_torch("torch.add", torch.add, count, keywords) == expected
