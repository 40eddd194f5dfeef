"""`cut` and `tap`."""

import pytest
import torch

import roundtrip
from roundtrip import edit
from tests.edit.judging import assert_sound, refused, run
from tests.edit.zoo import ORIGINS, get


def seen_at(model, path, x):
    """What a module is given, and what it gives."""
    seen = []
    module = model.get_submodule(path)
    with (
        module.register_forward_pre_hook(lambda _, args: seen.append(args[0].detach().clone())),
        module.register_forward_hook(lambda _, args, result: seen.append(result.detach().clone())),
    ):
        model(x)
    return seen


@pytest.mark.parametrize("origin", ORIGINS)
@pytest.mark.parametrize(
    ("name", "path"), [("resnet", "blocks.1"), ("resnet", "blocks.1.second"), ("language", "blocks.1")]
)
def test_cut_to_a_backbone(name, path, origin):
    model, x = get(name, origin)
    _, expected = seen_at(model, path, x)
    edit.cut(model, end=path)
    torch.testing.assert_close(model(x), expected)
    model(x).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert_sound(model, x)


@pytest.mark.parametrize("origin", ORIGINS)
def test_cut_between_two_points(origin):
    model, x = get("resnet", origin)
    (given, _), (_, expected) = seen_at(model, "blocks.1", x), seen_at(model, "blocks.2", x)
    kept = [*model.blocks[1].parameters(), *model.blocks[2].parameters()]
    edit.cut(model, start="blocks.1", end="blocks.2")
    assert set(model.parameters()) == set(kept)
    torch.testing.assert_close(model(given[:1]), expected[:1])
    assert_sound(model, given)


def test_an_input_stays_if_the_rest_needs_it():
    model, x = get("language")
    (given, _), expected = seen_at(model, "blocks.1", x), model(x)
    edit.cut(model, start="blocks.1")
    assert [value.name for value in roundtrip.to_onnx(model).graph.input] == ["features", "ids"]
    torch.testing.assert_close(model(given, x), expected)
    assert_sound(model, {"features": given, "ids": x})


def test_cut_starting_beside_a_skip_connection():
    model, x = get("resnet")
    (given, _), expected = seen_at(model, "blocks.0.second", x), model(x)
    edit.cut(model, start="blocks.0.second")
    torch.testing.assert_close(model(given, x), expected)
    assert_sound(model, {"features": given, "x": x})


@pytest.mark.parametrize("origin", ["ours", "torch"])
def test_cut_to_several_ends(origin):
    model, x = get("resnet", origin)
    paths = ["blocks.1", "stem", "blocks.0"]
    expected = [seen_at(model, path, x)[1] for path in paths]
    edit.cut(model, end=paths)
    torch.testing.assert_close(model(x), tuple(expected))
    assert_sound(model, x)


@pytest.mark.parametrize("origin", ORIGINS)
def test_tap_sees_values_before_they_are_overwritten(origin):
    model, x = get("resnet", origin)
    paths = ["blocks.0.second", "blocks.2"]
    expected = (model(x), *(seen_at(model, path, x)[1] for path in paths))
    edit.tap(model, paths)
    torch.testing.assert_close(model(x), expected)
    assert_sound(model, x)


def test_tap_adds_keys_to_a_dict_and_names_to_the_file():
    model, x = get("two heads")
    before = run(model, x)
    edit.tap(model, "norm")
    assert (
        list(model(x))
        == [v.name for v in roundtrip.to_onnx(model).graph.output]
        == ["classes", "boxes", "norm"]
    )
    torch.testing.assert_close(run(model, x)[:2], before)


def test_what_cannot_be_cut():
    model, _ = get("vision")
    with refused(model, "Give `start=`"):
        edit.cut(model)
    with refused(model, "`head` comes after the end"):
        edit.cut(model, start="head", end="stem")
    with refused(model, "not called in eval mode"):
        edit.tap(model, "encoder.layers.0.self_attn.out_proj")
