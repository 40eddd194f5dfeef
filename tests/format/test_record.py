"""A record that is newer, damaged or stale never overrides the nodes, and the user is told."""

import base64
import json
import zlib

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from onnxruntime import quantization
from torch import nn

import roundtrip
from roundtrip import RoundtripWarning, limits
from roundtrip.onnx.record.digest import DIGEST_KEY, RECORD_KEY, digest, inline_data
from roundtrip.onnx.runtime import Runtime
from roundtrip.testing import assert_roundtrip

X = torch.linspace(-2, 2, 96).view(2, 3, 4, 4).sin()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.LeakyReLU(0.25))
        self.mix, self.head = nn.Linear(16, 6), nn.Linear(6, 2)

    def forward(self, x):
        x = self.mix(self.stem(x).flatten(2)) * 1.5
        return self.head(x.mean(1))


@pytest.fixture
def proto():
    return roundtrip.to_onnx(Net(), X, shapes=[("batch", 3, 4, 4)], opset=17)


def entry(proto, key):
    return next(entry for entry in proto.metadata_props if entry.key == key)


def rewrite(proto, change, sign=True):
    """Change the record as another version would have written it: with a digest that fits."""
    record = json.loads(entry(proto, RECORD_KEY).value)
    weights = set(record["tensors"])
    entry(proto, RECORD_KEY).value = text = json.dumps(change(record) or record)
    if sign:
        entry(proto, DIGEST_KEY).value = digest(proto, text, weights, inline_data)


def scale(tensor, factor):
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * np.float32(factor), tensor.name))


def assert_follows_nodes(model, proto, x=X):
    torch.testing.assert_close(model(x), Runtime(proto)([x])[0], atol=1e-5, rtol=1e-4)


def assert_falls_back(proto, reason, x=X):
    with pytest.warns(RoundtripWarning, match=f"{reason}.*rebuilt from its nodes"):
        model = roundtrip.load(proto)
    assert_follows_nodes(model, proto, x)
    # The stale record is not handed on.
    assert_follows_nodes(roundtrip.load(roundtrip.to_onnx(model)), proto, x)


