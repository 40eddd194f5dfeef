"""`replace_head` changes the classes and nothing else, or refuses."""

from collections import Counter
from functools import partial

import onnx
import pytest
import torch
from torch import nn

import roundtrip
from roundtrip import edit
from tests.edit.class_models import TRAPS, Classifier, Retina, TopYolo, drawn, judge
from tests.edit.detectors import DETECTORS, YoloV5
from tests.edit.files import ran
from tests.edit.judging import assert_sound, refused, run
from tests.edit.zoo import torch_file, vectors

SHAPE = (1, 3, 32, 64)


def sized(style, **options):
    return partial(style, height=32, width=64, **options)


@pytest.mark.parametrize(
    ("dynamo", "seeds"),
    [
        (False, range(20)),
        (True, range(3)),
        pytest.param(False, range(1000, 1400), marks=pytest.mark.slow),
        pytest.param(True, range(2000, 2100), marks=pytest.mark.slow),
    ],
)
def test_drawn_models_are_equal_or_refused(dynamo, seeds, record_property):
    counts = Counter()
    for seed in seeds:
        torch.manual_seed(seed)
        try:
            counts["refused" if judge(*drawn(seed, dynamo)) is None else "equal"] += 1
        except Exception as error:
            error.add_note(f"seed {seed}: {drawn(seed, dynamo)}")
            raise
    record_property("counts", dict(counts))
    assert counts["equal"] >= 0.9 * len(seeds), counts


@pytest.mark.parametrize(("origin", "keep"), [(17, []), ("ours", [79, 2]), ("original", [5, 0, 1])])
@pytest.mark.parametrize("style", DETECTORS)
def test_detectors_go_from_80_classes_to_3(style, origin, keep):
    model = judge(sized(DETECTORS[style]), 80, 3, keep, SHAPE, origin)
    assert model is not None
    if origin == 17:
        assert_sound(model, torch.randn(SHAPE))


@pytest.mark.parametrize("style", ["yolov5", "yolov8", "yolox"])
@pytest.mark.parametrize("count", [1, 4])
def test_classes_as_many_as_an_objectness_or_a_box(style, count):
    assert judge(sized(DETECTORS[style]), count, 3, [0], SHAPE, 17) is not None


def test_indices_over_all_classes_are_divided_by_the_new_count():
    assert judge(sized(TopYolo), 7, 3, [6], SHAPE, 17) is not None


@pytest.mark.parametrize("ending", TRAPS)
def test_numbers_that_may_come_from_the_count_are_refused(ending):
    assert judge(partial(Classifier, kind="vector", ending=ending), 6, 4, [], SHAPE, 17) is None


class InPlace(YoloV5):
    def forward(self, images):
        y = self.raw(images).sigmoid().clone()
        y[..., 0:2] = (y[..., 0:2] * 2 + self.grid[0]) * 8
        y[..., 2:4] = (y[..., 2:4] * 2) ** 2 * self.anchor_grid[0]
        return y.reshape(1, -1, self.classes + 5)

    def raw(self, images):
        return self.m[0](self.backbone(images)[0]).view(1, 3, self.classes + 5, 4, 8).permute(0, 1, 3, 4, 2)


class Undecoded(InPlace):
    forward = InPlace.raw


def test_boxes_that_are_decoded_in_place():
    assert judge(sized(InPlace), 7, 3, [6], SHAPE, "original") is not None


class Filtered(YoloV5):
    def forward(self, images):
        rows = super().forward(images)[0]
        return rows[rows[:, 4] > 0.4]


@pytest.mark.parametrize("origin", [17, "original"])
def test_predictions_that_are_filtered_by_their_objectness(origin):
    assert judge(sized(Filtered), 7, 3, [6], SHAPE, origin) is not None


def test_classes_that_nothing_shows_have_to_be_named():
    model = roundtrip.load(torch_file(Undecoded(7, 32, 64), torch.randn(SHAPE), dynamic=False))
    with refused(model, r"(?s)3 x 12.*classes=range\(5, 12\)"):
        edit.replace_head(model, 3)
    with refused(model, "has 12 entries"):
        edit.replace_head(model, 3, classes=range(5, 85))
    assert judge(sized(Undecoded), 7, 3, [6], SHAPE, 17, classes=range(5, 12)) is not None


