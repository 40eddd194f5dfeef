"""A Python loop over a dynamic axis stays a loop."""

import collections
import itertools

import pytest
import torch
from torch import nn

import roundtrip
from roundtrip.onnx.runtime import Runtime
from roundtrip.testing import assert_roundtrip
from tests.saving.test_branches import check, operators
from tests.saving.test_code import Net


def cell_over_time(m, x):
    h, outputs = x.new_zeros(x.size(0), 4), []
    for t in range(x.size(1)):
        h = m.cell(x[:, t], h)
        outputs.append(h)
    return torch.stack(outputs, 1), h


def starts_with_none(m, x):
    state, outputs = None, []
    for row in x.unbind(1):
        state = m.lstm(row, state)
        outputs += [m.a(state[0]).unsqueeze(1)]
    return torch.cat(outputs, dim=1).view(x.size(0), -1), state[1]


def fills_a_tensor(m, x):
    out = torch.zeros_like(x)
    for t in range(x.size(1)):
        out[:, t] = m.a(x[:, t]) * t
    return out


def backwards(m, x):
    h, outputs = x[:, 0] * 0, []
    for t in range(x.size(1) - 1, -1, -1):
        h = m.a(h + x[:, t]).tanh()
        outputs.insert(0, h)
    return torch.stack(outputs, -1)


def total(m, x):
    result = 0
    for at, row in enumerate(x):
        result += m.a(row) / (at + 1)
    return result


def first_round_differs(m, x):
    outputs = []
    for t in range(x.size(1)):
        h = m.a(x[:, t : t + 1]) if t == 0 else m.b(x[:, t : t + 1] + outputs[-1])
        outputs.append(h.squeeze(1).unsqueeze(1))
    return torch.cat(outputs, 1)


def from_the_second(m, x):
    outputs = [x[:, 0]]
    for t in range(1, x.size(1)):
        outputs.append(x[:, t] + 0.5 * outputs[-1])
    return torch.stack(outputs, 1)


def nested(m, x):
    rows = []
    for sample in x:
        h = sample[0] * 0
        for step in sample:
            h = m.a(h + step).tanh()
        rows.append(h)
    return torch.stack(rows)


def indexed_slices(m, x):
    steps = x.unbind(1)
    for t in range(len(steps)):
        last = m.a(steps[t])
    return last


def branching_child(m, x):
    return torch.stack([m.choosing(row) for row in x])


def between_branches(m, x):
    x = x * 2 if x.size(1) > 4 else x
    x, h = cell_over_time(m, m.b(x) if x.sum() > 0 else x)
    return x + h[:, None] if h.mean() > 0 else x


def drops_its_start(m, x):
    states = [x[:, 0] * 0]
    for row in x.unbind(1):
        states.append(m.a(states[-1] + row).tanh())
    return torch.stack(states[1:], 1)


def may_assign_nothing(m, x):
    h, scale = x[:, 0], 1
    for t in range(1, x.size(1)):
        h, scale = h + x[:, t], 2
    return h * scale


def may_have_no_round(m, x):
    variation = 0
    for t in range(x.size(1) - 1):
        variation += (x[:, t] - x[:, t + 1]).abs().mean()
    return m.a(x) + variation


LOOPS = [
    lambda m, x: x[0] + sum(m.a(row) for row in x[1:]),
    *(cell_over_time, starts_with_none, fills_a_tensor, backwards, total, first_round_differs),
    *(may_assign_nothing, may_have_no_round),
    *(from_the_second, nested, indexed_slices, branching_child, between_branches, drops_its_start),
    lambda m, x: torch.cat([m.a(part) for part in reversed(x.chunk(x.size(1), 1))], 1),
    lambda m, x: torch.cat([a * b for a, b in zip(x, m.a(x))]),
    lambda m, x: torch.stack([a * b for a, b in zip(x, m.a(x), strict=True)], out=None, dim=1),
    lambda m, x: sum(m.a(x[:, t]) for t in range(0, x.size(1), 2)),
    lambda m, x: torch.cat([m.a(part) for part in x.split(1, dim=1)], 1),
    lambda m, x: torch.stack([x[:, : t + 1].mean(1) for t in range(x.size(1))]),
]


def net(forward):
    class Choosing(Net):
        pass

    choosing = Choosing(lambda m, x: m.a(x) if x.sum() > 0 else x)
    return Net(forward, cell=nn.GRUCell(4, 4), lstm=nn.LSTMCell(4, 4), choosing=choosing)


@pytest.mark.parametrize("forward", LOOPS)
def test_a_loop_is_kept(forward):
    assert "Loop" in operators(check(net(forward))[1].graph)


