"""`prepend`, `append`, `bind` and `interface`: the edited file takes the old one's place."""

import onnx
import peft
import pytest
import torch
from onnx import parser
from torch import nn
from torchvision.ops import nms

import roundtrip
from roundtrip import edit
from tests.edit.files import Layer, Pool, classifier, encoder, exported, names, ran, sentences
from tests.edit.judging import assert_sound, refused, unchanged

PICTURES = torch.arange(3 * 6 * 6 * 3).view(3, 6, 6, 3).mul(37).to(torch.uint8)
X = PICTURES.permute(0, 3, 1, 2) / 255


class Pixels(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1))

    def forward(self, pictures):
        return (pictures.permute(0, 3, 1, 2).float() / 255 - self.mean) / 0.25


def header(proto):
    metadata = {entry.key: entry.value for entry in proto.metadata_props if "roundtrip" not in entry.key}
    return names(proto.graph.input), names(proto.graph.output), proto.opset_import[0].version, metadata


def test_pictures_in_and_probabilities_out_in_two_calls():
    original = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 5)).eval()
    proto = exported(original, {"image": X}, ["scores"], {0: "n"}, opset=13)
    model = roundtrip.load(proto)
    edit.prepend(model, Pixels(), example=PICTURES[:1])
    edit.append(model, nn.Softmax(-1))
    saved = roundtrip.to_onnx(model)
    assert header(saved) == header(proto) == (["image"], ["scores"], 13, {"author": "someone"})
    assert roundtrip.interface(model).inputs[0].shape == ("n", 6, 6, 3)
    expected = original(Pixels()(PICTURES)).softmax(-1)
    torch.testing.assert_close(ran(saved, {"image": PICTURES}), {"scores": expected})
    assert_sound(model, PICTURES)


def test_a_resize_in_front_makes_the_size_dynamic():
    original, proto = classifier()
    model = roundtrip.load(proto)
    edit.prepend(model, resize := nn.Upsample((6, 6), mode="bilinear"), example=torch.rand(1, 3, 9, 7))
    x = torch.rand(2, 3, 11, 12)
    torch.testing.assert_close(ran(roundtrip.to_onnx(model), {"image": x})["scores"], original(resize(x)))


def test_one_input_of_several_from_an_example_of_other_sizes():
    class Padding(nn.Module):
        def forward(self, is_padding):
            return (~is_padding).long()

    (original, proto), inputs = encoder(), sentences(3, 4)
    expected, model = original(**inputs), roundtrip.load(proto)
    inputs["attention_mask"] = inputs["attention_mask"] == 0
    edit.prepend(model, Padding(), inputs="attention_mask", example=inputs["attention_mask"])
    torch.testing.assert_close(ran(roundtrip.to_onnx(model), inputs)["last_hidden_state"], expected)


def test_what_does_not_fit_is_refused():
    model = roundtrip.load(classifier()[1])
    with refused(model, r"gives torch.uint8 \(3, 6, 6, 3\), and `image` is torch.float32 \('n', 3, 6, 6\)"):
        edit.prepend(model, nn.Identity(), example=PICTURES)
    with refused(model, "does not take what arrives"):
        edit.append(model, nn.Linear(4, 2))
    with unchanged(model):
        edit.prepend(model, Pixels(), example=PICTURES, dry_run=True)


@pytest.mark.parametrize("original", [nn.Conv2d(3, 2, 1), nn.Sequential(nn.Conv2d(3, 2, 1))], ids=type)
def test_a_model_that_was_not_loaded(original):
    expected = original(Pixels()(PICTURES)).sigmoid()
    edit.prepend(original, Pixels(), example=PICTURES)
    edit.append(original, nn.Sigmoid())
    assert torch.equal(original(PICTURES), expected)
    assert_sound(original, PICTURES)


