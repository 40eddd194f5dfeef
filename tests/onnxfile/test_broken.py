import gzip
import io
import pickle

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from onnx import TensorProto, helper, numpy_helper

from roundtrip import limits
from roundtrip.errors import FileError
from roundtrip.onnx.io import read, wire_format
from tests.onnxfile.models import affine, model_of, value, weight, weights_in


def refused(source, cause):
    with pytest.raises(FileError, match=cause), read(source) as file:
        file.tensors([*file.proto.graph.initializer, *file.proto.graph.sparse_initializer])


def checkpoint(**options):
    buffer = io.BytesIO()
    torch.save({"w": torch.ones(3)}, buffer, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html><body>404</body></html>", "HTML"),
        (checkpoint(), "torch checkpoint"),
        (checkpoint(_use_new_zipfile_serialization=False), "torch checkpoint"),
        (pickle.dumps({"a": 1}), "pickle"),
        (safetensors.torch.save({"w": torch.ones(3)}), "safetensors"),
        (gzip.compress(affine().SerializeToString()), "archive"),
        (b"\x14\0\0\0ORTM" + bytes(50), r"\.ort"),
        (b"Entry not found", "text"),
        (str(affine()).encode(), "text"),
        (bytes(4000), "not an ONNX model"),
        (weight("w", 3).SerializeToString(), "not an ONNX model"),
    ],
    ids=lambda argument: argument if isinstance(argument, str) else "",
)
def test_other_formats_are_named(data, cause, tmp_path):
    (tmp_path / "m.onnx").write_bytes(data)
    refused(tmp_path / "m.onnx", rf"cannot read '.*m\.onnx': .*{cause}")


def test_a_file_cut_anywhere_is_called_truncated():
    data = affine().SerializeToString()
    for length in range(1, len(data)):
        refused(data[:length], "truncated")


def test_what_is_not_a_file(tmp_path):
    refused(tmp_path / "none.onnx", "No such file")
    refused(tmp_path, "directory")
    refused("", "No such file")
    refused("a\0b", "null")
    refused("https://example.invalid/m.onnx", "Download it first")
    refused(io.StringIO("x"), '"rb"')
    refused(torch.nn.ReLU(), "it is of type ReLU")
    with open(tmp_path / "closed", "wb") as file:
        refused(file, '"rb"')
    refused(file, "closed")


def external(tmp_path, count=1, dims=(500,), **entries):
    tensors = [TensorProto(name=f"w{n}", dims=dims, data_type=1, data_location=1) for n in range(count)]
    for tensor in tensors:
        for key, text in entries.items():
            tensor.external_data.add(key=key, value=text)
    (tmp_path / "model").mkdir(exist_ok=True)
    (tmp_path / "model/m.onnx").write_bytes(model_of(initializers=tensors).SerializeToString())
    (tmp_path / "model/data").write_bytes(bytes(2000))
    (tmp_path / "private").write_bytes(bytes(2000))
    return tmp_path / "model/m.onnx"


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "gone"}, "'gone' is missing"),
        ({"location": "."}, "missing"),
        ({"location": "data", "offset": "4"}, "too short"),
        ({"location": "data", "dims": [1 << 40]}, "too short"),
        ({"location": "data", "offset": "-4"}, "offset"),
        ({"location": "data", "length": "1e3"}, "offset and length"),
        ({"location": "data", "length": "1000"}, "disagree"),
        ({"location": "../private"}, "outside"),
        ({"location": "..\\private"}, "outside"),
        ({"location": "C:private"}, "outside"),
        ({}, "outside"),
    ],
)
def test_bad_external_data(tmp_path, entries, cause):
    refused(external(tmp_path, **entries), cause)


def test_external_data_stays_in_the_folder(tmp_path, monkeypatch):
    refused(external(tmp_path, location=str(tmp_path / "private")), "outside")
    path = external(tmp_path, location="link")
    (tmp_path / "model/link").symlink_to(tmp_path / "private")
    refused(path, "link to outside")
    monkeypatch.chdir(path.parent)
    refused("m.onnx", "link to outside")
    refused(external(tmp_path, location="data").read_bytes(), "Load it by its path")