@pytest.mark.parametrize("forward", [cell_over_time, starts_with_none])
def test_from_an_example_of_one_round(forward):
    assert_roundtrip(net(forward), torch.randn(1, 1, 4), others=[torch.randn(3, 6, 4)])


def counts_its_rounds(m, x):
    result, count = x[:, 0], 0
    for row in x.unbind(1):
        result, count = result + row, count + 1
    return result / count


def takes_part_of_its_list(m, x):
    rows = []
    for row in x.unbind(1):
        rows.append(m.a(row))
    return torch.stack(rows[1:])


def stops_early(m, x):
    for row in x.unbind(1):
        return m.a(row)


def grows(m, x):
    out = x[:, :1]
    for t in range(x.size(1)):
        out = torch.cat([out, x[:, t, None]], 1)
    return out


def queues(m, x):
    queue = [x[:, 0] * 0] * 3
    for t in range(x.size(1)):
        queue.append(m.a(queue.pop(0) + x[:, t]))
    return queue[-1]


def measures_its_list(m, x):
    rows = [x[:, t] for t in range(x.size(1))]
    return torch.stack(rows).sum(0) / len(rows)


def steps(m, x):
    return [m.a(row) for row in x.unbind(1)]


def keeps_a_window(m, x):
    window = collections.deque(maxlen=30)
    for row in x.unbind(1):
        window.append(m.a(row))
    return torch.stack([*window])


def counts_in_an_attribute(m, x):
    m.count, h = 0, x[:, 0]
    for row in x.unbind(1):
        m.count += 1
        h = h + row if m.count < 30 else h
    return h


def counts_in_an_iterator(m, x):
    count, h = itertools.count(), x[:, 0]
    for row in x.unbind(1):
        h = h + row if next(count) < 30 else h
    return h


def writes_its_last(m, x):
    rows = steps(m, x)
    rows[-1].zero_()
    return torch.stack(rows)


def replaces_a_buffer(m, x):
    for row in x.unbind(1):
        m.level = m.level + row.sum().detach()
    return x


UNEVEN = [
    *(keeps_a_window, counts_in_an_attribute, counts_in_an_iterator, writes_its_last),
    replaces_a_buffer,
    lambda m, x: torch.stack(steps(m, x)[:30]),
    lambda m, x: steps(m, x)[1],
    lambda m, x: x * (len(steps(m, x)) == 13),
    lambda m, x: x * sum(1 for _ in steps(m, x)),
    lambda m, x: sum(itertools.islice((m.a(row) for row in x.unbind(1)), 30)),
    *(counts_its_rounds, takes_part_of_its_list, stops_early, grows, queues, measures_its_list),
    lambda m, x: sum((m.a if t % 2 else m.b)(x[:, t]) for t in range(x.size(1))),
    lambda m, x: sum(x[:, t] * [1, 2, 3, 4, 5][t] for t in range(x.size(1))),
    lambda m, x: sum([m.a(row) for row in x.unbind(1)]),
]


@pytest.mark.parametrize(
    ("forward", "checked"),
    [(forward, False) for forward in UNEVEN]
    + [(lambda m, x: torch.stack([m.a(row) for row in x.unbind(1)][:2]), True)],
)
def test_rounds_that_differ_specialise_the_axis(forward, checked):
    model, x = net(forward).eval(), torch.randn(2, 5, 4)
    model.register_buffer("level", torch.tensor(0.0))
    with pytest.warns(roundtrip.RoundtripWarning, match="axis 1 of `x` is fixed at 5"):
        back = roundtrip.load(roundtrip.to_onnx(model, x, check=checked))
    assert torch.equal(back(x[:1]), model(x[:1]))


def test_a_strict_zip_still_checks_its_lengths():
    class Pairs(nn.Module):
        def forward(self, x, y):
            return torch.stack([a * b for a, b in zip(x, y, strict=True)])

    back = assert_roundtrip(Pairs(), tuple(torch.randn(2, 3, 4)), others=[tuple(torch.randn(2, 5, 4))])
    with pytest.raises(roundtrip.RoundtripError):
        back(torch.randn(3, 4), torch.randn(5, 4))


def test_a_loop_that_may_have_no_round_is_saved_again_from_its_nodes():
    def steps(x):
        return torch.stack([x[:, 0], *[x[:, t] - x[:, t - 1] for t in range(1, x.size(1))]], 1)

    proto = roundtrip.to_onnx(steps, torch.randn(2, 5, 3))
    del proto.metadata_props[:]
    runtime = Runtime(roundtrip.to_onnx(roundtrip.load(proto)))
    for x in (torch.randn(4, 1, 2), torch.randn(4, 3, 2)):
        torch.testing.assert_close(runtime([x])[0], steps(x))