@pytest.mark.parametrize("level", ["BASIC", "EXTENDED"])
def test_after_the_optimiser(proto, level, tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
    options.optimized_model_filepath = str(tmp_path / "out.onnx")
    onnxruntime.InferenceSession(proto.SerializeToString(), options)
    assert_falls_back(onnx.load(tmp_path / "out.onnx"), "does not match its graph")


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([{"x": X.numpy()}])

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_after_the_quantiser(proto, kind, tmp_path):
    paths = tmp_path / "in.onnx", tmp_path / "out.onnx"
    onnx.save(proto, paths[0])
    if kind == "dynamic":
        quantization.quantize_dynamic(*paths, op_types_to_quantize=["MatMul"], reduce_range=True)
    else:
        quantization.quantize_static(*paths, Calibration(), reduce_range=True)
    assert_falls_back(onnx.load(paths[1]), "does not match its graph")


@pytest.mark.parametrize("opset", [18, 21])
def test_after_the_version_converter(proto, opset):
    assert_falls_back(onnx.version_converter.convert_version(proto, opset), "does not match its graph")


def node(proto, operator):
    return next(node for node in proto.graph.node if node.op_type == operator)


def swap_statistics(proto):
    inputs = node(proto, "BatchNormalization").input
    inputs[1], inputs[2] = inputs[2], inputs[1]


def take_earlier_output(proto):
    proto.graph.output[0].CopyFrom(onnx.ValueInfoProto(name=node(proto, "Mul").output[0]))


HAND_EDITS = {
    "operator": lambda p: setattr(node(p, "Mul"), "op_type", "Add"),
    "attribute": lambda p: setattr(node(p, "LeakyRelu").attribute[0], "f", 0.26),
    "new attribute": lambda p: node(p, "Gemm").attribute.append(onnx.helper.make_attribute("alpha", 2.0)),
    "constant": lambda p: scale(next(t for t in p.graph.initializer if t.name in node(p, "Mul").input), 2),
    "wiring": swap_statistics,
    "output": take_earlier_output,
    "input size": lambda p: setattr(p.graph.input[0].type.tensor_type.shape.dim[0], "dim_value", 2),
    "opset": lambda p: setattr(p.opset_import[0], "version", 16),
}


@pytest.mark.parametrize("edit", HAND_EDITS)
def test_after_an_edit_by_hand(proto, edit):
    HAND_EDITS[edit](proto)
    assert_falls_back(proto, "does not match its graph")


def test_after_an_edit_inside_a_branch():
    def choose(x):
        return torch.cond(x.sum() > -99, lambda x: x.sin(), lambda x: x.cos(), (x,))

    proto = roundtrip.to_onnx(choose, X)
    branch = onnx.helper.get_node_attr_value(node(proto, "If"), "then_branch")
    next(inner for inner in branch.node if inner.op_type == "Sin").op_type = "Tanh"
    assert_falls_back(proto, "does not match its graph")


def test_changed_weights_are_read(proto):
    before = roundtrip.load(proto).state_dict()
    for tensor in proto.graph.initializer:
        if tensor.name in before:
            scale(tensor, 2)
    with pytest.warns(RoundtripWarning, match="have changed since it was saved"):
        model = roundtrip.load(proto)
    assert type(model).__name__ == "Net"
    assert all(torch.equal(tensor, 2 * before[name]) for name, tensor in model.state_dict().items())
    assert_follows_nodes(model, proto)


def as_typed_fields(proto):
    for tensor in proto.graph.initializer:
        values = numpy_helper.to_array(tensor)
        tensor.CopyFrom(
            onnx.helper.make_tensor(tensor.name, tensor.data_type, values.shape, values.flatten())
        )


HARMLESS = {
    "shape inference": lambda p: p.CopyFrom(onnx.shape_inference.infer_shapes(p)),
    "no shapes": lambda p: p.graph.ClearField("value_info"),
    "node names": lambda p: [node.ClearField("name") for node in p.graph.node],
    "metadata": lambda p: p.metadata_props.add(key="labels", value="cat, dog"),
    "order": lambda p: p.graph.initializer.reverse(),
    "typed fields": as_typed_fields,
    "external data": lambda p: onnx.external_data_helper.convert_model_to_external_data(p, size_threshold=0),
}


@pytest.mark.parametrize("change", HARMLESS)
def test_what_leaves_the_computation_alone_keeps_the_record(proto, change, tmp_path):
    before = roundtrip.load(proto)
    HARMLESS[change](proto)
    onnx.save(proto, tmp_path / "m.onnx")
    assert roundtrip.compare(before, roundtrip.load(tmp_path / "m.onnx")) == []


def packed(data):
    return {"format": 1, "zlib": base64.b64encode(data).decode()}


def doubling_tree(record):
    for _ in range(40):
        last = len(record["scopes"]) - 1
        record["scopes"].append({"layer": "ModuleList", "children": {"0": last, "1": last}})


def call(record):
    return next(node for node in record["blueprints"][0]["forms"][0]["nodes"] if type(node[1]) is str)


RECORDS = {
    "has format 2, which needs a newer": lambda r: {"format": 2, "all else": "differs"},
    "has the key 'hooks', which needs a newer": lambda r: r.update(hooks=[]),
    "has the key 'scale', which needs a newer": lambda r: r["tensors"]["mix.bias"].update(scale=2),
    "has the key 'frozen', which needs a newer": lambda r: r["scopes"][0].update(frozen=True),
    "has the key 'base', which needs a newer": lambda r: r["blueprints"][0].update(base=1),
    "has the key 'guard', which needs a newer": lambda r: r["blueprints"][0]["forms"][0].update(guard=1),
    "names the layer 'Conv4d'": lambda r: r["scopes"][0].update(layer="Conv4d"),
    "torch.load": lambda r: call(r).__setitem__(1, "torch.load"),
    "future": lambda r: call(r)[2].append(["future", 1]),
    "warp": lambda r: r["scopes"][0]["settings"].update(warp=True),
    "does not say its format": lambda r: r.update(format=True),
    "does not list its tensors": lambda r: r.update(tensors=None),
    "comes before one of its children": lambda r: r["scopes"][-1]["children"].update(mix=-1),
    "cannot be the name": lambda r: r["scopes"][0].update(attributes={"_modules": None}),
    "more layers than weights": lambda r: r["scopes"].append(
        {"layer": "Transformer", "settings": {"num_encoder_layers": 10**9}}
    ),
    "more modules than the limit": doubling_tree,
    "cannot be decompressed": lambda r: packed(b"not zlib"),
    "cut short": lambda r: packed(zlib.compress(json.dumps(r).encode())[:-9]),
    "more than the limit": lambda r: packed(zlib.compress(json.dumps(r).encode() + b" " * 10**7)),
}


@pytest.mark.parametrize("reason", RECORDS)
def test_a_newer_or_damaged_record(proto, reason):
    rewrite(proto, RECORDS[reason])
    assert_falls_back(proto, reason)


@pytest.mark.parametrize("text", ["", "{", "[" * 100_000, "\N{GRINNING FACE}"], ids=len)
def test_a_record_that_is_not_json(proto, text):
    entry(proto, RECORD_KEY).value = text
    assert_falls_back(proto, "is not JSON")


def test_a_record_that_was_edited(proto):
    rewrite(proto, lambda record: record["scopes"][2]["settings"].update(negative_slope=0.5), sign=False)
    assert_falls_back(proto, "does not match its graph")


def test_a_record_without_its_digest(proto):
    proto.metadata_props.remove(entry(proto, DIGEST_KEY))
    assert_falls_back(proto, "does not match its graph")


def test_a_long_record_is_compressed():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(80)))
    proto = roundtrip.to_onnx(model, torch.ones(1, 2))
    assert json.loads(entry(proto, RECORD_KEY).value).keys() == {"format", "zlib"}
    assert roundtrip.compare(model, roundtrip.load(proto)) == []


