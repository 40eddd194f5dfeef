"""Written source reads as a person's would, and computes what the model does."""

import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import roundtrip
from tests.recognise.judging import exported
from tests.source.cases import parsed


def checked_source(model, inputs, folder):
    """The text, once a fresh `Model()` has given the model's outputs in both modes."""
    path = roundtrip.to_source(model, folder)
    fresh = runpy.run_path(path)["Model"]()
    fresh.load_state_dict(model.state_dict())
    for training in (False, True):
        results = []
        for each in (model, fresh):
            torch.manual_seed(0)
            results.append(each.train(training)(*inputs))
        torch.testing.assert_close(*results, rtol=0, atol=0)
    return path.read_text(), fresh


# A graph's signature and nodes, its inputs, and what its `forward` has and lacks.
X = torch.arange(-3.0, 3).view(2, 3)
GRAPHS = {
    "a float range": (
        """(float[n, 3] x) => (float[n] y) <float zero = {0}, float one = {1}, int64 first = {0}> {
        s = Shape(x) n = Gather(s, first) f = Cast<to = 1>(n) y = Range(zero, f, one) }""",
        [X],
        "torch.arange(",
        ["0.0 +", "* 1.0", "math.ceil", ".to("],
    ),
    "picking by a mask": (
        """(float[n, 3] x) => (float[k] y) <float zero = {0}> {
        m = Greater(x, zero) z = NonZero(m) t = Transpose<perm = [1, 0]>(z) y = GatherND(x, t) }""",
        [X],
        ".nonzero(as_tuple=True)]",
        ["gather_nd", "transpose"],
    ),
    "a range to a limit below its start": (
        """(int64 a, int64 b) => (int64[k] up, int64[j] down) <int64 one = {1}> {
        up = Range(a, b, one) down = Range(b, a, one) }""",
        [torch.tensor(2), torch.tensor(5)],
        "torch.arange(",
        ["number_range", "nn.Buffer"],
    ),
    "a slice with computed ends": (
        """(float[n, 3] x, int64[1] a, int64[1] b) => (float[n, k] y) <int64[1] one = {1}> {
        y = Slice(x, a, b, one, one) }""",
        [X, torch.tensor([-2]), torch.tensor([2**62])],
        "x[:, int(a):int(b)]",
        ["slice_of"],
    ),
    "a rule that takes numbers": (
        "(float[n, 3] x, int64[1] k) => (float[n, j] v, int64[n, j] i) { v, i = TopK<largest = 0>(x, k) }",
        [X, torch.tensor([2])],
        "top_k(x, as_numbers(k, int)",
        ["onnx_op", "Bound"],
    ),
    "a branch": (
        """(float[n, 3] x, bool flag) => (float[n, 3] y) { z = If(flag) <
        then_branch = t () => (float[n, 3] a) { a = Sin(x) },
        else_branch = e () => (float[n, 3] b) { b = Neg(x) }>
        y = Add(z, x) }""",
        [X, torch.tensor(False)],
        "if flag:",
        ["cond("],
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_is_spelt_plainly(name, tmp_path):
    graph, inputs, present, absent = GRAPHS[name]
    text, _ = checked_source(parsed(f"g {graph}")[0], inputs, tmp_path)
    assert present in text and not [word for word in absent if word in text], text


class Halves(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.width, self.conv = width, nn.Conv2d(width, width, 1)

    def forward(self, x):
        return torch.cat([x[:, : self.width], self.conv(x[:, self.width :])], 1)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        widths = (2, 4, 6)
        self.necks = nn.ModuleList(Halves(width // 2) for width in widths)
        self.boxes = nn.ModuleList(nn.ModuleList([nn.Conv2d(w, 3, 1), nn.Conv2d(3, 2, 1)]) for w in widths)
        self.scores = nn.ModuleList(nn.ModuleList([nn.Conv2d(w, 3, 1), nn.Conv2d(3, 1, 1)]) for w in widths)

    def forward(self, a, b, c):
        results = []
        for x, neck, boxes, scores in zip((a, b, c), self.necks, self.boxes, self.scores):
            box = score = neck(x)
            # Exporters interleave the two branches in this way.
            for to_box, to_score in zip(boxes, scores):
                box, score = to_box(box), to_score(score)
            results.append(box * score)
        return results


def test_heads_and_blocks_that_differ_in_numbers_share_a_class(tmp_path):
    inputs = [torch.randn(2, width, 4, 4) for width in (2, 4, 6)]
    text, fresh = checked_source(roundtrip.load(exported(Detector(), *inputs)), inputs, tmp_path)
    assert {type(head).__name__ for head in (*fresh.boxes, *fresh.scores)} == {"Head"}
    assert len({type(neck) for neck in fresh.necks}) == 1 and text.count("\nclass ") == 3
    with pytest.raises(ValueError, match="axis 1 is fixed at 2"):
        fresh(inputs[1], *inputs[1:])


def test_repeated_calls_become_a_method_even_where_they_overlap(tmp_path):
    nodes = " ".join(f"x{at + 1} = {'Mul' if at % 2 else 'Sub'}(x{at}, w)" for at in range(150))
    model, _ = parsed(f"g (float[n, 3] x0, float[3] w) => (float[n, 3] x150) {{ {nodes} }}")
    text, _ = checked_source(model, [X, torch.tensor([0.9, 1.0, -1.01])], tmp_path)
    assert text.count("self.apply_") == 2


def test_a_copy_that_is_written_to_stays_a_copy(tmp_path):
    class Counting(nn.Module):
        def forward(self, x):
            steps = torch.arange(x.size(1), dtype=torch.int64, device=x.device)
            copy = steps + 0
            copy += 1
            return F.dropout(x, 0.5, self.training) * steps * copy

    checked_source(roundtrip.load(roundtrip.to_onnx(Counting(), X)), [X], tmp_path)


def test_instances_of_one_class_share_no_memory(tmp_path):
    class Scaled(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.gain, self.shift = (nn.Parameter(torch.randn(width, 1, 1)) for _ in range(2))

        def forward(self, x):
            return (x * self.gain + self.shift).sum(0)

    model = roundtrip.load(roundtrip.to_onnx(nn.Sequential(Scaled(2), Scaled(4)), X))
    checked_source(model, [X], tmp_path)
