# ruff: noqa: E501 - graphs in text read best with a signature on one line
import onnx
import pytest
import torch
from torch import nn
from torch._higher_order_ops.scan import scan

import roundtrip
from tests.importing.graphs import assert_agrees, loaded, operators, parse, saved_again

WEIGHT = torch.linspace(-1, 1, 9).view(3, 3)
MATRICES = [(torch.linspace(0, 1, 6).view(2, 3),), (torch.linspace(-1, 0, 15).view(5, 3),)]


def counted(*counts):
    return [(x, torch.tensor(count)) for (x,) in MATRICES for count in counts]


CASES = {
    "if with weights inside": (
        """g (float[n, 3] x) => (float[n, ?] y) {
            total = ReduceSum<keepdims=0>(x)
            zero = Constant<value=float {0}>()
            positive = Greater(total, zero)
            y = If(positive) <
                then_branch = a () => (float[n, 2] u) <float[3, 2] inner = {1, 2, 3, 4, 5, 6}> { u = MatMul(x, inner) },
                else_branch = b () => (float[n, 3] v) { v = MatMul(x, w) }>
        }""",
        MATRICES,
    ),
    "if on a size": (
        """g (float[n, 3] x) => (float[n, 3] y) {
            n = Shape<end=1>(x)
            three = Constant<value=int64[1] {3}>()
            few = Less(n, three)
            y = If(few) <
                then_branch = a () => (float[n, 3] u) { u = Identity(x) },
                else_branch = b () => (float[n, 3] v) { v = MatMul(x, w) }>
        }""",
        MATRICES,
    ),
    "loop with rows": (
        """g (float[n, 3] x, int64 count) => (float[n, 3] y, float[?, 3] rows) {
            y, rows = Loop(count, , x) <body = b (int64 i, bool go, float[?, ?] h) => (bool on, float[?, ?] next, float[?] row) {
                on = Identity(go)
                product = MatMul(h, w)
                step = Cast<to=1>(i)
                next = Add(product, step)
                axes = Constant<value=int64[1] {0}>()
                row = ReduceSum<keepdims=0>(next, axes)
            }>
        }""",
        counted(1, 4),
    ),
    "loop whose state grows": (
        """g (float[n, 3] x, int64 most) => (float[?, 3] y, int64 length) {
            yes = Constant<value=bool {1}>()
            y = Loop(, yes, x) <body = b (int64 i, bool go, float[?, 3] h) => (bool on, float[?, 3] next) {
                product = MatMul(h, w)
                next = Concat<axis=0>(h, product)
                size = Size(next)
                on = Less(size, most)
            }>
            length = Size(y)
        }""",
        counted(1, 100),
    ),
    "if inside a loop": (
        """g (float[n, 3] x, int64 count) => (float[n, 3] y) {
            y = Loop(count, , x) <body = b (int64 i, bool go, float[?, 3] h) => (bool on, float[?, 3] next) {
                on = Identity(go)
                two = Constant<value=int64 {2}>()
                rest = Mod(i, two)
                odd = Cast<to=9>(rest)
                next = If(odd) <
                    then_branch = a () => (float[?, 3] u) { u = Add(h, x) },
                    else_branch = c () => (float[?, 3] v) { v = MatMul(h, w) }>
            }>
        }""",
        counted(0, 3),
    ),
    "loop that fills a sequence": (
        """g (float[n, 3] x, int64 count) => (float[?, 3] y, seq(float[?, 3]) parts) {
            none = SequenceEmpty<dtype=1>()
            parts = Loop(count, , none) <body = b (int64 i, bool go, seq(float[?, ?]) s) => (bool on, seq(float[?, ?]) next) {
                on = Identity(go)
                row = Gather(w, i)
                part = Mul(x, row)
                next = SequenceInsert(s, part)
            }>
            y = ConcatFromSequence<axis=0>(parts)
        }""",
        counted(1, 3),
    ),
    "scan backwards along another axis": (
        """g (float[n, 3] x) => (float[n] last, float[n, 3] sums) {
            axes = Constant<value=int64[1] {1}>()
            first = ReduceMax<keepdims=0>(x, axes)
            mixed = MatMul(x, w)
            last, sums = Scan(first, mixed) <
                num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1], scan_output_axes=[-1],
                body = b (float[n] total, float[n] item) => (float[n] next, float[n] row) {
                    next = Add(total, item)
                    row = Neg(next)
                }>
        }""",
        MATRICES,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_control_flow_runs_trains_and_is_saved_as_control_flow(name):
    text, examples = CASES[name]
    proto = parse(text, w=WEIGHT)
    model = loaded(proto, *examples)

    results = model(*examples[-1])
    (results[0] if isinstance(results, tuple) else results).sum().backward()
    assert any(parameter.grad is not None and parameter.grad.any() for parameter in model.parameters())

    again = saved_again(model, proto, *examples)
    kinds = {"If", "Loop", "Scan"}
    assert kinds.intersection(operators(again.graph)) == kinds.intersection(operators(proto.graph))


def test_a_loop_with_no_rounds_gives_empty_rows():
    model = roundtrip.load(parse(CASES["loop with rows"][0], w=WEIGHT))
    y, rows = model(torch.ones(2, 3), torch.tensor(0))
    assert torch.equal(y, torch.ones(2, 3))
    assert rows.shape == (0, 3)


def test_sizes_from_the_first_round_are_not_baked_into_the_body():
    text = """g (float[2] x, int64 count) => (float[?] y) {
        y = Loop(count, , x) <body = b (int64 i, bool go, float[2] h) => (bool on, float[?] next) {
            on = Identity(go)
            size = Size(h)
            length = Cast<to=1>(size)
            scaled = Mul(h, length)
            next = Concat<axis=0>(scaled, x)
        }>
    }"""
    y = roundtrip.load(parse(text))(torch.ones(2), torch.tensor(2))
    assert y.tolist() == [8, 8, 4, 4, 1, 1]


def test_a_branch_that_is_never_taken_is_dropped():
    text = """g (float[n, 3] x) => (float[n, 3] y) {
        width = Shape<start=1>(x)
        three = Constant<value=int64[1] {3}>()
        same = Equal(width, three)
        y = If(same) <
            then_branch = a () => (float[n, 3] u) { u = Neg(x) },
            else_branch = b () => (float[n, 3] v) { v = MatMul(x, w) }>
    }"""
    model = loaded(parse(text, w=WEIGHT), *MATRICES)
    assert not list(model.parameters())
    with pytest.raises(roundtrip.RoundtripError):
        model(torch.ones(2, 4))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.left(x).relu(), lambda x: self.right(x) * 2, (x,))

    def expected(self, x):
        return self.left(x).relu() if x.sum() > 0 else self.right(x) * 2


class BranchingOnSize(Branching):
    def forward(self, x):
        return torch.cond(
            x.shape[0] > 3, lambda x: {"y": self.left(x)}, lambda x: {"y": self.right(x)}, (x,)
        )["y"]

    def expected(self, x):
        return self.left(x) if len(x) > 3 else self.right(x)


class Looping(Branching):
    def forward(self, x):
        start = torch.zeros((), dtype=torch.int64), x
        return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, self.left(x).tanh()), start)[1]

    def expected(self, x):
        for _ in range(3):
            x = self.left(x).tanh()
        return x


