"""`drop`, `insert` and `replace`."""

import copy

import pytest
import torch
from torch import nn

import roundtrip
from roundtrip import edit
from tests.edit.judging import assert_same_outputs, assert_sound, refused
from tests.edit.zoo import ORIGINS, conv, get, torch_file, vectors


def with_hook(model, path, hook):
    """What an edit should come to, without one."""
    clone = copy.deepcopy(model)
    clone.get_submodule(path).register_forward_hook(hook)
    return clone


@pytest.mark.parametrize("origin", ORIGINS)
@pytest.mark.parametrize(
    ("name", "path"), [("resnet", "blocks.2"), ("language", "blocks.1"), ("vision", "encoder.layers.0")]
)
def test_dropped_block_hands_its_input_on(name, path, origin):
    model, x = get(name, origin)
    expected = with_hook(get(name, "original")[0], path, lambda _, args, result: args[0])
    block = model.get_submodule(path)
    left = set(model.parameters()) - set(block.parameters())
    edit.drop(model, path)
    assert set(model.parameters()) == left
    assert_same_outputs(model, expected, x)
    assert_sound(model, x)


def test_paths_in_a_list_mean_what_they_did_before():
    model, x = get("language")
    last = model.blocks[2]
    edit.drop(model, ["blocks.0", "blocks.1", "blocks.1.norm"])
    assert list(model.blocks) == [last]
    assert_sound(model, x)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.key, self.out = nn.Linear(6, 3), nn.Linear(3, 6)

    def forward(self, x, cache):
        cache.append(key := self.key(x))
        return x + self.out(key)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Remembering() for _ in range(3))

    def forward(self, x):
        cache = []
        for block in self.blocks:
            x = block(x, cache)
        return x, cache


@pytest.mark.parametrize("origin", ORIGINS)
@pytest.mark.parametrize("at", [1, 2])
def test_a_dropped_block_takes_its_cache_along(at, origin):
    original, x = Decoder().eval(), vectors(2)
    file = torch_file(original, x) if origin == "torch" else roundtrip.to_onnx(original, x)
    model = copy.deepcopy(original) if origin == "original" else roundtrip.load(file)
    edit.drop(model, f"blocks.{at}", example=x)
    del original.blocks[at]
    assert_same_outputs(model, original, x)
    assert_sound(model, x)


def test_a_whole_list_goes():
    model, x = get("language")
    edit.drop(model, "blocks")
    torch.testing.assert_close(model(x), model.head(model.stem(x)))
    assert_sound(model, x)


def test_layers_that_undo_each_others_sizes_go_together():
    model, x = get("language")
    left = set(model.parameters()) - set(model.blocks[0].mlp.parameters())
    edit.drop(model, ["blocks.0.mlp.2", "blocks.0.mlp.0"])
    assert set(model.parameters()) == left
    assert_sound(model, x)


@pytest.mark.parametrize(
    ("name", "paths"),
    [("mlp", "2"), ("resnet", "blocks.1"), ("cnn", "3"), ("cnn", ["4", "5"]), ("cnn", ["0", "1"])],
)
def test_sizes_around_a_gap_are_reconciled(name, paths):
    model, x = get(name)
    edit.drop(model, paths)
    assert model(x).shape == (2, 4)
    assert_sound(model, x)


def test_the_layer_before_gives_way_if_the_one_after_cannot():
    model, x = get("attention")
    edit.drop(model, "out")
    assert model(x).shape == (2, 5, 4)
    assert_sound(model, x)


@pytest.mark.parametrize("path", ["blocks.0.norm", "blocks.0.second", "blocks.0.first"])
def test_in_place_steps_do_not_overwrite_what_now_reaches_them(path):
    model, x = get("resnet", "original")
    edit.drop(model, path)
    assert_sound(model, x)


@pytest.mark.parametrize("part", ["norm1", "dropout", "self_attn"])
def test_parts_of_a_stock_transformer_go(part):
    model, x = get("vision")
    edit.drop(model, f"encoder.layers.0.{part}")
    assert_sound(model, x)


def test_what_cannot_be_dropped():
    model, _ = get("language")
    with refused(model, "none of its inputs can replace"):
        edit.drop(model, "stem")
    model, _ = get("vision")
    with refused(model, "uses `encoder.layers.0.self_attn.out_proj.weight` itself"):
        edit.drop(model, "encoder.layers.0.self_attn.out_proj")
    model, _ = get("cnn")
    with refused(model, "no longer run"):
        edit.drop(model, "6")


@pytest.mark.parametrize("origin", ORIGINS)
@pytest.mark.parametrize(
    ("name", "path"), [("resnet", "stem"), ("resnet", "blocks.1"), ("language", "blocks.0")]
)
def test_insert_after(name, path, origin):
    model, x = get(name, origin)
    expected = with_hook(model, path, lambda _, args, result: result.tanh())
    edit.insert(model, new := nn.Tanh(), after=path)
    assert new in model.modules()
    assert_same_outputs(model, expected, x)
    assert_sound(model, x)