def test_a_softmax_comes_off_and_goes_back_under_its_name():
    original, proto = classifier()
    model = roundtrip.load(proto)
    edit.cut(model, end="/Div_output_0")
    nn.functional.cross_entropy(model.train()(X), torch.arange(3)).backward()
    edit.append(model.eval(), nn.Softmax(-1))
    torch.testing.assert_close(ran(roundtrip.to_onnx(model), {"image": X}), {"scores": original(X)})


@pytest.mark.parametrize("where", ["append", "prepend"])
def test_two_loaded_models_join(where):
    first, proto = classifier()
    second = nn.Sequential(nn.Linear(5, 3), nn.Tanh()).eval()
    models = roundtrip.load(proto), roundtrip.load(exported(second, {"p": first(X)}, ["q"], {0: "rows"}))
    model, other = models if where == "append" else models[::-1]
    getattr(edit, where)(model, other)
    name, result = ("image", "scores") if where == "append" else ("p", "q")
    torch.testing.assert_close(ran(roundtrip.to_onnx(model), {name: X}), {result: second(first(X))})
    assert_sound(model, X)


class ShortPool(Pool):
    def forward(self, x, mask):
        return super().forward(x, mask)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: edit.append(model, Pool()),
        lambda model: edit.append(model, ShortPool()),
        lambda model: edit.insert(model, Pool(), after="encoder"),
        lambda model: edit.insert(model, ShortPool(), after="encoder", inputs=["attention_mask"]),
    ],
)
def test_pooling_gets_the_models_own_mask(change):
    original, proto = encoder()
    change(model := roundtrip.load(proto))
    inputs = sentences(3, 6)
    expected = Pool()(original(**inputs), inputs["attention_mask"])
    torch.testing.assert_close(ran(roundtrip.to_onnx(model), inputs), {"last_hidden_state": expected})
    assert_sound(model, inputs)


def test_an_argument_that_could_be_either_mask_is_not_guessed():
    original, proto = encoder()
    with refused(model := roundtrip.load(proto), "Say which"):
        edit.insert(model, ShortPool(), after="encoder")
    inputs = sentences()
    bias, layer = (1.0 - inputs["attention_mask"][:, None]) * -1e4, Layer()
    expected = layer(original(**inputs), bias)
    edit.insert(original, layer, after="encoder", example=inputs)
    torch.testing.assert_close(original(**inputs), expected)


class Detector(nn.Linear):
    def forward(self, x):
        y = super().forward(x).sigmoid()
        return torch.cat([y[:, :2], y[:, :2] + y[:, 2:4]], 1), y[:, 4], y.mean()


class Suppress(nn.Module):
    def forward(self, scores, boxes):
        kept = nms(boxes, scores, 0.5)
        return scores[kept], boxes[kept], kept


def test_suppression_takes_outputs_by_name_and_leaves_the_rest():
    original, x = Detector(3, 5), torch.randn(30, 3) * 4
    model = roundtrip.load(exported(original, {"x": x}, ["boxes", "scores", "mean"], {0: "n"}))
    edit.append(model, Suppress(), output_names=["scores", "boxes", "kept"])
    boxes, scores, mean = original(x)
    expected = dict(zip(["scores", "boxes", "kept"], Suppress()(scores, boxes)), mean=mean)
    torch.testing.assert_close(ran(roundtrip.to_onnx(model), {"x": x}), expected)


BY_RATE = """
<ir_version: 8, opset_import: ["": 16]>
main (float[n, 2] x, int64 sr) => (float[n, 2] y)
<float[2, 2] a = {1, 2, 3, 4}, float[2, 2] b = {5, 6, 7, 9}> {
    high = Constant <value = int64 {16000}> ()
    is_high = Equal(sr, high)
    rate = Cast <to = 1> (sr)
    root = Sqrt(rate)
    z = If(is_high) <
        then_branch = first () => (float[n, 2] p) { p = MatMul(x, a) },
        else_branch = second () => (float[n, 2] q) { q = MatMul(x, b) }
    >
    y = Div(z, root)
}
"""


