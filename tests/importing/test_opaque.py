"""`load(..., unknown="keep")`."""

import copy

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn
from typer.testing import CliRunner

import roundtrip
from roundtrip import edit
from roundtrip.cli import app
from roundtrip.errors import CallError, EditError, ExportError, RoundtripWarning, UnsupportedError
from roundtrip.importers.registry import RULES
from tests.importing.graphs import parse, session

RANDOM = np.random.default_rng(0)


def weights(**shapes):
    return {name: RANDOM.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def file_of(text, opset=18, **tensors):
    proto = parse(text, opset, **tensors)
    proto.opset_import.extend([helper.make_opsetid("custom", 3), helper.make_opsetid("ai.onnx.ml", 1)])
    for node in proto.graph.node:
        node.name = f"{node.op_type}_{node.output[0]}"
    return proto


def only(proto, operator):
    [node] = [node for node in proto.graph.node if node.op_type == operator]
    return node


def type_of(proto, name):
    graph = proto.graph
    return next((x.type for x in (*graph.value_info, *graph.output) if x.name == name), None)


def sizes_of(proto, name):
    return [dim.dim_value or None for dim in type_of(proto, name).tensor_type.shape.dim]


def saved_again(proto):
    """The new file has the old one's interface, needs the option as that does, and is a fixed point."""
    model = roundtrip.load(proto, unknown="keep")
    again = roundtrip.to_onnx(model)
    assert list(again.graph.input) == list(proto.graph.input)
    assert list(again.graph.output) == list(proto.graph.output)
    onnx.shape_inference.infer_shapes(again, check_type=True, strict_mode=True)
    for file in (proto, again):
        with pytest.raises(UnsupportedError, match='unknown="keep"'):
            roundtrip.load(file)
    back = roundtrip.load(again, unknown="keep")
    assert roundtrip.compare(back, model) == []
    assert roundtrip.to_onnx(back).SerializeToString() == again.SerializeToString()
    return again


def assert_runs_alike(proto, again, **feeds):
    np.testing.assert_equal(*[_rounded(session(file).run(None, feeds)) for file in (proto, again)])


def _rounded(item):
    if isinstance(item, list):
        return list(map(_rounded, item))
    if isinstance(item, dict):
        return {key: round(value, 3) for key, value in item.items()}
    return item.round(3) if item.dtype.kind == "f" else item


def detector():
    return file_of(
        """g (float[batch, 5, 8] x) => (int32[batch, 1] count, float[batch, 100, 4] found) {
            boxes = MatMul(x, wb)
            logits = MatMul(x, ws)
            scores = Sigmoid(logits)
            count, found = EfficientNMS_TRT<iou_threshold=0.45, max_output_boxes=100, plugin_version="1">(
                boxes, scores)
        }""",
        **weights(wb=(8, 4), ws=(8, 3)),
    )


def convolutions(declared=""):
    return file_of(
        f"""g (float[batch, 3, 8, 8] x) => (float[batch, 2] y) {declared} {{
            a = Conv(x, w1)
            b = custom.Warp<gain=2.0>(a, , table)
            c = Relu(b)
            d = Conv(c, w2)
            e = GlobalAveragePool(d)
            f = Flatten(e)
            y = Gemm(f, w3)
        }}""".replace(", ,", ', "",'),
        **weights(w1=(4, 3, 3, 3), table=(4, 4), w2=(6, 4, 3, 3), w3=(6, 2)),
    )


def test_a_plugin_at_the_end_is_saved_as_it_was():
    proto = detector()
    again = saved_again(proto)
    old, new = only(proto, "EfficientNMS_TRT"), only(again, "EfficientNMS_TRT")
    assert (new.name, new.domain, new.attribute) == (old.name, old.domain, old.attribute)


def test_calling_it_names_the_node_and_the_ways_forward():
    with pytest.raises(CallError, match=r"(?s)EfficientNMS_TRT node 'EfficientNMS_TRT_count'.*cut.*imports"):
        roundtrip.load(detector(), unknown="keep")(torch.ones(1, 5, 8))


def test_a_plugin_is_cut_off_and_the_rest_trains():
    proto, x = detector(), torch.randn(2, 5, 8)
    model = roundtrip.load(proto, unknown="keep")
    edit.cut(model, end=["boxes", "Sigmoid_scores"])
    boxes, scores = model.train()(x)
    torch.testing.assert_close(boxes, x @ torch.tensor(numpy_helper.to_array(proto.graph.initializer[0])))
    (boxes.sum() + scores.sum()).backward()
    assert [weight.grad is not None for weight in model.parameters()] == [True, True]
    assert roundtrip.compare(roundtrip.load(roundtrip.to_onnx(model.eval())), model) == []


@pytest.mark.parametrize("declared", ["", "<float[batch, 4, 6, 6] b>"])
def test_an_operator_in_the_middle(declared):
    proto = convolutions(declared)
    again = saved_again(proto)
    node = only(again, "Warp")
    assert node.input[1] == ""
    assert helper.make_opsetid("custom", 3) in again.opset_import
    assert sizes_of(again, node.output[0]) == ([None, 4, 6, 6] if declared else [None] * 4)
    head, tail = (roundtrip.load(proto, unknown="keep") for _ in range(2))
    edit.cut(head, end="a")
    edit.cut(tail, start="b")
    edit.replace_head(tail, 5)
    assert tail(head(torch.ones(2, 3, 8, 8))).shape == (2, 5)


@pytest.mark.parametrize("declared", ["", "<float[batch, 4, 6, 6] b>"])
def test_the_rest_is_edited_around_it(declared):
    model = roundtrip.load(convolutions(declared), unknown="keep")
    edit.replace_head(model, 5)
    edit.append(model, nn.Softmax(-1))
    again = roundtrip.to_onnx(copy.deepcopy(model))
    assert sizes_of(again, "y") == [None, 5]
    first = next(path for path, layer in model.named_modules() if type(layer) is nn.Conv2d)
    with pytest.raises(EditError, match="Warp"):
        edit.resize(model, first, 8)
    with pytest.raises(ExportError, match="another dtype or rank"):
        roundtrip.to_onnx(model.double())


def test_declared_sizes_go_when_the_inputs_change():
    model = roundtrip.load(convolutions("<float[batch, 4, 6, 6] b>"), unknown="keep")
    edit.set_shapes(model, [("batch", 3, 10, 10)])
    again = roundtrip.to_onnx(model)
    assert sizes_of(again, only(again, "Warp").output[0]) == [None] * 4


def test_a_type_that_nothing_shows_is_not_declared():
    proto = file_of(
        """g (float[n, 4] x) => (float[n, 4] y) {
            a = custom.First(x)
            b = Relu(a)
            c = custom.Second(b)
            d = MatMul(c, w)
            y = custom.Third(d)
        }""",
        **weights(w=(4, 4)),
    )
    again = saved_again(proto)
    assert [node.op_type for node in again.graph.node] == [node.op_type for node in proto.graph.node]
    assert type_of(again, only(again, "First").output[0]) is None
    assert type_of(again, only(again, "Second").output[0]) == helper.make_tensor_type_proto(1, None)
    model = roundtrip.load(proto, unknown="keep")
    with pytest.raises(EditError, match="value_info"):
        edit.cut(model, start="b")
    with pytest.raises(ExportError, match="opset=18"):
        roundtrip.to_onnx(model, opset=12)


def test_a_runtime_gives_the_same_through_an_operator_that_only_it_has():
    proto = file_of(
        """g (float[n, 3, 3] x) => (float[n, 6] y) {
            a = MatMul(x, w)
            b = com.microsoft.Inverse(a)
            c = Add(b, x)
            shape = Constant<value_ints=[0, -1]>()
            d = Reshape(c, shape)
            y = Gemm(d, v)
        }""",
        **weights(w=(3, 3), v=(9, 6)),
    )
    assert_runs_alike(proto, saved_again(proto), **weights(x=(2, 3, 3)))


@pytest.mark.parametrize(
    "nodes",
    [
        "s = Shape(a) b = ConstantOfShape(s) c = Add(b, a)",
        "s = Shape(a) t = Concat<axis=0>(s, one) b = Reshape(x, t) c = Squeeze(b, last)",
        "s = Shape(a) c = Expand(x, s)",
        "b = Softmax(a) c = Squeeze(b)",
    ],
)
def test_a_shape_that_only_it_knows(nodes):
    proto = file_of(
        f"""g (float[n, 2, 2] x) => (float[n, 2, 2] y) {{
            a = com.microsoft.Inverse(x) {nodes} y = Add(c, x)
        }}""",
        one=[1],
        last=[-1],
    )
    assert_runs_alike(proto, saved_again(proto), **weights(x=(3, 2, 2)))


def test_a_map_output():
    proto = file_of(
        """g (float[n, 4] x) => (int64[n] label, seq(map(int64, float[])) probabilities) {
            scaled = Abs(x)
            logits = MatMul(scaled, w)
            p = Softmax(logits)
            label = ArgMax<axis=1, keepdims=0>(p)
            probabilities = custom.Zip<keys=[3, 5, 7]>(p)
        }""",
        **weights(w=(4, 3)),
    )
    saved_again(proto)
    model = roundtrip.load(proto, unknown="keep")
    with pytest.raises(EditError, match="a map"):
        edit.append(model, nn.Softmax(-1), inputs=["probabilities"])
    edit.cut(model, start="scaled", end="p")
    assert model(torch.ones(2, 4)).shape == (2, 3)


def test_strings_at_both_ends():
    proto = file_of(
        """g (string[n] text) => (string[n] name) <string[2] names = {"no", "yes"}> {
            ids = ai.onnx.ml.CategoryMapper<cats_strings=["a", "b"], cats_int64s=[1, 2], default_int64=0>(
                text)
            rows = Gather(table, ids)
            logits = MatMul(rows, w)
            best = ArgMax<axis=1, keepdims=0>(logits)
            name = Gather(names, best)
        }""",
        **weights(table=(3, 4), w=(4, 2)),
    )
    assert_runs_alike(proto, saved_again(proto), text=np.array(["a", "c", "b"], object))
    model = roundtrip.load(proto, unknown="keep")
    edit.cut(model, start="ids", end="logits")
    assert model(torch.tensor([1, 2])).shape == (2, 2)


def test_every_kind_of_attribute_and_an_omitted_output(tmp_path):
    body = onnx.parser.parse_graph("body (float[] i) => (float[] o) { t = Mul(i, a) o = Add(t, w) }")
    large = numpy_helper.from_array(weights(t=(40, 40))["t"])
    sparse = helper.make_sparse_tensor(
        numpy_helper.from_array(np.ones(1, np.float32)), numpy_helper.from_array(np.array([2])), [5]
    )
    proto = file_of("g (float[n] x) => (float[n] y) { a = Relu(x) y = All(x) }", **weights(w=(1,)))
    node = only(proto, "All")
    node.output[:] = ["", "y"]
    values = {"body": body, "large": large, "tensors": [large], "sparse": sparse, "bytes": b"\xff\0"}
    values |= {"many": list(range(100)), "nan": float("nan"), "opset": 1, "tp": proto.graph.input[0].type}
    node.attribute.extend(helper.make_attribute(*pair) for pair in values.items())
    node.attribute.append(helper.make_attribute("none", [], attr_type=onnx.AttributeProto.FLOATS))
    again = saved_again(proto)
    new = only(again, "All")
    assert (new.input, new.output) == (["x"], ["", "y"])
    assert [x.SerializeToString() for x in new.attribute[1:]] == [
        x.SerializeToString() for x in node.attribute[1:]
    ]
    first, second = new.attribute[0].g.node
    assert first.input[1] == only(again, "Relu").output[0]
    assert second.input[1] in {tensor.name for tensor in again.graph.initializer}
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, convert_attribute=True)
    assert roundtrip.to_onnx(roundtrip.load(tmp_path / "m.onnx", unknown="keep")) == again


