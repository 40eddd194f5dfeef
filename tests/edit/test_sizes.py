"""`set_shapes` on other axes than the batch: equal to the model built at the new sizes, or refused."""

import json
import re
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import roundtrip
from roundtrip import edit
from roundtrip.errors import CallError
from tests.edit import sized
from tests.edit.detectors import DETECTORS
from tests.edit.judging import assert_sound, refused
from tests.edit.sized import AMBIGUOUS, Formula, exported, is_equal, linear, verdict
from tests.edit.zoo import varied

DYNAMO = pytest.param("dynamo", marks=pytest.mark.slow)
EXPORTERS = ["ours", "torchscript", DYNAMO]
SHORT, LONG, DYNAMIC = (1, 10, 12), (1, 20, 12), (1, "length", 12)


def after_layer(function):
    return Formula(lambda m, x: function(m.layer(x)), layer=linear()).eval()


@pytest.mark.parametrize(
    ("exporter", "seeds"),
    [
        ("ours", range(20)),
        ("torchscript", range(30)),
        ("dynamo", range(3, 6)),
        *(pytest.param(name, range(100, 250), marks=pytest.mark.slow) for name in sized.EXPORTERS),
    ],
)
def test_drawn_models_are_equal_or_refused(exporter, seeds):
    counts = Counter()
    for seed in seeds:
        parts, old, new, before, after, wish = sized.drawn(seed)
        found = verdict(exported(old, torch.randn(before), exporter), new, torch.randn(after), wish)
        assert found != "wrong", (seed, parts)
        counts[found] += 1
    assert counts["equal"] >= 0.9 * len(seeds), counts


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_our_files_know_a_size_from_a_number(name):
    for original in map(after_layer, AMBIGUOUS[name]):
        model = exported(original, torch.randn(SHORT), "ours")
        assert verdict(model, original, torch.randn(LONG), LONG) == "equal"
        assert verdict(model, original, torch.randn(SHORT), DYNAMIC) == "equal"


@pytest.mark.parametrize("exporter", ["torchscript", DYNAMO])
@pytest.mark.parametrize("wish", [LONG, DYNAMIC])
@pytest.mark.parametrize("name", AMBIGUOUS)
def test_other_files_leave_it_to_the_user(name, wish, exporter):
    choices = {"middle": ("scale", "keep"), "halves": ("inner", "outer")}.get(name, ("follow", "keep"))
    for function, choice in zip(AMBIGUOUS[name], choices):
        model = exported(original := after_layer(function), torch.randn(SHORT), exporter)
        with refused(model, "may have come from a size") as caught:
            edit.set_shapes(model, [wish])
        assert not re.search(r"(?<![.\d])\d{3}", str(caught.value))
        assert verdict(model, original, torch.randn(LONG), wish, decide=choice) == "equal"


def test_numbers_are_decided_one_by_one():
    original = after_layer(lambda x: x.sum(1) / x.size(1) + x[:, 9])
    model = exported(original, torch.randn(SHORT), "torchscript")
    with refused(model, '"index 9 of 10": "keep" \\(9\\) or "follow" \\(19\\)'):
        edit.set_shapes(model, [LONG], decide={"div 10": "follow"})
    with refused(model, "not ambiguous"):
        edit.set_shapes(model, [LONG], decide={"div 11": "follow"})
    with refused(model, "Choose `keep` or `follow`"):
        edit.set_shapes(model, [LONG], decide={"div 10": "yes"})
    edit.set_shapes(model, [DYNAMIC], decide={"div 10": "follow", "index 9 of 10": "keep"})
    x = torch.randn(LONG)
    assert is_equal(model, original, x)
    assert_sound(model, x)


def test_a_file_of_an_earlier_release_is_not_trusted():
    proto = roundtrip.to_onnx(after_layer(lambda x: x.sum(1) / 10), shapes=[SHORT])
    entry = next(entry for entry in proto.metadata_props if entry.key == "roundtrip.provenance")
    entry.value = json.dumps(
        {key: item for key, item in json.loads(entry.value).items() if key != "keeps_sizes"}
    )
    for model in (roundtrip.load(proto), roundtrip.load(roundtrip.to_onnx(roundtrip.load(proto)))):
        with refused(model, "div 10"):
            edit.set_shapes(model, [DYNAMIC])


def test_an_edit_that_folds_sizes_ends_the_trust():
    original = Formula(lambda m, x: m.head(x.sum(1) / x.size(1)).view(-1, 5), head=linear(made=5)).eval()
    model = exported(original, torch.randn(SHORT), "ours")
    edit.replace_head(model, 3)
    with refused(model, "div 10"):
        edit.set_shapes(model, [DYNAMIC])


def test_the_graph_has_no_arithmetic_on_fixed_sizes():
    proto = roundtrip.to_onnx(lambda x: x[:, len(x[0]) - 1] / x.size(1), shapes=[SHORT])
    assert [node.op_type for node in proto.graph.node if node.op_type != "Constant"] == ["Gather", "Div"]


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize(
    "function", [lambda x: sum(x[:, at] * 0.5**at for at in range(x.size(1))), lambda x: sum(x.unbind(1))]
)
def test_an_unrolled_loop_is_refused(function, exporter):
    model = exported(after_layer(function), torch.randn(SHORT), exporter)
    # At a shorter length, a round that reads past the end may be refused before the loop is recognised.
    for wish, cause in ((LONG, "loop|unbind"), (DYNAMIC, "loop|unbind"), ((1, 6, 12), "loop|made for")):
        with refused(model, cause):
            edit.set_shapes(model, [wish], decide="follow")


