"""What an edit owes to the user's own classes and to modules that stand in two places."""

import copy
import pickle

import pytest
import torch
from torch import nn

import roundtrip
from roundtrip import edit
from roundtrip.errors import CallError
from tests.edit.judging import assert_sound, refused

X = torch.linspace(-2, 2, 12).view(3, 4)


def chain():
    relu = nn.ReLU()
    return nn.Sequential(nn.Linear(4, 4), relu, nn.Linear(4, 4), relu, nn.Linear(4, 2))


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_shared_module_is_edited_in_the_named_place_alone(is_loaded):
    original = chain()
    first, relu, second, _, last = original

    def edited(change, *args, **kwargs):
        model = roundtrip.load(roundtrip.to_onnx(original, X)) if is_loaded else copy.deepcopy(original)
        change(model, *args, example=X, **kwargs)
        assert_sound(model, X)
        return model.eval()(X)

    assert torch.equal(edited(edit.drop, "3"), last(second(relu(first(X)))))
    assert torch.equal(edited(edit.drop, "1"), last(relu(second(first(X)))))
    assert torch.equal(edited(edit.drop, ["1", "3"]), last(second(first(X))))
    assert torch.equal(edited(edit.replace, "3", nn.Tanh()), last(second(relu(first(X))).tanh()))
    assert torch.equal(edited(edit.insert, nn.Tanh(), after="1"), original[2:](relu(first(X)).tanh()))
    assert torch.equal(edited(edit.cut, end="1"), relu(first(X)))
    assert torch.equal(edited(edit.tap, "1")[1], relu(first(X)))


class Tempered(nn.Module):
    gain = 3.0

    def __init__(self):
        super().__init__()
        self.body, self.norm, self.head = nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 2)
        self.temperature, self.floor, self.rounds = 2.0, 0.5, 1

    def scaled(self, logits):
        return logits / self.temperature * self.gain

    def forward(self, x):
        for _ in range(self.rounds):
            x = self.norm(self.body(x * 2.0))
        return self.scaled(self.head(x.clamp(min=self.floor) if self.floor < 1 else x))


def test_an_attribute_works_or_raises_after_forward_is_rewritten():
    expected = Tempered()
    model = copy.deepcopy(expected)
    edit.drop(model, "norm", example=X)
    edit.tap(model, "body")
    expected.norm, model = nn.Identity(), pickle.loads(pickle.dumps(model))
    for each in (model, expected):
        each.temperature, each.gain, each.rounds = 5, 0.25, 1
    assert torch.equal(model(X)[0], expected(X)) and model.temperature == 5
    assert torch.equal(roundtrip.load(roundtrip.to_onnx(model))(X)[0], expected(X))
    for name in ("floor", "rounds"):
        with pytest.raises(CallError, match=f"`{name}` cannot be set to 2.*before the edit"):
            setattr(model, name, 2)


def test_an_attribute_that_the_code_calculates_with_raises():
    class Inverse(Tempered):
        def scaled(self, logits):
            return logits * (1 / self.temperature)

    edit.drop(model := Inverse(), "norm", example=X)
    with pytest.raises(CallError, match="`temperature` cannot be set"):
        model.temperature = 4.0


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(-gradient.numpy())


def test_train_mode_is_not_lost_with_a_forward():
    class Adversary(Tempered):
        def forward(self, x):
            return self.head(Reverse.apply(self.norm(self.body(x))))

    with refused(model := Adversary(), "`Adversary` has to change, and its train mode cannot be traced"):
        edit.drop(model, "norm", example=X)
    edit.replace_head(model, 3, example=X)
    model.train()(X).sum().backward()
    assert type(model) is Adversary


def test_the_account_names_what_is_stale():
    model = chain()
    model[2].register_forward_hook(lambda *_: None)
    assert not any("stale" in note for note in edit.freeze(model, "0", example=X).notes)
    stale = " ".join(note for note in edit.drop(model, "2", example=X).notes if note.startswith("stale"))
    assert stale == "stale: an optimiser's parameters; an earlier state_dict; the hooks on `2`"


def test_the_account_names_metadata_about_what_has_changed():
    metadata = {"labels": "cat, dog", "input_size": "4", "author": "someone"}
    model = roundtrip.load(roundtrip.to_onnx(chain(), X, metadata=metadata))
    assert not edit.append(model, nn.Tanh()).notes
    assert edit.append(model, nn.Linear(2, 3)).notes[-1].endswith("; perhaps the metadata under `labels`")


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Conv1d(3, 4, 4, 4), nn.BatchNorm1d(4), nn.Conv1d(4, 5, 1)

    def forward(self, x):
        if x.size(2) % 4:
            x = nn.functional.pad(x, (0, 4 - x.size(2) % 4))
        return self.head(self.norm(self.embed(x)).relu())


@pytest.mark.parametrize("is_loaded", [False, True])
def test_an_edit_keeps_both_sides_of_a_branch_on_a_size(is_loaded):
    model, x, longer = Patches().eval(), torch.randn(2, 3, 8), torch.randn(2, 3, 13)
    expected = model(longer)
    if is_loaded:
        proto = roundtrip.to_onnx(model, x)
        del proto.metadata_props[:]
        model = roundtrip.load(proto)
    edit.fold_norms(model, example=None if is_loaded else x)
    torch.testing.assert_close(model(longer), expected)
    edit.replace_head(model, 2)
    assert model(longer).shape == (2, 2, 4)


def test_an_edit_says_which_axis_it_fixes_and_never_fixes_one_at_a_guess():
    class Keyed(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * {5: 2.0}.get(x.size(1), 1.0)

    account = edit.replace_head(Keyed(nn.Linear(4, 3)), 2, example=torch.randn(2, 5, 4))
    assert any("axis 1 of `x` is fixed at 5" in note for note in account.notes)

    class Gate(nn.Conv2d):
        def forward(self, x):
            return x * super().forward(nn.functional.avg_pool2d(x, x.size(3))).view(-1, 4, 1, 1)

    proto = roundtrip.to_onnx(Gate(4, 4, 1), torch.randn(2, 4, 6, 6))
    del proto.metadata_props[:]
    with pytest.raises(roundtrip.RoundtripError, match=r"sizes were only guessed(.|\n)*Pass `example=`"):
        edit.append(roundtrip.load(proto), nn.Tanh())
