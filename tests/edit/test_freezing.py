import copy

import pytest
import torch

import roundtrip
from roundtrip import edit
from tests.edit.judging import assert_sound
from tests.edit.zoo import get


def moved_by_training(model, x):
    """The modules whose weights or statistics a step changes."""
    before = copy.deepcopy(model.state_dict())
    model.train()(x).square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1).step()
    model.zero_grad()
    moved = [name for name, tensor in model.state_dict().items() if not torch.equal(tensor, before[name])]
    return {name.rpartition(".")[0] for name in moved}


@pytest.mark.parametrize("origin", ["original", "ours"])
def test_frozen_parts_stay_through_training_saving_and_copying(origin):
    model, x = get("resnet", origin)
    everything = moved_by_training(model, x)
    edit.freeze(model, ["stem", "blocks.1"])
    expected = {path for path in everything if not path.startswith(("stem", "blocks.1"))}
    assert_sound(model.eval(), x)
    for clone in (roundtrip.load(roundtrip.to_onnx(model)), copy.deepcopy(model), model):
        assert moved_by_training(clone, x) == expected
        edit.unfreeze(clone)
        assert moved_by_training(clone, x) == everything


def test_up_to_follows_the_order_of_running():
    model, x = get("resnet")
    edit.freeze(model, up_to="blocks.2.norm")
    assert moved_by_training(model, x) == {"blocks.2.second", "head"}
    edit.unfreeze(model, up_to="stem")
    assert moved_by_training(model, x) == {"stem", "blocks.2.second", "head"}


def test_up_to_includes_loose_parameters():
    model, x = get("vision", "torch")
    edit.freeze(model, up_to="encoder")
    assert moved_by_training(model, x) == {"head"}


def test_frozen_parts_stay_so_through_other_edits():
    model, x = get("resnet")
    edit.freeze(model)
    model = roundtrip.load(roundtrip.to_onnx(model))
    edit.drop(model, "blocks.0")
    edit.prune(model, 0.3)
    edit.replace_head(model, 3)
    assert_sound(model, x)
    assert moved_by_training(model, x) == {"head"}
