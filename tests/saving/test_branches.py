"""Plain Python branches keep both sides, in the loaded model and in the graph."""

import copy
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import roundtrip
from roundtrip.onnx.runtime import Runtime
from roundtrip.testing import assert_roundtrip
from tests.saving.test_code import Net

SHAPES = [(2, 5, 4), (1, 1, 4), (3, 8, 4), (70, 3, 4), (2, 6, 4)]


def check(model, **options):
    """On inputs that are all negative, all positive and mixed, at each size."""
    first, *others = (torch.randn(shape) + shift for shape in SHAPES for shift in (0, -9, 9))
    back = assert_roundtrip(model, first, others=others, **options)
    proto = roundtrip.to_onnx(model, first)
    assert all(size.dim_param for size in proto.graph.input[0].type.tensor_type.shape.dim[:2])
    return back, proto


def operators(graph):
    found = [node.op_type for node in graph.node]
    inner = [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    return found + [operator for each in inner for operator in operators(each)]


def early_exit(m, x):
    for layer in (m.a, m.b, m.a):
        x = layer(x)
        if x.abs().mean() > 2:
            return x.tanh()
    return x


def masked_write(m, x):
    y, mask = m.a(x), x > 3
    row = y[0]
    if mask.any():
        y[mask] = 0
    return y + row


def finite_guard(m, x):
    y = m.a(x).exp().exp().exp()
    if not torch.isfinite(y).all():
        y = torch.zeros_like(y)
    return m.b(y.clamp(max=3))


def chain(m, x):
    if x.min() > 0:
        y = m.a(x)
    elif x.max() < 0 and x.mean().item() < -1:
        y = m.b(x) * 2
    else:
        assert not x.isnan().any()
        y = x
    return y.relu() + x


def flags_that_matter_together(m, x):
    high = wide = False
    if x.max() > 0:
        high = True
    if x.min() < 0:
        wide = True
    if x.mean() > 100:
        x = x + 1
    return m.a(x) if high and wide else m.b(x)


def asked_twice(m, x):
    skip = x.mean() > 3
    if not skip:
        y = m.a(x)
    if skip:
        y = x
    return y


def counts_what_it_ran(m, x):
    count = 1
    for layer in [m.a, m.b] * 2:
        if x.mean() > 0:
            x, count = layer(x), count + 1
    return x * count


def other_length(m, x):
    if x.mean() > 3:
        x = torch.cat([x, x], 1)
    return x


def overwritten_after(m, x):
    y = x * 1
    if x.mean() > 3:
        y = m.a(y)
    y += 1
    return y


def pad_to_even(m, x):
    if x.shape[1] % 2:
        x = F.pad(x, (0, 0, 0, 1))
    return m.a(x).view(x.shape[0], x.shape[1] // 2, 8)


def pad_to_match(m, x):
    y = F.pad(x, (0, 0, 0, 2))
    up = F.interpolate(F.max_pool1d(y.mT, 2), scale_factor=2).mT
    if up.shape[1] != y.shape[1]:
        up = F.pad(up, (0, 0, 0, 1))
    return torch.cat([y, up], -1)


def sizes_asked_twice(m, x):
    if x.shape[1] > 5:
        rest = x[:, 5:].sum()
    y = m.a(x)
    if x.shape[1] > 5:
        y = y + rest
    return y if x.shape[0] > 2 else y * 2


def some_but_not_all(m, x):
    flags = [bool(extreme > 0) for extreme in (x.min(), x.max())]
    return m.a(x) if any(flags) and not all(flags) else m.b(x)


VALUES = {
    "some but not all": some_but_not_all,
    "either layer": lambda m, x: m.a(x) if x.sum() > 0 else m.b(x),
    "early exit": early_exit,
    "masked write": masked_write,
    "finite guard": finite_guard,
    "chain": chain,
    "flags": flags_that_matter_together,
    "asked twice": asked_twice,
    "overwritten after": overwritten_after,
    "pending operands": lambda m, x: m.a(x) * (2 if x.max() > 0 else 3) + (1 if x.min() > 0 else m.b(x)),
    "comprehension": lambda m, x: sum([f(x) if f(x).mean() > 0 else x for f in (m.a, m.b)]),
    "equal": lambda m, x: m.a(x) if torch.equal(x, x.abs()) else m.b(x),
    "allclose": lambda m, x: m.a(x) if torch.allclose(x, x.abs()) else m.b(x),
    "checkpointed": lambda m, x: (
        checkpoint(lambda y: m.a(y) if y.sum() > 0 else y, x, use_reentrant=False) * 2
    ),
    "repeated layers": counts_what_it_ran,
    "other length": lambda m, x: m.a(m.inner(x)).mean(1),
    "selection": lambda m, x: x[x > 5].mean() if x[x > 5].numel() > 0 else x.sum(),
}
SIZES = {
    "either layer": lambda m, x: m.a(x) if x.shape[1] > 5 else m.b(x),
    "that very size": lambda m, x: m.a(x) if x.shape[1] == 5 else m.b(x),
    "one row": lambda m, x: m.a(x) if x.size(0) == 1 else m.b(x - x.mean(0)),
    "pad to even": pad_to_even,
    "two": sizes_asked_twice,
    "a number as well": lambda m, x: x[:, : m.counting(x)],
    "in a child": lambda m, x: m.padding(x).flatten(1).sum(1)[:, None, None] + x,
}


@pytest.mark.parametrize("forward", [*VALUES.values(), *SIZES.values()], ids=[*VALUES, *SIZES])
def test_both_sides_are_kept(forward):
    class Inner(Net):
        pass

    counting = Inner(lambda m, x: x.size(1) // 2 if x.size(1) > 5 else 1)
    _, proto = check(Net(forward, inner=Inner(other_length), padding=Inner(pad_to_even), counting=counting))
    assert "If" in operators(proto.graph)


def test_sides_that_compute_the_same_need_no_if():
    def forward(m, x):
        x = x.transpose(0, 1)
        if x.shape[1] >= 64:
            x = x.contiguous()
        return m.a(x)

    assert operators(check(Net(forward))[1].graph) == ["Transpose", "MatMul", "Add"]


def test_sizes_that_only_one_side_needs_equal():
    assert_roundtrip(Net(pad_to_match), torch.randn(2, 6, 4), others=[torch.randn(1, 5, 4)])


def test_a_side_is_traced_at_a_size_that_suits_its_kernels():
    def forward(m, x):
        if rest := x.size(1) % 4:
            x = F.pad(x.mT, (0, 4 - rest), "reflect").mT
        return x

    assert_roundtrip(Net(forward), torch.randn(2, 4, 4), others=[torch.randn(1, 9, 4)])


def test_what_both_sides_share_is_written_once():
    def forward(m, x):
        negate = bool(x.sum() > 0)
        y = m.a(x)
        return m.b(-y if negate else y)

    assert operators(check(Net(forward))[1].graph).count("MatMul") == 2


def test_a_row_of_branches_costs_their_sum():
    calls = itertools.count()

    def forward(m, x):
        next(calls)
        for layer in m.layers:
            if x.mean() > 0:
                x = layer(x) - 1
        return x

    model = Net(forward, layers=nn.ModuleList(nn.Linear(4, 4) for _ in range(20)))
    proto = roundtrip.to_onnx(model, torch.randn(2, 4), check=False)
    assert next(calls) < 10
    assert [node.op_type for node in proto.graph.node].count("If") == 20
    check(model)


def test_layer_drop_trains_alike():
    def forward(m, x):
        for layer in m.layers:
            skip = m.training and torch.rand([]) < 0.5
            if not skip:
                result = layer(x), None
                x = result[0]
            if skip:
                result = None, None
        return x

    layers = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2)) for _ in range(12))
    model = Net(forward, layers=layers)
    back, proto = check(model)
    assert "If" not in operators(proto.graph)
    x = torch.randn(3, 4)
    for seed in range(5):
        results = [(torch.manual_seed(seed), each.train()(x))[1] for each in (model, back)]
        assert torch.equal(*results)


class ActNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(4))
        self.register_buffer("initialised", torch.tensor(0, dtype=torch.uint8))

    def forward(self, x):
        if self.initialised.item() == 0:
            with torch.no_grad():
                self.shift.data.copy_(-x.mean(0))
            self.initialised.fill_(1)
        return x + self.shift


def test_a_norm_starts_from_its_first_batch():
    model, batches = ActNorm().eval(), torch.randn(3, 5, 4)
    proto = roundtrip.to_onnx(model, batches[0], shapes=[("batch", 4)])
    assert not model.initialised
    back, runtime, state = roundtrip.load(proto), Runtime(proto), {}
    for x in batches:
        results = runtime.run({"x": x, **state})
        state = {name.removeprefix("next."): item for name, item in results.items() if name != "output"}
        expected = model(x)
        assert torch.equal(back(x), expected)
        torch.testing.assert_close(results["output"], expected)


def test_a_buffer_that_one_side_replaces():
    def forward(m, x):
        if x.max() > m.peak:
            m.peak = x.max().detach()
        return x / m.peak

    model = Net(forward).eval()
    model.register_buffer("peak", torch.tensor(1.0))
    back, model = roundtrip.load(proto := roundtrip.to_onnx(model, torch.ones(2))), copy.deepcopy(model)
    assert roundtrip.to_onnx(back) == proto
    for x in torch.tensor([[0.5, 0], [3, 1], [2, 2]]):
        results = Runtime(proto).run({"x": x, "peak": model.peak})
        assert torch.equal(back(x), model(x))
        assert results["next.peak"] == back.peak == model.peak


