"""A small file cannot ask for much work or memory."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import roundtrip
from roundtrip import limits
from roundtrip.errors import FileError
from roundtrip.importers.frontend.prepare import prepare
from roundtrip.onnx import io
from tests.importing.graphs import assert_agrees, loaded, parse

SQUARE, WIDE = np.eye(4, dtype="f"), np.ones((5000, 4), "f")


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    """The cases are small too, so one that is not refused fails its test and not the machine."""
    monkeypatch.setattr(limits, "FREE_STEPS", 50_000)
    monkeypatch.setattr(limits, "FREE_BYTES", 1 << 20)


def graph(body, inputs="float[n, 4] v0", **weights):
    return parse(f"g ({inputs}) => (y) {{ {body} }}", **weights)


def chain(step, count):
    """`step` reads {0} and writes {1}."""
    return " ".join(step.format(f"v{n}", f"v{n + 1}") for n in range(count)) + f" y = Identity(v{count})"


def functions(body, depth, calls="b = local.F{0}(a, w)  c = local.F{0}(b, w)", weight=SQUARE):
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    bodies = [body, *(calls.format(level) for level in range(depth))]
    text = " ".join(f"{header} F{level} (a, w) => (c) {{ {item} }}" for level, item in enumerate(bodies))
    return parse(f"g (float[n, 4] x) => (float[n, 4] y) {{ y = local.F{depth}(x, w) }} {text}", w=weight)


def nested_loops(depth):
    body = "y = Concat<axis=1>(v0, v0)"
    for n in range(depth):
        inner = body.replace("y =", f"r{n} =", 1)
        body = f"y = Loop(, , v0) <body = b (i{n}, c{n}, s{n}) => (c{n}, r{n}) {{ {inner} }}>"
    return graph(body)


def sparse(model, *dims):
    values, indices = numpy_helper.from_array(np.ones(1, "f"), "s"), numpy_helper.from_array(np.array([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, dims))
    return model


def named(model, name):
    model.graph.node[0].name = name
    return model


TOO_MUCH = {
    "functions": lambda: functions("c = Neg(a)", 12),
    "wide nodes": lambda: functions(f"c = Concat<axis=0>({', '.join('a' * 1000)})", 6),
    "long attributes": lambda: functions(f"c = Transpose<perm={[0] * 1000}>(a)", 6),
    "long names": lambda: named(functions("c = Neg(a)", 7), "a" * 20_000),
    "copies of a weight": lambda: graph(chain("w{0} = Identity(w)  {1} = Add({0}, w{0})", 200), w=WIDE),
    "loops that are read again": lambda: nested_loops(12),
    "a growing rank": lambda: graph(chain("{1} = Unsqueeze({0}, axes)", 200), axes=np.arange(30)),
    "a long list": lambda: graph(chain("{1} = Pad({0}, pads)", 50), pads=np.zeros(5000, "i1")),
    "a long declared list": lambda: graph("y = Reshape(v0, s)", "float[n] v0, int64[100000] s"),
    "a far axis": lambda: graph("y = ReverseSequence<batch_axis=-1000000>(v0, v0)"),
    "a growing sequence": lambda: graph(
        f"v0 = SequenceConstruct({', '.join('x' * 2000)}) " + chain("{1} = SequenceInsert({0}, x)", 200),
        "float[2] x",
    ),
    "a sparse tensor": lambda: sparse(graph("y = Add(v0, s)"), 1 << 20, 4),
    "a growing constant": lambda: graph(
        chain("n{0} = Neg({0})  {1} = Concat<axis=0>({0}, n{0})", 13), "", v0=np.ones(1000, "f")
    ),
    "folding for long": lambda: graph(chain("{1} = Sin({0})", 200), "", v0=WIDE),
}


@pytest.mark.parametrize("case", TOO_MUCH)
def test_what_expands_too_far_is_refused(case):
    with pytest.raises(FileError, match=r"past the limit for a file of .* raise `roundtrip\.limits\.FREE"):
        roundtrip.load(TOO_MUCH[case]())


def test_a_broadcast_while_dequantising_is_counted():
    weights = {"w": np.ones((3000, 1), "i1"), "scale": np.ones(3000, "f")}
    with pytest.raises(FileError, match="past the limit"):
        roundtrip.load(graph("y = DequantizeLinear(w, scale)", "", **weights), dequantize=True)


def test_the_limit_can_be_raised(monkeypatch):
    proto = functions("c = Neg(a)", 9)
    with pytest.raises(FileError, match="FREE_STEPS"):
        roundtrip.load(proto)
    monkeypatch.setattr(limits, "FREE_STEPS", 1_000_000)
    loaded(proto, (torch.rand(2, 4),))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_external_data_counts_towards_the_size(tmp_path, device):
    proto = functions("c = Add(a, w)", 9, weight=WIDE)
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True)
    roundtrip.load(tmp_path / "m.onnx", device=device)


def test_graphs_and_functions_within_each_other_are_limited():
    calls = "c = local.F{0}(a, w)"
    for n in range(10):
        branches = f"then_branch = t () => (r{n}) {{{{ {calls.replace('c =', f'r{n} =', 1)} }}}}"
        calls = f"c = If(a) <{branches}, else_branch = e () => (a) {{{{ }}}}>"
    roundtrip.load(functions("c = Neg(a)", 4, calls))
    with pytest.raises(FileError, match="nested"):
        roundtrip.load(functions("c = Neg(a)", 20, calls))


def test_a_size_that_is_squared_again_and_again():
    proto = graph("v0 = Shape(x) " + chain("{1} = Mul({0}, {0})", 24), "float[3] x")
    with io.read(proto) as file:
        assert prepare(file).outputs[0].numbers[0].known is None


@pytest.mark.parametrize(
    "node", ["Einsum<equation='ab,cd,ac->'>(w, w, w)", "MaxPool<kernel_shape=[1]>(cube)", "Pad(w, pads)"]
)
def test_an_operator_whose_work_its_shapes_do_not_bound_is_not_folded(node):
    constants = f"w = Constant<value=float[2, 2] {{1, 2, 3, 4}}>()  cube = Unsqueeze(w, first)  y = {node}"
    proto = graph(constants.replace("'", '"'), "", first=[0], pads=[9, 0, -9, 0])
    with io.read(proto) as file:
        assert node.startswith(prepare(file).nodes[0].op_type)


def test_a_large_resampling_table_is_left_to_forward():
    resize = 'y = Resize<mode="cubic">(v0, , , sizes)'
    proto = graph(resize, "float[1, 1, 1, 4] v0", sizes=[1, 1, 1, 30_000])
    proto.graph.node[0].attribute.append(helper.make_attribute("exclude_outside", 1))
    model = roundtrip.load(proto)
    assert sum(buffer.numel() for buffer in model.buffers()) < 100
    assert_agrees(proto, model, torch.rand(1, 1, 1, 4))