def test_a_branch_on_a_fixed_size_holds_where_it_held():
    original = after_layer(lambda x: x.tanh() if x.size(1) > 8 else x.relu())
    model = exported(original, torch.randn(SHORT), "ours")
    with refused(model, "branch or loop on a size"):
        edit.set_shapes(model, [(1, 6, 12)])
    assert verdict(model, original, torch.randn(LONG), LONG) == "equal"


def test_a_layer_that_was_built_for_a_size_is_not_trusted():
    def build(*sizes):
        return nn.Sequential(nn.AvgPool2d(sizes), nn.Flatten())

    model = exported(build(4, 8), torch.randn(1, 3, 4, 8), "ours")
    x = torch.randn(1, 3, 6, 12)
    with refused(model, "pool by 4x8"):
        edit.set_shapes(model, [(1, 3, 6, 12)])
    assert verdict(model, build(6, 12), x, (1, 3, 6, 12), decide="follow") == "equal"


def test_a_minus_one_does_not_merge_rows():
    original = after_layer(lambda x: x.reshape(-1, x.size(1), 3, 4).amax((1, 2)))
    file = sized.torch_file(original, torch.randn(2, 10, 12))
    assert verdict(roundtrip.load(file), original, torch.randn(4, 5, 12), ("batch", 5, 12)) == "equal"


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("style", DETECTORS)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ((32, 64), (64, 32)),
        pytest.param((64, 64), (96, 128), marks=pytest.mark.slow),
        pytest.param((32, 32), (64, 96), marks=pytest.mark.slow),
    ],
)
def test_a_detector_gets_another_resolution(old, new, style, exporter):
    original, expected = varied(DETECTORS[style](3, *old)), DETECTORS[style](3, *new).eval()
    expected.load_state_dict(original.state_dict())
    model = exported(original, torch.rand(1, 3, *old), exporter)
    x = torch.rand(1, 3, *new)
    assert verdict(model, expected, x, (1, 3, *new)) == "equal"
    if exporter != "ours":
        assert_sound(model, x)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_vit_gets_timm_s_own_position_table(exporter):
    timm = pytest.importorskip("timm")
    original = varied(timm.models.VisionTransformer(embed_dim=16, depth=1, num_heads=2, num_classes=5))
    model = exported(original, torch.randn(1, 3, 224, 224), exporter)
    original.set_input_size(img_size=(384, 384))
    x = torch.randn(2, 3, 384, 384)
    assert verdict(model, original, x, ("batch", 3, 384, 384)) == "equal"
    torch.testing.assert_close(model.pos_embed, original.pos_embed)
    assert isinstance(model.pos_embed, nn.Parameter)
    assert_sound(model, x)
    with refused(model, "only be resampled to a fixed size"):
        edit.set_shapes(model, [("batch", 3, "height", "width")])


def test_a_learnt_table_along_a_sequence_is_the_user_s_choice():
    original = Formula(
        lambda m, x: x + m.table[:, : x.size(1)], table=nn.Parameter(torch.randn(SHORT))
    ).eval()
    model = exported(original, torch.randn(SHORT), "torchscript")
    with refused(model, '"interpolate" or "slice"'):
        edit.set_shapes(model, [(1, 6, 12)])
    assert verdict(model, original, torch.randn(1, 6, 12), (1, 6, 12), decide="slice") == "equal"


def test_a_refusal_quotes_the_model_s_sizes():
    original = nn.Sequential(sized.conv(3), nn.Flatten(), linear(12 * 8 * 8)).eval()
    model = exported(original, torch.randn(1, 3, 8, 8), "torchscript")
    with refused(model, r"made for \(1, 768\), and would get \(1, 1536\)"):
        edit.set_shapes(model, [(1, 3, 16, 8)])
    with refused(model, r"made for \(1, 768\)\."):
        edit.set_shapes(model, [(1, 3, "height", 8)])


DEPENDENT = {
    "resize": lambda x: F.interpolate(x, size=(16, 16), mode="bilinear"),
    "sum over area": lambda x: x.sum((2, 3)) / 64,
    "last row": lambda x: x[:, :, 7],
    "crop": lambda x: x[..., 2:6],
    "whole kernel": lambda x: F.avg_pool2d(x, 8),
    "grid": lambda x: x.flatten(2) + torch.arange(64.0),
    "halves": lambda x: torch.mul(*x.split([4, 4], 2)),
    "by width": lambda x: x / 8,
}


@pytest.mark.parametrize("name", DEPENDENT)
def test_a_file_whose_constants_depend_on_its_size_insists_on_it(name):
    original = Formula(lambda m, x: DEPENDENT[name](m.layer(x)), layer=sized.conv(3)).eval()
    model = exported(original, x := torch.randn(1, 3, 8, 8), "torchscript")
    assert is_equal(model, original, x)
    with pytest.raises(CallError, match="fixed at 8"):
        model(torch.randn(1, 3, 16, 16))


def test_a_file_whose_constants_do_not_takes_any_size():
    original = Formula(
        lambda m, x: F.interpolate(m.layer(x)[:, :6, 1:], scale_factor=2.0) * 0.3, layer=sized.conv(3)
    ).eval()
    model = exported(original, torch.randn(1, 3, 8, 8), "torchscript")
    assert is_equal(model, original, torch.randn(2, 3, 16, 12))