def test_names_in_the_metadata_show_the_classes():
    proto = onnx.load_from_string(torch_file(Undecoded(2, 32, 64), x := torch.randn(SHAPE), dynamic=False))
    proto.metadata_props.add(key="names", value="{0: 'cat', 1: 'dog'}")
    model = roundtrip.load(proto)
    before = model(x)
    assert "classes: 2 -> 1, and the 5 other entries" in str(edit.replace_head(model, keep=[1]))
    torch.testing.assert_close(model(x), before[..., [0, 1, 2, 3, 4, 6]])


def test_four_raw_classes_and_a_raw_box_need_a_choice():
    make = sized(Retina, anchors=2, ending="raw")
    assert judge(make, 4, 3, [], SHAPE, 17) is None
    assert judge(make, 4, 3, [], SHAPE, 17, head="heads.0") is not None


@pytest.mark.parametrize(("style", "path"), [("yolov5", "m.0"), ("ssd", "classification_headers.0")])
def test_other_edits_do_not_guess_how_to_share_out_a_prediction(style, path):
    model, x = DETECTORS[style](7, 32, 64).eval(), torch.randn(SHAPE)
    with refused(model, "(?s)nothing tells.*`keep=`.*`replace_head`"):
        edit.resize(model, path, 24, example=x)
    with refused(model, "nothing tells"):
        edit.replace(model, path, nn.Conv2d(6, 24, 1), example=x)
    with refused(model, "several levels"):
        edit.replace_head(model, nn.Conv2d(6, 24, 1), example=x)


class Areas(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(6, 12), nn.Linear(8, 2)

    def forward(self, x):
        sides, features = self.stem(x).split([4, 8], 1)
        return self.head(features), sides.prod(1)


def test_only_runs_that_a_layer_reads_are_pruned():
    model, x = Areas(), vectors(2)
    areas = model(x)[1]
    edit.prune(model, 0.5, example=x)
    edit.resize(model, "stem", 7)
    assert model.head.in_features == 3
    torch.testing.assert_close(model(x)[1], areas)


class Gaussian(nn.Linear):
    def forward(self, x):
        return super().forward(x).chunk(2, 1)


def test_chunks_stay_equal():
    model, x = nn.Sequential(Gaussian(6, 8)), vectors(2)
    with refused(model, "Try 4 or 6"):
        edit.resize(model, "0", 5, example=x)
    edit.resize(model, "0", 6, example=x)
    assert [y.shape[1] for y in model(x)] == [3, 3]


def written(opset, text, **shapes):
    proto = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {text}')
    for name, shape in shapes.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(torch.randn(shape).numpy(), name))
    return proto


@pytest.mark.parametrize(
    "names", [[], ["/model/wte/Gather", "/model/Tanh", "Transpose_9", "/lm_head/MatMul"]]
)
def test_a_head_tied_through_a_transpose(names):
    body = "e = Gather(table, ids) h = Tanh(e) w = Transpose<perm = [1, 0]>(table) y = MatMul(h, w)"
    proto = written(14, f"g(int64[b, t] ids) => (float[b, t, 11] y) {{ {body} }}", table=(11, 6))
    for node, name in zip(proto.graph.node, names):
        node.name = name
    model, ids = roundtrip.load(proto), torch.randint(11, (2, 5))
    [table] = model.parameters()
    edit.replace_head(model, 3, keep=[9, 4])
    assert {p.shape for p in model.parameters() if p is not table} == {(3, 6)}
    torch.testing.assert_close(model(ids)[..., :2], ran(proto, {"ids": ids})["y"][..., [9, 4]])
    assert [node.op_type for node in roundtrip.to_onnx(model).graph.node].count("Transpose") < 2
    assert_sound(model, ids)


@pytest.mark.parametrize("size", [(1, 1), (3, 2)])
def test_a_head_before_a_softmax_over_several_axes(size):
    sides = "{}, {}".format(*size)
    text = f"g(float[n, 3, {sides}] x) => (float[n, 5, {sides}] y) {{ c = Conv(x, w) y = Softmax(c) }}"
    model, x = roundtrip.load(written(9, text, w=(5, 3, 1, 1))), torch.randn(2, 3, *size)
    edit.replace_head(model, 3)
    [weight], [y] = model.parameters(), run(model, x)
    torch.testing.assert_close(y.flatten(1), torch.conv2d(x, weight).flatten(1).softmax(1))
    assert_sound(model, x)