@pytest.mark.parametrize("path", ["head", "blocks.1.shortcut", "blocks.0"])
def test_insert_before_changes_only_that_modules_input(path):
    model, x = get("resnet")
    expected = copy.deepcopy(model)
    expected.get_submodule(path).register_forward_pre_hook(lambda _, args: args[0].tanh())
    edit.insert(model, nn.Tanh(), before=path)
    assert_same_outputs(model, expected, x)
    assert_sound(model, x)


def test_an_inserted_block_gets_its_neighbours_other_arguments():
    model, x = get("language")
    expected = copy.deepcopy(model)
    expected.blocks.insert(1, expected.blocks[2])
    edit.insert(model, copy.deepcopy(model.blocks[2]), after="blocks.0")
    assert len(model.blocks) == 4
    assert_same_outputs(model, expected, x)
    assert_sound(model, x)


@pytest.mark.parametrize(("make", "path"), [(lambda: conv(6, 9), "5"), (lambda: nn.AvgPool2d(2), "0")])
def test_later_layers_follow_an_inserted_one(make, path):
    model, x = get("cnn")
    edit.insert(model, make(), after=path)
    assert model(x).shape == (2, 4)
    assert_sound(model, x)


def test_an_inserted_module_takes_the_type_and_mode_of_its_place():
    model, x = get("resnet")
    edit.insert(
        model.double().train(), nn.BatchNorm2d(8).eval(), after="stem", name="norm", example=x.double()
    )
    assert model.norm.training
    assert model(x.double()).dtype == model.norm.weight.dtype == torch.float64


class Halving(nn.Module):
    def forward(self, x):
        return x.mul_(0.5)


@pytest.mark.parametrize("make", [lambda: nn.SiLU(inplace=True), Halving])
def test_an_in_place_module_leaves_what_others_read(make):
    model, x = get("resnet")
    expected = copy.deepcopy(model)
    expected.blocks[1].first.register_forward_pre_hook(lambda _, args: make()(args[0].clone()))
    edit.insert(model, make(), before="blocks.1.first")
    assert_same_outputs(model, expected, x)
    assert_sound(model, x)


def test_a_fused_layer_can_be_taken_apart():
    model, x = get("mlp", "torch")
    edit.insert(model, nn.Dropout(), after="0.layer")
    edit.drop(model, "0.activation")
    edit.cut(model, end="2.activation")
    edit.fuse(model)
    assert_sound(model, x)


def test_what_cannot_be_inserted():
    model, _ = get("resnet")
    with refused(model, r"Give one that takes \(2, 8, 8, 8\)"):
        edit.insert(model, conv(5, 8), after="stem")
    with refused(model, "either `after=` or `before=`"):
        edit.insert(model, nn.ReLU())
    with refused(model, "'head' is taken"):
        edit.insert(model, nn.ReLU(), after="stem", name="head")
    with refused(model, "is no module"):
        edit.insert(model, torch.relu, after="stem")


@pytest.mark.parametrize("origin", ORIGINS)
def test_replace_by_type(origin):
    model, x = get("resnet", origin)
    expected, _ = get("resnet", "original")
    for block in expected.blocks:
        block.relu = nn.Sigmoid()
    edit.replace(model, nn.ReLU, nn.Sigmoid())
    assert_same_outputs(model, expected, x)
    assert_sound(model, x)


def test_replace_with_a_function_of_the_old_module():
    model, x = get("resnet")
    edit.replace(model, nn.BatchNorm2d, lambda old: nn.GroupNorm(2, old.num_features))
    assert [type(block.norm) for block in model.blocks] == [nn.GroupNorm] * 3
    assert_sound(model, x)


@pytest.mark.parametrize("path", ["blocks.0.norm", "blocks.0.second"])
def test_a_replacement_keeps_the_result_that_its_gradient_needs(path):
    model, x = get("resnet", "original")
    edit.replace(model, path, lambda old: nn.Sequential(old, nn.Sigmoid()))
    assert_sound(model, x)


def test_later_layers_follow_a_replacement():
    model, x = get("resnet")
    edit.replace(model, "blocks.0.first", conv(8, 10))
    assert model.blocks[0].norm.num_features == model.blocks[0].second.in_channels == 10
    assert_sound(model, x)


def test_a_new_first_layer_may_take_other_channels():
    model, x = get("resnet")
    edit.replace(model, "stem", conv(1, 8))
    assert_sound(model, x[:, :1])


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_a_stock_transformer_calls_its_new_part_without_gradients_too():
    model, x = get("vision")
    edit.replace(model, "encoder.layers.0.linear1", Doubled(16, 20))
    with_gradients = model(x)
    with torch.no_grad():
        torch.testing.assert_close(model(x), with_gradients)
    assert_sound(model, x)


def test_what_cannot_be_replaced():
    model, _ = get("resnet")
    with refused(model, "The model has none"):
        edit.replace(model, nn.LSTM, nn.Identity())
    with refused(model, "Give an instance"):
        edit.replace(model, nn.ReLU, nn.GELU)
    with refused(model, "(?s)does not take what arrives"):
        edit.replace(model, "head", nn.Linear(5, 4))
    edit.tap(model, "blocks.0.first")
    with refused(model, "gives 2 tensors, and the new one only 1"):
        edit.replace(model, "blocks.0", nn.Identity())