@pytest.mark.parametrize("rate", [16000, 8000])
def test_binding_folds_a_branch(rate):
    proto, x = parser.parse_model(BY_RATE), torch.randn(3, 2)
    model = roundtrip.load(proto)
    edit.bind(model, sr=rate)
    saved = roundtrip.to_onnx(model)
    assert names(saved.graph.input) == ["x"] and len(list(model.parameters())) == 1
    assert {node.op_type for node in saved.graph.node}.isdisjoint({"If", "Equal", "Sqrt"})
    torch.testing.assert_close(ran(saved, {"x": x}), ran(proto, {"x": x, "sr": torch.tensor(rate)}))
    assert_sound(model, x)


def test_a_number_fills_a_dynamic_input():
    original, proto = encoder()
    model, inputs = roundtrip.load(proto), sentences(3, 7)
    model.spare = nn.Linear(1, 1)
    edit.bind(model, {"token_type_ids": 1})
    expected = original(**inputs | {"token_type_ids": torch.ones(3, 7, dtype=torch.long)})
    del inputs["token_type_ids"]
    torch.testing.assert_close(ran(roundtrip.to_onnx(model), inputs)["last_hidden_state"], expected)
    assert hasattr(model, "spare")
    assert_sound(model, inputs)


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"rate": 1}, "no tensor `rate`.*`x` or `sr`"),
        ({"sr": 0.5}, "cannot hold 0.5"),
        ({"sr": [1, 2]}, r"has the shape \(\)"),
        ({"sr": "fast"}, "no tensor or number"),
        ({"x": 0}, "dynamic, and no other input has it"),
        ({"x": 0, "sr": 1}, "no input left"),
    ],
)
def test_what_cannot_be_bound(values, reason):
    with refused(model := roundtrip.load(parser.parse_model(BY_RATE)), reason):
        edit.bind(model, **values)


EDITS = {
    "head": lambda model: edit.replace_head(model, 5),
    "drop": lambda model: edit.drop(model, "blocks.0"),
    "insert": lambda model: edit.insert(model, nn.Dropout(), before="head"),
    "prune": lambda model: edit.prune(model, 0.25),
    "freeze": lambda model: edit.freeze(model, up_to="stem"),
    "unfuse": edit.unfuse,
    "append": lambda model: edit.append(model, nn.Tanh()),
    "prepend": lambda model: edit.prepend(model, nn.Tanh()),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_keeps_the_interface(name):
    model = roundtrip.load(classifier()[1])
    before = roundtrip.interface(model)
    assert (names(before.outputs), before.opset, before.metadata) == (["scores"], 17, {"author": "someone"})
    EDITS[name](model)
    assert roundtrip.interface(model) == before


WRAPPERS = {
    "Sequential": lambda model: nn.Sequential(model, nn.Tanh()),
    "peft": lambda model: peft.get_peft_model(model, peft.LoraConfig(target_modules=["head"])),
}


@pytest.mark.parametrize("example", [None, X], ids=["no example", "example"])
@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapper_keeps_the_interface(kind, example):
    proto = classifier()[1]
    model = roundtrip.load(proto)
    before, wrapper = roundtrip.interface(model), WRAPPERS[kind](model)
    saved = roundtrip.to_onnx(wrapper, example)
    assert roundtrip.interface(wrapper) == roundtrip.interface(roundtrip.load(saved)) == before
    assert header(saved) == header(proto)
    torch.testing.assert_close(ran(saved, {"image": X})["scores"], wrapper.eval()(X))


def test_a_wrappers_names_follow_the_data():
    class Swapping(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, b, a):
            total, difference = self.inner(a, b * 2)
            return difference, total * difference, total + 1

    text = '<ir_version: 8, opset_import: ["": 16]> g (float[n] p, float[n] q) => (float[n] s, float[n] d)'
    inner = roundtrip.load(parser.parse_model(text + "{ s = Add(p, q) d = Sub(p, q) }"))
    saved = roundtrip.to_onnx(Swapping(inner), (torch.ones(3), torch.ones(3)))
    assert header(saved)[:2] == (["q", "p"], ["d", "output_1", "s"])
    onnx.checker.check_model(saved, full_check=True)
