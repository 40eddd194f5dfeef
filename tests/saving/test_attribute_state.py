"""State that a model carries from call to call in plain attributes."""

import copy
import math
import warnings

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import roundtrip
from roundtrip.errors import CallError, ExportError
from roundtrip.testing import assert_roundtrip


class Stateful(nn.Module):
    def __init__(self, step, **attributes):
        super().__init__()
        self.linear, self.step = nn.Linear(3, 3), step
        vars(self).update(attributes)

    def forward(self, x):
        return self.step(self, self.linear(x))


def annealed(self, x):
    self.iter += 1
    return x / (1 + max(5.0, 1500.0 / (1 + 0.1 * self.iter)))


def scheduled(self, x):
    self.iter += 1
    share = float(2 / (1 + np.exp(-self.iter / 10)) - 1)
    return x * share + math.cos(self.iter) * math.exp(-self.iter) / (1 - 0.9**self.iter)


def warmed_up(self, x):
    self.iter += 1
    return x.relu() if self.iter > 7 else x * 2


def decayed(self, x):
    if self.training:
        self.tau *= 0.9
    return x / self.tau


def initialised(self, x):
    if not self.initialized:
        self.linear.bias.data.copy_(-x.detach().mean(0))
        self.initialized = True
    return x + self.linear.bias


def averaged(self, x):
    if self.training:
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
    return x - self.mean


def recurrent(self, x):
    if self.hidden is None:
        self.hidden = torch.zeros_like(x), torch.ones_like(x)
    h, c = self.hidden
    self.hidden = (x + c).tanh().detach(), h
    return x + h


def first_seen(self, x):
    if not hasattr(self, "first"):
        self.first = x.detach().mean(0)
    return x - self.first


def differenced(self, x):
    y = x if self.count == 0 else x - self.last
    self.last, self.count = x.detach().sum(0), self.count + 1
    return y


def locked_dropout(self, x):
    if not self.training:
        return x
    if self.restart:
        self.noise, self.restart = torch.empty_like(x[0]).bernoulli_(0.5), False
    return x * self.noise


def swapped(self, x):
    self.pair[:] = self.pair[1], self.pair[0] + x.detach().mean(0)
    return x * self.pair[0]


def tracked(self, x):
    self.peak = 0.5 * self.peak + x.abs().max().item()
    return x / self.peak


def remembered(self, x):
    if self.training:
        self.scale = x.detach().abs().mean(0)
    return x / self.scale


def counted_in_training(self, x):
    if self.training:
        self.steps += 1
        return x
    return x * self.steps


def marked_in_eval(self, x):
    if not self.training:
        self.was_evaluated = True
    return x * 2 if self.training and self.was_evaluated else x


class Parent(nn.Module):
    """It calls its child twice, and changes the child's state."""

    def __init__(self):
        super().__init__()
        self.child, self.calls = Stateful(averaged, mean=torch.zeros(3)), 0

    def forward(self, x):
        self.calls += 1
        self.child.mean = self.child.mean * (self.calls % 3)
        return self.child(self.child(x)) + self.child.mean


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


MODELS = {
    "annealed": lambda: Stateful(annealed, iter=0),
    "scheduled": lambda: Stateful(scheduled, iter=0),
    "warmed_up": lambda: Stateful(warmed_up, iter=0),
    "decayed": lambda: Stateful(decayed, tau=2.0),
    "initialised": lambda: Stateful(initialised, initialized=False),
    "averaged": lambda: Stateful(averaged, mean=torch.zeros(3)),
    "averaged_from_zero": lambda: Stateful(averaged, mean=0),
    "recurrent": lambda: Stateful(recurrent, hidden=None),
    "first_seen": lambda: Stateful(first_seen),
    "differenced": lambda: Stateful(differenced, count=0, last=None),
    "locked_dropout": lambda: Stateful(locked_dropout, restart=True),
    "swapped": lambda: Stateful(swapped, pair=[torch.ones(3), torch.zeros(3)]),
    "tracked": lambda: Stateful(tracked, peak=1.0),
    "remembered": lambda: Stateful(remembered, scale=torch.ones(3)),
    "counted_in_training": lambda: Stateful(counted_in_training, steps=1),
    "marked_in_eval": lambda: Stateful(marked_in_eval, was_evaluated=False),
    "parent": Parent,
    "stacked": lambda: nn.Sequential(*(Stateful(initialised, initialized=False) for _ in range(3))),
}
QUICK = ("warmed_up", "averaged", "recurrent", "counted_in_training")


