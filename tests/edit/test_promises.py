"""What all edits have in common."""

import copy
import pickle

import pytest
import torch
from torch import nn

import roundtrip
from roundtrip import edit
from roundtrip.errors import EditError
from tests.edit.judging import assert_same_outputs, assert_sound, refused, unchanged
from tests.edit.zoo import ORIGINS, conv, get, images, mlp, vectors

EDITS = {
    "replace_head": lambda m, **options: edit.replace_head(m, 7, **options),
    "drop": lambda m, **options: edit.drop(m, "blocks.2", **options),
    "insert": lambda m, **options: edit.insert(m, nn.Dropout(), after="blocks", **options),
    "replace": lambda m, **options: edit.replace(m, nn.ReLU, nn.GELU(), **options),
    "cut": lambda m, **options: edit.cut(m, end="blocks.1", **options),
    "tap": lambda m, **options: edit.tap(m, "blocks.0", **options),
    "freeze": lambda m, **options: edit.freeze(m, "blocks", **options),
    "resize": lambda m, **options: edit.resize(m, "blocks.2.second", 15, **options),
    "prune": lambda m, **options: edit.prune(m, 0.5, skip="stem", **options),
    "set_shapes": lambda m, **options: edit.set_shapes(m, [(2, 3, 8, 8)], **options),
    "fuse": lambda m, **options: edit.fuse(m, **options),
}
every_edit = pytest.mark.parametrize("change", EDITS.values(), ids=EDITS)


@every_edit
def test_a_dry_run_tells_what_would_change(change):
    model, _ = get("resnet")
    rng_state = torch.get_rng_state()
    with unchanged(model):
        planned = change(model, dry_run=True)
    assert torch.equal(torch.get_rng_state(), rng_state)
    made = change(model)
    assert (planned.changes, planned.notes) == (made.changes, made.notes) != ([], [])
    assert str(planned).replace(" (dry run)", "") == str(made) != str(planned)
    assert len(str(made).splitlines()) < 16


@every_edit
def test_untouched_parameters_keep_their_identity_hooks_and_mode(change):
    model, x = get("resnet")
    stem, weight, calls = model.train().stem, model.stem.weight, []
    weight.register_hook(lambda gradient: calls.append("gradient"))
    handle = stem.register_forward_hook(lambda *_: calls.append("forward"))
    change(model)
    assert model.stem is stem and stem.weight is weight and stem.training and model.training
    calls.clear()
    result = model(x)
    (result[0] if isinstance(result, tuple) else result).sum().backward()
    handle.remove()
    model(x)
    assert calls == ["forward", "gradient"]


@every_edit
@pytest.mark.parametrize("where", [torch.float64, torch.bfloat16, "meta"])
def test_new_weights_have_the_type_and_device_of_the_old(change, where):
    model, x = get("resnet")
    change(model.to(where))
    assert {(p.dtype, p.device) for p in model.parameters()} == {(x.to(where).dtype, x.to(where).device)}
    model(x.to(where))


@every_edit
def test_an_interrupted_edit_is_undone(change, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    model, _ = get("resnet")
    monkeypatch.setattr(edit.Account, "fill", interrupt)
    with unchanged(model), pytest.raises(KeyboardInterrupt):
        change(model)


def test_the_form_of_a_refusal():
    stem = nn.ModuleDict({"conv": conv(3, 64), "norm": nn.BatchNorm2d(64)})
    model = nn.Sequential()
    model.stem = nn.Sequential()
    for name, module in stem.items():
        model.stem.add_module(name, module)
    model.blocks = nn.Sequential(conv(64, 8, groups=8))
    with unchanged(model), pytest.raises(EditError) as caught:
        edit.resize(model, "stem.conv", 50, example=images(2))
    assert str(caught.value) == (
        "cannot resize `stem.conv` from 64 to 50 channels.\n"
        "  stem.conv -> stem.norm -> blocks.0\n"
        "`blocks.0` (groups=8) needs a multiple of 8. The model is unchanged. Try 48 or 56."
    )
    edit.resize(model, "stem.conv", 48, example=images(2))


def test_the_chain_of_a_refusal_leads_to_an_input():
    model, _ = get("language")
    edit.cut(model, start="blocks.2")
    with refused(model, r"blocks.0.out -> .*\(input\)\n.*has to stay at 12"):
        edit.resize(model, "blocks.0.out", 8)


def test_a_model_without_float_layers_is_not_pruned_in_silence():
    with refused(model := nn.Sequential(nn.ReLU()), "dequantize=True"):
        edit.prune(model, 0.3, example=vectors(2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: edit.drop(m, "block.1"), "Try `blocks.1`"),
        (lambda m: edit.drop(m, ""), "the model itself"),
        (lambda m: edit.drop(m, m.stem), "is no path"),
        (lambda m: edit.tap(m, []), "names no module"),
        (lambda m: edit.resize(m, "stem", 0), "from 1 up"),
        (lambda m: edit.resize(m, "stem", 2.5), "whole number"),
        (lambda m: edit.resize(m, "stem", keep=3), "list of channels"),
        (lambda m: edit.resize(m, "pool", 2), "No layer with float weights"),
        (lambda m: edit.prune(m, 30), "such as 0.3"),
        (lambda m: edit.replace_head(m), "whole number"),
        (lambda m: edit.replace_head(m, 2, keep=[0, 1, 2]), "at least 3"),
    ],
)
def test_wrong_requests(change, message):
    model, _ = get("resnet")
    with refused(model, message):
        change(model)


def test_a_wrapped_model_is_edited_before_wrapping():
    model, x = get("mlp")
    with refused(wrapped := nn.DataParallel(model), "Edit the plain model"):
        edit.prune(wrapped, 0.3, example=x)


def test_only_the_first_edit_of_an_unsaved_model_needs_an_example():
    model, x = mlp().eval(), vectors(2)
    with refused(model, "Pass `example=`"):
        edit.prune(model, 0.3)
    edit.prune(model, 0.3, example=x)
    edit.drop(model, "2")
    assert type(model) is nn.Sequential
    assert_sound(model, x)


@pytest.mark.parametrize("origin", ORIGINS)
def test_edits_mix_with_plain_assignment(origin):
    model, x = get("resnet", origin)
    model.head = nn.Sequential(nn.Linear(12, 9), nn.ReLU(), nn.Linear(9, 5))
    del model.blocks[0]
    edit.resize(model, "head.0", 6)
    edit.prune(model, 0.25)
    model.blocks.append(nn.Sigmoid())
    edit.tap(model, "blocks.2")
    model.stem = conv(3, 6, 5).eval()
    edit.replace_head(model, 2)
    assert [tuple(y.shape) for y in model(x)] == [(2, 2), (2, 9, 8, 8)]
    assert_sound(model.eval(), x)
    assert_same_outputs(pickle.loads(pickle.dumps(model)), model, x)


@pytest.mark.parametrize("origin", ORIGINS)
@pytest.mark.parametrize("name", ["cnn", "mobile", "language"])
def test_fusing_and_unfusing_keep_outputs_and_weights(name, origin):
    model, x = get(name, origin)
    old, weights = copy.deepcopy(model), set(model.parameters())
    for change in (edit.unfuse, edit.fuse, edit.unfuse):
        change(model)
        assert any(isinstance(m, roundtrip.nn.Fused) for m in model.modules()) == (change is edit.fuse)
        assert set(model.parameters()) == weights
        assert_same_outputs(model, old, x)
    assert_sound(model, x)