def test_a_list_that_both_sides_add_to():
    class Adding(nn.Module):
        def forward(self, x, found):
            found.append(x * 2 if x.sum() > 0 else x.cos())
            return x

    def forward(m, x):
        found = [x]
        return m.a(m.adding(x, found)) + found[1] * len(found)

    model = Net(forward, adding=Adding()).eval()
    proto = roundtrip.to_onnx(model, torch.randn(2, 4))
    for x in (torch.ones(3, 4), -torch.ones(1, 4)):
        assert torch.equal(roundtrip.load(proto)(x), model(x))
        torch.testing.assert_close(Runtime(proto).run({"x": x})["output"], model(x))


def endless(m, x):
    while x.abs().max() > 1:
        x = x / 2
    return x


def sets_a_flag(m, x):
    if x.sum() > 0:
        m.seen = True
        return m.a(x)
    return x


def writes_a_choice(m, x):
    y = m.a(x)
    chosen = y if x.sum() > 0 else m.b(x)
    chosen += 1
    return chosen * y


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda m, x: x if x.sum() > 0 else x.sum(), "different dtypes or ranks"),
        (lambda m, x: (x, None) if x.sum() > 0 else (x, x), "different kinds of result"),
        (lambda m, x: torch.from_numpy(x.numpy() * 2) if x.sum() > 0 else x, "out of torch"),
        (endless, "loops on a tensor's values"),
        (sets_a_flag, "different things in `seen`"),
    ],
)
def test_sides_that_cannot_be_joined_are_refused(forward, reason):
    with pytest.raises(roundtrip.RoundtripError, match=rf"(?s){reason}.*test_branches.py:\d+"):
        roundtrip.to_onnx(Net(forward), torch.randn(2, 4))


def test_a_write_after_a_choice_reaches_the_chosen_tensor():
    check(Net(writes_a_choice))


def test_a_write_that_only_may_reach_another_name_is_refused():
    def forward(m, x):
        y = m.a(x)
        return m.choosing(y).add_(1) * y

    model = Net(forward, choosing=Net(lambda m, x: x if x.sum() > 0 else m.a(x)))
    with pytest.raises(roundtrip.RoundtripError, match="`clone` it in the branch"):
        roundtrip.to_onnx(model, torch.randn(2, 4))


def test_an_axis_is_specialised_where_its_sides_cannot_be_joined():
    model = Net(lambda m, x: x if x.shape[0] > 3 else x.sum())
    with pytest.warns(roundtrip.RoundtripWarning, match="axis 0 of `x` is fixed at 2"):
        roundtrip.to_onnx(model, torch.randn(2, 4))


def test_an_axis_is_specialised_where_its_other_side_has_no_nodes():
    model = Net(lambda m, x: m.a(x) if x.shape[0] < 8 else x * x.nonzero().sum())
    with pytest.warns(roundtrip.RoundtripWarning, match="axis 0 of `x` is fixed at 2"):
        roundtrip.to_onnx(model, torch.randn(2, 4), opset=7)