class Scanning(Branching):
    def forward(self, x):
        last, rows = scan(lambda h, row: (self.left(h) + row, h * row), torch.ones(3), x, reverse=True)
        return rows + last

    def expected(self, x):
        h, rows = torch.ones(3), []
        for row in x.flip(0):
            rows.insert(0, h * row)
            h = self.left(h) + row
        return torch.stack(rows) + h


@pytest.mark.parametrize(
    ("kind", "operator"), [(Branching, "If"), (BranchingOnSize, "If"), (Looping, "Loop"), (Scanning, "Scan")]
)
def test_torch_control_flow_is_saved_as_control_flow(kind, operator):
    model = kind().eval()
    proto = roundtrip.to_onnx(model, MATRICES[0], shapes=[("n", 3)])
    onnx.checker.check_model(proto, full_check=True)
    assert operator in operators(proto.graph)
    back = roundtrip.load(proto)
    assert roundtrip.to_onnx(back) == proto
    for (x,) in MATRICES:
        assert torch.equal(back(x), model.expected(x))
        assert_agrees(proto, back, x)


def test_branches_of_different_ranks_are_refused():
    def ragged(x):
        return torch.cond(x.sum() > 0, lambda x: x.sum(0), lambda x: x + 1, (x,))

    with pytest.raises(roundtrip.RoundtripError, match="differ in dtype or rank"):
        roundtrip.to_onnx(ragged, torch.ones(2, 3))