def test_shared_bytes_are_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONSTANT_BYTES", 10_000)
    assert len(weights_in(external(tmp_path, 3, location="data"))) == 3
    refused(external(tmp_path, 50, location="data"), "overlap")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dims": [3], "raw_data": bytes(8)}, r"float \[3\] needs 12 bytes, and it has 8"),
        ({"dims": [3], "raw_data": bytes(8000)}, "needs 12 bytes, and it has 8,000"),
        ({"dims": [1 << 40], "raw_data": bytes(8000)}, "disagree"),
        ({"dims": [3], "float_data": [1]}, "needs 3 values, and it has 1"),
        ({"dims": [1], "int64_data": [1]}, "disagree"),
        ({"dims": [-1, -1], "raw_data": bytes(4)}, "impossible shape"),
        ({"dims": [0, 1 << 62, 1 << 62]}, "impossible shape"),
        ({"dims": [1] * 99, "raw_data": bytes(4)}, "99 axes"),
        ({"data_type": 99, "raw_data": bytes(4)}, "unknown element type"),
        ({"segment": {"begin": 0, "end": 1}}, "segments"),
    ],
)
def test_dimensions_must_agree_with_the_data(fields, cause):
    refused(model_of(initializers=[TensorProto(**{"name": "w", "data_type": 1} | fields)]), cause)


@pytest.mark.parametrize(
    ("indices", "dims", "cause"),
    [([9], [3], "outside its shape"), ([0, 1], [3], "disagree"), ([0], [1 << 20, 1 << 20], "limit")],
)
def test_bad_sparse_tensors(indices, dims, cause):
    sparse = helper.make_sparse_tensor(weight("s", 1), numpy_helper.from_array(np.array(indices)), dims)
    refused(model_of(sparse=[sparse]), cause)


def relu(source, result):
    return helper.make_node("Relu", [source], [result])


def branch(nodes, result):
    graph = helper.make_graph(nodes, "branch", [], [value(nodes[-1].output[0])])
    return helper.make_node("If", ["x"], [result], then_branch=graph)


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([relu("a", "y"), relu("y", "a")], "cycle: '[ay]' -> '[ay]' ->"),
        ([relu("y", "y")], "cycle"),
        ([branch([relu("y", "inner")], "y")], "cycle"),
        ([relu("ghost", "y")], "'ghost' is used, but nothing"),
        ([branch([relu("ghost", "inner")], "y")], "'ghost' is used"),
        ([branch([relu("x", "inner")], "a"), relu("inner", "y")], "'inner' is used"),
        ([], "'y' is used"),
        ([relu("x", "y"), relu("x", "y")], "'y' is defined twice"),
    ],
)
def test_what_is_not_a_graph(nodes, cause):
    refused(model_of(nodes, inputs=[value("x")], outputs=[value("y")]), cause)


@pytest.mark.parametrize("depth", [limits.MAX_NESTING + 1, 40, 3000])
def test_nesting_is_limited(depth):
    graph = b""
    for _ in range(depth):
        for number in (6, 5, 1):  # A graph in an attribute, in a node, in a graph.
            graph = wire_format.header(number, len(graph)) + graph
    refused(
        model_of().SerializeToString() + wire_format.header(wire_format.GRAPH, len(graph)) + graph, "nested"
    )


def test_nodes_are_limited():
    nodes = wire_format.header(1, 0) * (limits.MAX_NODES + 1)
    refused(
        model_of().SerializeToString() + wire_format.header(wire_format.GRAPH, len(nodes)) + nodes,
        "nodes, which is",
    )


def calling(callees, calls):
    def nodes(callee):
        return [helper.make_node(callee, [], [f"v{n}"], domain="local") for n in range(calls)]

    functions = [helper.make_function("local", f"F{n}", [], [], nodes(c), []) for n, c in enumerate(callees)]
    return model_of(nodes("F0"), functions=functions)


def test_function_expansion_is_limited():
    refused(calling(["F1", "F0"], 1), "calls itself")
    refused(calling([f"F{n + 1}" for n in range(12)], 10), "expand to more than")
    refused(calling([f"F{n + 1}" for n in range(2000)], 1), "nested")
    with read(calling(["F1", "F2"], 10)) as file:
        assert isinstance(file.proto, onnx.ModelProto)


def test_graphs_that_are_handed_down_count_each_time():
    model = calling([f"F{n + 1}" for n in range(12)], 1)
    for function in model.functions:
        uses = function.node[0].attribute.add(name="G", type=onnx.AttributeProto.GRAPH).g.node.add()
        for index in range(10):
            uses.attribute.add(name=f"branch{index}", ref_attr_name="G", type=onnx.AttributeProto.GRAPH)
    refused(model, "expand to more than")


@pytest.mark.parametrize("attributes", [{"axis": -(2**58)}, {"axes": [0, 2**40]}])
def test_axes_are_limited(attributes):
    node = helper.make_node("ReduceSum", ["x"], ["y"], **attributes)
    refused(model_of([node], inputs=[value("x")], outputs=[value("y")]), "has the axis")