def test_a_side_that_needs_two_inputs_resized_together():
    class Windows(nn.Module):
        def forward(self, x, mask):
            if x.size(1) % 4:
                x, mask = (F.pad(y, (0, 4 - x.size(1) % 4), value=1) for y in (x, mask))
            assert mask.size(1) % 4 == 0
            return x.view(-1, 4).sum(1), mask.view(-1, 4).sum(1)

    assert_roundtrip(Windows(), tuple(torch.randn(2, 3, 9)), others=[tuple(torch.randn(2, 3, 8))])


def test_a_side_whose_assertion_fails_at_the_size_of_the_example():
    def forward(m, x):
        if x.mean() > 3:
            assert x.size(1) > 6
            return m.a(x) * x[:, 6:7]
        return m.b(x)

    with pytest.raises(roundtrip.RoundtripError, match=r"one of them fails \(AssertionError"):
        roundtrip.to_onnx(Net(forward), torch.randn(2, 5, 4))
    assert_roundtrip(
        Net(forward), torch.randn(2, 8, 4), others=[torch.randn(1, 9, 4) + 9, torch.randn(2, 3, 4)]
    )


def test_a_side_that_works_at_few_sizes_is_not_dropped():
    def forward(m, x):
        return x.view(-1, 211, 4).sum(1) if x.size(1) > 100 else x.sum(1)

    with pytest.warns(roundtrip.RoundtripWarning, match="axis 1 of `x` is fixed at 5"):
        roundtrip.to_onnx(Net(forward), torch.randn(1, 5, 4))


def test_a_side_that_only_far_sizes_take():
    def forward(m, x):
        return x + 1 if x.size(1) // 32 % 7 else x - 1

    assert_roundtrip(Net(forward), torch.randn(1, 64), others=[torch.randn(1, 224), torch.randn(1, 8)])


@pytest.mark.parametrize(
    "holds",
    [
        lambda h, w: 11 < w < 14,
        lambda h, w: w % 7 == 3 and w % 11 == 5,
        lambda h, w: h > w and w > 100,
        lambda h, w: h * w == 391,
        lambda h, w: all([h > 100, w > 100, not h == 1]),  # noqa: SIM201
    ],
)
def test_a_side_behind_several_conditions(holds):
    first, *others = (torch.randn(shape) for shape in [(6, 5), (3, 12), (3, 38), (130, 120), (17, 23)])
    assert_roundtrip(Net(lambda m, x: x + 1 if holds(*x.shape) else x), first, others=others)


def test_sides_behind_a_bound_on_a_product():
    def forward(m, x):
        h, w = x.shape[1:]
        if h * w < 65536 or x.numel() >= 131072:
            return x
        return x + (1 if w < 2 else 2) + (4 if h < 2 else 8)

    shapes = [(1, 1, 70000), (1, 70000, 1), (1, 300, 300), (2, 300, 300), (1, 1, 1)]
    assert_roundtrip(Net(forward), torch.randn(2, 6, 5), others=[*map(torch.randn, shapes)])


