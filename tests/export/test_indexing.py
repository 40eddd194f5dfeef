"""Drawn subscripts, and drawn programs that write through views, at sizes other than the example's."""

import pytest
import torch
from hypothesis import assume, given, note, settings
from hypothesis import strategies as st

import roundtrip
from tests.export.judge import agree, agrees, assert_same, expected, export, pick, session

many = settings(max_examples=settings().max_examples * 2)
# The third axis is fixed.
SIZES = [(5, 6, 4), (7, 3, 4), (1, 1, 4), (2, 8, 4)]

VIEWS = """
    [1:] [:-1] [0] [-1] [...,1:] [...,::2] [...,-1] [None] [:,None] [1::2,...] .transpose(0,-1) .flip(0)
    .movedim(0,-1) .unsqueeze(-1) .flatten() .reshape(-1) .contiguous() .clone() .detach() .narrow(0,1,2)
    .select(-1,0) .diagonal(0,0,-1) .float() .unfold(-1,2,2) .chunk(2,-1)[1] .view_as(v)
"""
WRITES = [
    "v += 1",
    "v.mul_(-2)",
    "v.relu_()",
    "v.zero_()",
    "v.copy_(v.flip(0))",
    "v.fill_(x.sum())",
    "v.masked_fill_(v > 0, 5)",
    "v[0] = v[-1] * 2",
    "v[..., ::2] *= 3",
    "v[1:] += v[:-1].clone()",
    "v[v < 0] = 7",
    "v[[0, -1]] = 9",
    "v[0], v[-1] = v[-1], v[0]",
    "torch.neg(v.clone(), out=v)",
]


def compiled(*lines):
    source = "def forward(x):\n" + "".join(f"    {line}\n" for line in lines)
    note(source)
    namespace = {"torch": torch}
    exec(source, namespace)
    return namespace["forward"]


def runnable(function, sizes):
    """The inputs that torch itself has a result for. The case is dropped unless two are."""
    accepted = []
    for size in sizes:
        try:
            function((x := torch.randn(size)).clone())
            accepted.append(x)
        except (IndexError, RuntimeError):
            assume(accepted)
    assume(accepted[1:])
    return accepted


@st.composite
def subscripts(draw, repeats):
    """The text between the brackets, for a tensor `x` with three axes."""
    bound = st.sampled_from(["", "", "1", "2", "-1", "-2", "9", "-9", "x.size(0) // 2"])
    items, axis, arrays = [], 0, 0
    while axis < 3 and (not items or draw(st.integers(0, 4))):
        line = "x[{}]".format(", ".join(":" if other == axis else "0" for other in range(3)))
        kind = draw(st.sampled_from(["slice", "array", "mask", "integer", "new", "ellipsis", "whole"]))
        if kind == "array":
            choices = [f"{line}.argsort()", f"({line}.argsort() - x.size({axis}))[:1]", "torch.tensor([-1])"]
            choices += [f"-({line} > 0).long()", "torch.tensor([0, -1, 0])"] if repeats else []
            # Each has an axis of its own, so that they broadcast.
            items.append(f"({draw(st.sampled_from(choices))})[:{', None' * (arrays + 1)}]")
            arrays += 1
        elif kind == "mask" and not any("> 0.1" in item for item in items):
            wide = axis == 0 and draw(st.booleans())
            items.append("x[..., 0] > 0.1" if wide else f"{line} > 0.1")
            axis += wide
        elif kind == "slice":
            items.append(f"{draw(bound)}:{draw(bound)}:{draw(st.sampled_from(['', '', '2', '3']))}")
        elif kind == "ellipsis" and "..." not in items:
            items.append("...")
            axis = 2 if axis < 2 else axis
            if axis == 2:
                items.append(draw(st.sampled_from(["-2", "1:3", "[3, 0]", "x[0, 0] > -9"])))
        elif kind == "new":
            items.append("None")
            axis -= 1
        else:
            items.append(draw(st.sampled_from(["0", "-1"])) if kind == "integer" else ":")
        axis += 1
    return ", ".join(items)


