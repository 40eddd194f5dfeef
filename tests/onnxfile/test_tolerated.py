"""Files that onnx's checker refuses, or that hold what has no rule, and that onnxruntime runs."""

import os

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import roundtrip
from tests.importing.graphs import assert_agrees, loaded, parse, saved_again
from tests.onnxfile.models import affine

X = (torch.arange(3.0),)


def test_names_that_are_not_utf8_stay_distinct():
    text = "g (float[3] x) => (float[3] y) { AAAA = Mul(x, BBBB)  CCCC = Neg(x)  y = Sub(AAAA, CCCC) }"
    proto = parse(text, BBBB=np.array([2, 3, 4], "f"))
    proto.graph.node[0].name = proto.graph.name = proto.producer_name = proto.doc_string = "DDDD"
    proto.graph.node[1].output[0] = proto.graph.node[2].input[1] = r"abc\xff"
    helper.set_model_props(proto, {"DDDD": "DDDD"})
    data = proto.SerializeToString().replace(b"AAAA", b"abc\xff").replace(b"BBBB", b"abc\xfe")
    model = loaded(data.replace(b"DDDD", "模型".encode("gbk")), X)
    saved_again(model, proto, X)


def test_inputs_and_outputs_whose_names_are_not_utf8():
    proto = parse("g (float[NNNN] AAAA) => (float[NNNN] BBBB) { BBBB = Neg(AAAA) }")
    data = proto.SerializeToString()
    for name in (b"AAAA", b"BBBB", b"NNNN"):
        data = data.replace(name, name[:3] + b"\xe9")
    assert_agrees(proto, model := roundtrip.load(data), *X)
    assert roundtrip.to_onnx(model).graph.output[0].name == r"BBB\xe9"


def test_external_data_whose_name_is_not_utf8(tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(affine(), path, save_as_external_data=True, location="AAAA")
    path.write_bytes(path.read_bytes().replace(b"AAAA", b"caf\xe9"))
    try:
        (tmp_path / "AAAA").rename(tmp_path / os.fsdecode(b"caf\xe9"))
    except (OSError, UnicodeError):
        pytest.skip("this file system has no such names")
    assert_agrees(affine(), roundtrip.load(path), torch.rand(2, 40))


@pytest.mark.parametrize("size", [31, 32, 3000])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_repeated_initializer(size, sparse):
    proto = parse("g (float[n] x) => (float[n] y) { y = Mul(x, w) }", w=np.full(size, 2, "f"))
    proto.graph.initializer.extend(numpy_helper.from_array(np.full(size, n, "f"), "w") for n in (3, 4))
    if sparse:
        values, indices = (
            numpy_helper.from_array(np.ones(1, "f"), "w"),
            numpy_helper.from_array(np.array([1])),
        )
        proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [size]))
    model = loaded(proto, (torch.rand(size),))
    assert len(model.state_dict()) == 1


def test_a_repeated_initializer_in_external_data(tmp_path):
    proto = affine()
    proto.graph.initializer.extend(affine(1).graph.initializer)
    onnx.save(proto, path := str(tmp_path / "m.onnx"), save_as_external_data=True)
    loaded(path, (torch.rand(2, 40),))


DEAD = "text = Cast<to=8>(x)  lower = StringNormalizer(text)  other = StringNormalizer(words)"


@pytest.mark.parametrize(
    "body",
    [
        f"{DEAD}  y = Neg(x) }}",
        'text = Constant<value=string[1] {"a"}>()  y = Neg(x) }',
        f"""sum = ReduceSum<keepdims=0>(x)  flag = Cast<to=9>(sum)  outer = Abs(x)
        y = If(flag) <then_branch = t () => (float[3] u) {{ {DEAD}  u = Neg(outer) }},
                      else_branch = e () => (float[3] v) {{ v = Abs(x) }}> }}""",
        """y = local.F(x) }
        <domain: "local", opset_import: ["": 18]>
        F (a) => (b) { text = Cast<to=8>(a)  lower = StringNormalizer(text)  b = Neg(a) }""",
    ],
    ids=["graph", "constant", "branch", "function"],
)
def test_a_dead_node_needs_no_rule(body):
    loaded(parse(f"g (float[3] x) => (float[3] y) {{ {body}", words=np.array(["a"], object)), X)