@pytest.mark.parametrize("result", ["float[n, 2, 2] t", "float[] t"])
def test_in_a_branch_and_a_function(result):
    proto = file_of(
        f"""g (float[n, 2, 2] x, bool[1] c) => (float[n, 2, 2] y, float[n, 2, 2] z) {{
            y = If(c) <
                then_branch = yes () => ({result}) {{ t = com.microsoft.Inverse(x) }},
                else_branch = no () => (float[n, 2, 2] e) {{ e = MatMul(x, w) }}>
            z = local.Invert(y)
        }}
        <domain: "local", opset_import: ["": 18, "com.microsoft": 1]>
        Invert (a) => (b) {{ b = com.microsoft.Inverse(a) }}""",
        **weights(w=(2, 2)),
    )
    again = saved_again(proto)
    for taken in (True, False):
        assert_runs_alike(proto, again, c=np.array([taken]), **weights(x=(3, 2, 2)))


def test_a_saved_file_runs_once_there_is_a_rule(monkeypatch):
    again = saved_again(convolutions())
    monkeypatch.setitem(RULES, ("custom", "Warp"), {})

    @roundtrip.imports("Warp", domain="custom")
    def warp(x, omitted, table, *, gain):
        return x * gain

    with pytest.warns(RoundtripWarning, match="now have rules"):
        assert roundtrip.load(again)(torch.ones(1, 3, 8, 8)).shape == (1, 2)


def test_it_can_be_read_and_written_as_source(tmp_path):
    model = roundtrip.load(detector(), unknown="keep")
    roundtrip.to_source(model, tmp_path / "model")
    assert "EfficientNMS_TRT" in "".join(path.read_text() for path in (tmp_path / "model").glob("*.py"))


def test_the_command(tmp_path):
    onnx.save(detector(), old := tmp_path / "old.onnx")
    arguments = ["edit", str(old), str(tmp_path / "new.onnx"), "--end", "scores", "--keep-unknown"]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert roundtrip.load(tmp_path / "new.onnx")(torch.ones(1, 5, 8)).shape == (1, 5, 3)


def test_another_word_is_refused():
    with pytest.raises(UnsupportedError, match='"refuse" or "keep"'):
        roundtrip.load(detector(), unknown="skip")