def test_a_condition_that_always_holds_needs_no_if():
    model = Net(lambda m, x: m.a(x) if (x.size(1) + 6) // 7 * 7 >= x.size(1) else x)
    assert "If" not in operators(check(model)[1].graph)


def test_a_condition_that_may_not_always_hold_is_named():
    model = Net(lambda m, x: x + 1 if x.size(1) ** 2 == 2 * x.size(0) ** 2 else x)
    with pytest.warns(roundtrip.RoundtripWarning, match="the file holds only where"):
        roundtrip.to_onnx(model, torch.randn(2, 5))


def test_a_while_on_a_size_specialises_it():
    def forward(m, x):
        while x.size(1) > 4:
            x = x[:, ::2]
        return x

    with pytest.warns(roundtrip.RoundtripWarning, match="axis 1 of `x` is fixed at 5"):
        roundtrip.to_onnx(Net(forward), torch.randn(2, 5))


@pytest.mark.parametrize(("writes", "count"), [(False, 4), (True, 10)])
def test_a_second_name_adds_branches_only_if_it_is_written(writes, count):
    def forward(m, x):
        skip = x = x * 1
        for layer in [m.a, m.b] * 2:
            if x.mean() > 0:
                x = layer(x) + x
        return (x.add_(1) if writes else x) + skip

    assert operators(check(Net(forward))[1].graph).count("If") == count


def test_lengths_that_only_one_side_needs_equal():
    class Pooling(nn.Module):
        def forward(self, x, y):
            return torch.stack([x, y]).sum() if x.sum() > 0 else x.sum() / x.size(0) + y.sum() / y.size(0)

    proto, x, y = roundtrip.to_onnx(Pooling(), tuple(torch.ones(2, 5))), -torch.ones(3), torch.ones(7) * 2
    assert Runtime(proto)([x, y]) == [Pooling()(x, y)]
    assert roundtrip.to_onnx(roundtrip.load(proto)) == proto


def test_a_size_that_only_one_side_needs_is_checked_on_the_other():
    model = Net(lambda m, x: m.a(x).sum() if x.sum() > 0 else x.sum() / x.size(0))
    with pytest.warns(roundtrip.RoundtripWarning, match="axis 0 of `x` is fixed at 4"):
        back = roundtrip.load(roundtrip.to_onnx(model, torch.ones(4)))
    with pytest.raises(roundtrip.RoundtripError, match="axis 0 fixed at 4"):
        back(-torch.ones(3))


def test_a_side_may_rely_on_the_size_that_it_tests_for():
    def forward(m, x):
        return x + (m.table if x.size(1) == 8 else F.interpolate(m.table.mT, x.size(1)).mT)

    check(Net(forward, table=nn.Parameter(torch.randn(1, 8, 1))))


def test_a_draw_that_cannot_be_kept_is_found_on_either_side():
    model = Net(lambda m, x: x * random.choice([2, 3]) if x.mean() > 9 else x)
    with pytest.raises(roundtrip.RoundtripError, match="draws a random number outside torch"):
        roundtrip.to_onnx(model, torch.randn(2, 4))


def test_a_reshape_that_is_a_view_after_only_one_side():
    def forward(m, x):
        y = x * 2
        if x.sum() > 0:
            y = y.T
        if x.max() > -9:
            y.reshape(-1).add_(1)
        return y

    proto = roundtrip.to_onnx(Net(forward), shapes=[(3, 3)])
    for x in (torch.rand(3, 3), -torch.rand(3, 3)):
        assert torch.equal(*Runtime(proto)([x]), forward(None, x))


def resized_to_fit(x, y):
    return torch.cat([x, y if x.shape == y.shape else F.interpolate(y, size=x.shape[2:])], 1)


def padded_to_fit(x, y):
    if y.size(2) < x.size(2):
        y = F.pad(y, (0, x.size(2) - y.size(2)))
    return x + y[..., : x.size(2)]


def by_lengths(x, y):
    return x.mean(2) - y.mean(2) if x.size(2) != y.size(2) else x.mean(2) + y.mean(2)


@pytest.mark.parametrize("function", [padded_to_fit, by_lengths])
def test_a_branch_that_compares_two_inputs_keeps_the_side_that_the_example_misses(function):
    first, *others = (
        (torch.randn(2, 3, a), torch.randn(2, 3, b)) for a, b in [(4, 4), (4, 6), (7, 5), (5, 5)]
    )
    assert_roundtrip(function, first, others=others)


def test_compared_axes_that_a_later_call_needs_equal_are_checked():
    back = assert_roundtrip(resized_to_fit, (torch.randn(2, 3, 4), torch.randn(2, 3, 4)))
    with pytest.raises(roundtrip.RoundtripError, match="axis 2 has to be 4"):
        back(torch.randn(2, 3, 4), torch.randn(2, 3, 6))
    unlike, alike = ((torch.randn(2, 3, 4), torch.randn(2, 3, n)) for n in (6, 4))
    assert_roundtrip(resized_to_fit, unlike, others=[alike])


@pytest.mark.parametrize("sign", [1, -1])
def test_a_caller_that_asks_whether_a_branch_has_passed_its_argument_on(sign):
    def forward(m, x):
        z = m.child(x)
        return z if z is x else z + 1

    x = sign * torch.ones(2, 5, 4)
    with pytest.raises(roundtrip.RoundtripError, match="may test that with `is`"):
        roundtrip.to_onnx(Net(forward, child=Net(lambda m, x: x if x.sum() > 0 else x * 2)), x)
    check(Net(forward, child=Net(lambda m, x: x * 3 if x.sum() > 0 else x * 2)))
