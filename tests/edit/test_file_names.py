"""Edits at a file's own tensors and nodes. onnxruntime says what each name stands for."""

import copy
import pickle

import pytest
import torch
from onnx import parser
from torch import nn

import roundtrip
from roundtrip import edit
from tests.edit.files import Classifier, classifier, encoder, every_tensor, names, ran, sentences
from tests.edit.judging import assert_sound, attempt, refused

X = torch.linspace(0, 1, 3 * 3 * 36).view(3, 3, 6, 6).sin()


def ours():
    model = Classifier().eval()
    return model, roundtrip.to_onnx(model, X, input_names=["image"], shapes=[("n", 3, 6, 6)])


FILES = {"dynamo=False": classifier, "dynamo=True": lambda: classifier(dynamo=True), "ours": ours}


def computed(proto):
    return [node for node in proto.graph.node if node.op_type != "Constant"]


@pytest.fixture(scope="module", params=FILES)
def proto(request):
    torch.manual_seed(0)
    return FILES[request.param]()[1]


def test_every_tensor_can_be_tapped(proto):
    expected, model = every_tensor(proto, {"image": X}), roundtrip.load(proto)
    inner = [node.output[0] for node in computed(proto)[:-1]]
    edit.tap(model, inner)
    found = ran(roundtrip.to_onnx(model), {"image": X})
    assert list(found)[1:] == inner
    torch.testing.assert_close(found, {name: expected[name] for name in found})


def test_a_name_is_right_or_refused_where_layers_are_recognised():
    _, proto = encoder()
    inputs = sentences(3, 4)
    expected, model, cuts = every_tensor(proto, inputs), roundtrip.load(proto), 0
    for node in computed(proto):
        part = copy.deepcopy(model)
        if attempt(part, lambda m, end=node.name: edit.cut(m, end=end)):
            found = part(*(inputs[name] for name in names(roundtrip.interface(part).inputs)))
            torch.testing.assert_close(found, expected[node.output[0]])
            cuts += 1
    assert cuts >= 9


def test_cut_between_a_node_and_a_tensor(proto):
    expected, model = every_tensor(proto, {"image": X}), roundtrip.load(proto)
    start = [node for node in computed(proto) if node.op_type == "Conv"][2]
    end = computed(proto)[-1].input[0]
    edit.cut(model, start=start.name, end=end)
    found = roundtrip.interface(model)
    assert (names(found.inputs), names(found.outputs)) == ([start.input[0]], [end])
    torch.testing.assert_close(model(expected[start.input[0]]), expected[end])
    assert len(list(model.parameters())) == 4
    assert_sound(model, expected[start.input[0]])


@pytest.mark.parametrize("side", ["after", "before"])
def test_insert_between_two_plain_calls(proto, side):
    expected, model = every_tensor(proto, {"image": X}), roundtrip.load(proto)
    softmax = computed(proto)[-1]
    place = {"after": softmax.input[0], "before": softmax.name}[side]
    edit.insert(model, nn.Tanh(), name="squash", **{side: place})
    torch.testing.assert_close(model(X), expected[softmax.input[0]].tanh().softmax(-1))
    assert_sound(model, X)


def test_before_a_node_changes_only_what_that_node_reads():
    original, proto = classifier()
    model = roundtrip.load(proto)
    edit.insert(model, nn.Sigmoid(), before="/blocks.1/Conv")
    original.blocks[1] = nn.Sequential(nn.Sigmoid(), original.blocks[1])
    torch.testing.assert_close(model(X), original(X))


def test_names_outlive_edits_and_copies():
    original, proto = classifier()
    model = roundtrip.load(proto)
    edit.insert(model, nn.Sequential(nn.Tanh(), nn.Dropout()), after="/Add")
    edit.unfuse(model)
    edit.replace_head(model, 3)
    model = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    edit.tap(model, ["/Add_output_0", "/Add_1_output_0", "/Div"])
    scores, first, second, logits = model(X)
    torch.testing.assert_close(first, every_tensor(proto, {"image": X})["/Add_output_0"])
    torch.testing.assert_close(second, first.tanh() + original.blocks[1](first.tanh()).tanh() / 2)
    torch.testing.assert_close(logits.softmax(-1), scores)


def test_a_name_whose_layer_has_gone_is_not_given_to_the_next():
    model = roundtrip.load(classifier()[1])
    edit.drop(model, "blocks.0")
    with refused(model, "has gone with an edit"):
        edit.tap(model, "/blocks.0/Conv_output_0")


def test_an_unknown_name_gets_the_nearest():
    with refused(model := roundtrip.load(classifier()[1]), "no module `/Dev`, nor a tensor.*`/Div`"):
        edit.cut(model, end="/Dev")


def test_names_after_a_generated_activation_and_in_a_layer_that_is_called_twice():
    text = """<ir_version: 8, opset_import: ["": 16]> g (float[n, 2] x) => (float[n, 2] y)
    <float[2, 2] w = {1, 2, 3, 4}> {
        a = MatMul(x, w)  b = HardSigmoid <alpha = 0.2> (a)  c = Mul(a, b)  d = MatMul(c, w)  y = Neg(d)
    }"""
    proto, x = parser.parse_model(text), torch.randn(3, 2)
    edit.tap(model := roundtrip.load(proto), list("abcd"))
    torch.testing.assert_close(dict(zip("yabcd", model(x))), every_tensor(proto, {"x": x}))