def test_a_record_past_the_limit_is_refused_at_save(monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 100)
    with pytest.raises(roundtrip.RoundtripError, match="passes the limit"):
        roundtrip.to_onnx(Net(), X)


class Parts(nn.Module):
    def __init__(self, *parts):
        super().__init__()
        self.parts = nn.ParameterList(parts)

    def forward(self, x):
        return x * sum(part.sum() for part in self.parts)


@pytest.mark.parametrize("name", ["parts.0", "parts.1"])
def test_a_weight_inside_another_cannot_change_alone(name):
    whole = torch.randn(3, 4)
    proto = roundtrip.to_onnx(Parts(whole, whole[1]), X)
    back = roundtrip.load(proto)
    assert back.parts[1].data_ptr() == back.parts[0][1].data_ptr()
    scale(next(tensor for tensor in proto.graph.initializer if tensor.name == name), 2)
    assert_falls_back(proto, "only one of them was changed")


def test_columns_that_interleave_are_separate_weights():
    whole = torch.randn(3, 4)
    assert_roundtrip(Parts(whole[:, :2], whole[:, 3], whole[1, 2:3]), X)


@pytest.mark.parametrize("second", [np.s_[:, 1:3], np.s_[:, :2], np.s_[1]], ids=str)
def test_weights_that_partly_overlap_are_refused(second):
    whole = torch.randn(3, 4)
    with pytest.raises(roundtrip.RoundtripError, match="shares part of its memory"):
        roundtrip.to_onnx(Parts(whole[:, :2], whole[second]), X)


def test_a_product_that_was_recorded_by_its_alias_is_the_same_call():
    class Product(nn.Module):
        def forward(self, x):
            return torch.mm(x, x)

    def by_alias(record):
        assert '"torch.mm"' in json.dumps(record)
        return json.loads(json.dumps(record).replace('"torch.mm"', '"torch.spmm"'))

    old = roundtrip.to_onnx(Product(), torch.eye(2))
    new = roundtrip.load(old)
    rewrite(old, by_alias)
    assert roundtrip.compare(roundtrip.load(old), new) == []