def saved(model):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        proto = roundtrip.to_onnx(model, torch.randn(2, 3))
    return proto, [str(warning.message) for warning in caught]


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in MODELS])
def test_state_goes_on_from_call_to_call(name):
    model = MODELS[name]().eval()
    before = {path: dict(vars(module)) for path, module in model.named_modules()}
    proto, notices = saved(model)
    for path, module in model.named_modules():
        assert vars(module).keys() == before[path].keys()
        assert all(item is before[path][key] for key, item in vars(module).items())
    assert ["for its next call" in notice for notice in notices] == [True] * (name == "recurrent")
    back, again = roundtrip.load(proto), copy.deepcopy(model)
    assert list(back.state_dict()) == list(model.state_dict())
    assert roundtrip.compare(model, back) == []
    assert roundtrip.to_onnx(back).SerializeToString() == proto.SerializeToString()

    batch = 2 if notices else 5
    for seed, training in enumerate([False] * 2 + [True] * 4 + [False] * 4 + [True]):
        x, results = torch.randn(batch, 3), []
        for each in (model, back):
            torch.manual_seed(seed)
            y = each.train(training)(x)
            results.append([y, *torch.autograd.grad(y.square().sum(), list(each.parameters()))])
        assert all(map(torch.equal, *results))

    session, state = onnxruntime.InferenceSession(proto.SerializeToString()), {}
    for _ in range(10):
        x = torch.randn(batch, 3)
        y, *rest = session.run(None, {session.get_inputs()[0].name: x.numpy()} | state)
        state = {out.name.removeprefix("next."): new for out, new in zip(session.get_outputs()[1:], rest)}
        state = {given.name: state[given.name] for given in session.get_overridable_initializers()}
        torch.testing.assert_close(torch.from_numpy(y), again(x))


def test_state_that_is_no_single_buffer_cannot_be_set():
    back = roundtrip.load(saved(MODELS["initialised"]())[0])
    with pytest.raises(CallError, match="`initialized` cannot be set"):
        back.initialized = False


def test_state_that_grows_is_refused():
    def growing(self, x):
        self.seen = torch.cat([self.seen, x.detach().mean(0, keepdim=True)])
        return x - self.seen.mean(0)

    model = Stateful(growing, seen=torch.zeros(1, 3))
    with pytest.raises(ExportError, match="`seen`, and it gets another length or shape"):
        saved(model)
    assert model.seen.shape == (1, 3) and "seen" not in vars(Stateful)


@pytest.mark.slow
def test_the_harness_and_verify_take_such_a_model():
    model, x = MODELS["differenced"]().eval(), torch.randn(2, 3)
    assert_roundtrip(model, x)
    assert roundtrip.verify(model, roundtrip.to_onnx(model, x), x).ok and model.count == 0


def test_a_method_changes_what_forward_reads():
    class Scheduled(Stateful):
        def advance(self, x):
            self.level += 1
            return x + 1

    model, x = Scheduled(lambda self, x: x * self.level, level=1).eval(), torch.randn(2, 3)
    back = roundtrip.load(roundtrip.to_onnx(model, x, methods={"advance": x}))
    for _ in range(3):
        assert torch.equal(back(x), model(x))
        model.advance(x), back.advance(x)


def test_a_buffer_is_still_read_after_it_is_replaced():
    class Delta(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("last", torch.tensor(0.0))

        def forward(self, x):
            last, self.last = self.last, x.sum()
            return x - last

    model = Delta()
    back = roundtrip.load(roundtrip.to_onnx(model, torch.ones(2)))
    for x in torch.randn(3, 2):
        assert torch.equal(back(x), model(x))


def test_a_size_that_is_left_for_later_calls_is_refused():
    class Longest(nn.Module):
        longest = 0

        def forward(self, x):
            self.longest = max(self.longest, x.size(0))
            return x / self.longest

    with pytest.raises(roundtrip.RoundtripError, match="calls of changing sizes"):
        roundtrip.to_onnx(Longest(), torch.ones(5))


def test_a_log_whose_length_matters_late_is_refused():
    class Logging(nn.Module):
        def __init__(self):
            super().__init__()
            self.log = []

        def forward(self, x):
            self.log.append(x.sum())
            return x * 2 if len(self.log) > 10 else x

    with pytest.raises(roundtrip.RoundtripError, match="left in its attribute `log`"):
        roundtrip.to_onnx(Logging(), torch.ones(5))


def test_a_number_that_only_one_side_changes():
    def step(m, y):
        if (peak := y.max().item()) > m.best:
            m.best = peak
        return y / m.best

    model = Stateful(step, best=0.5).eval()
    back = roundtrip.load(roundtrip.to_onnx(model, torch.zeros(2, 3)))
    for x in torch.randn(6, 2, 3) * 9:
        assert torch.equal(back(x), model(x))
    assert back.best == model.best > 0.5


def test_a_write_into_a_tensor_that_two_attributes_share_is_refused():
    def step(m, y):
        if m.h is None:
            m.h = m.c = y.detach().sum()
        m.h += 1
        return y + m.c

    with pytest.raises(ExportError, match="two attributes share"):
        roundtrip.to_onnx(Stateful(step, h=None, c=None), torch.zeros(2, 3))