@many
@given(subscripts(repeats=True))
def test_reading(index):
    function = compiled(f"return x[{index}]")
    agrees(function, runnable(function, SIZES), since=11)


@many
@given(subscripts(repeats=False), st.sampled_from(["= 7", "= x.mean()", "= x[{}] * 2", "+= 1", "*= x[{}]"]))
def test_writing(index, assignment):
    function = compiled("y = x.cos()", f"y[{index}] {assignment.format(index)}", "return y")
    examples = runnable(function, SIZES)
    # An example that selects nothing does not show which axes are dynamic.
    assume(compiled(f"return x[{index}]")(examples[0]).numel())
    agrees(function, examples, since=11)


@given(st.data())
def test_repeated_indices_accumulate(data):
    rows, columns = "-(x[:, 0, 0] > 0).long()", "(x[:, 0, 1] > 0).long() * (x.size(1) - 1)"
    statement = pick(
        data,
        f"y.index_put_(({rows},), x, accumulate=True)",
        f"y.index_put_(({rows}, {columns}), x[:, 0], accumulate=True)",
        f"y.transpose(0, 1).index_put_(({columns}, {rows}), x[0, 0], accumulate=True)",
        "y.index_put_((x > 0,), x.sum(), accumulate=True)",
        f"y.index_add_(0, {rows} * 0, x, alpha=2)",
        "y[1:].scatter_add_(2, (x[1:] > 0).long(), x)",
        # This adds once, however often a place is named.
        f"y[{rows}] += 1",
    )
    function = compiled("y = x.cos()", statement, "return y")
    agrees(function, runnable(function, SIZES), since=16)


@many
@given(st.data())
def test_every_alias_sees_a_write(data):
    lines, names = ["v0 = x.cos()"], ["v0"]
    for _ in range(data.draw(st.integers(1, 3))):
        for _ in range(data.draw(st.integers(1, 2))):
            source = pick(data, *reversed(names))
            names.append(f"v{len(names)}")
            lines.append(f"{names[-1]} = {source}{pick(data, *VIEWS.split()).replace('(v)', f'({source})')}")
        lines += [f"v = {pick(data, *reversed(names))}", pick(data, *WRITES)]
    function = compiled(*lines, f"return {', '.join(names)}")
    example, *others = runnable(function, [(9, 10, 8), (12, 7, 8), (7, 13, 8)])
    proto = export(function, example, opset=pick(data, 20, 11), shapes=[(None, None, 8)])
    runner, back = session(proto), roundtrip.load(proto)
    for x in (example, *others):
        agree(runner, function, [x])
        assert_same(expected(back, [x]), expected(function, [x]), tolerance=0)


@pytest.mark.parametrize("opset", [11, 20])
def test_writing_into_an_input_shows_in_its_views(opset):
    def function(x, y):
        first = x[0]
        x += y
        x[:, 0] = 0
        return first, x.sum()

    proto = export(function, torch.randn(3, 4), torch.randn(4), opset=opset)
    agree(proto, function, [torch.randn(1, 6), torch.randn(6)])


@pytest.mark.parametrize("cut", [lambda x: x.unbind(0), lambda x: x.split(2), lambda x: list(x)])
@pytest.mark.parametrize("shape", [(5,), (5, 2)])
def test_an_axis_that_sets_the_number_of_results_is_fixed(cut, shape):
    assert export(cut, torch.randn(shape)).graph.input[0].type.tensor_type.shape.dim[0].dim_value == 5


@pytest.mark.parametrize("example", [((4, 1, 3), (5, 3)), ((4, 5, 3), (1, 3)), ((4, 5, 3), (5, 3))])
def test_masked_select_broadcasts_dynamic_axes_either_way(example):
    def inputs(shape, mask):
        return torch.randn(shape), torch.randn(mask) > 0

    runner = session(export(torch.masked_select, *inputs(*example)))
    for shapes in (example, ((2, 1, 4), (6, 4)), ((2, 6, 1), (1, 4)), ((2, 1, 4), (0, 4))):
        agree(runner, torch.masked_select, inputs(*shapes))
