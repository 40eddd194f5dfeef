"""`assert_roundtrip` notices each broken promise by itself, and takes what `save` takes."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch import nn

import roundtrip
from roundtrip.ir.interface import interface_of
from roundtrip.testing import assert_roundtrip, assertions
from roundtrip.testing.reference import Reference

X = torch.linspace(-1, 1, 12).view(3, 4).sin()


class Inner(nn.Module):
    def forward(self, x):
        return x + 1


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.inner = nn.Linear(4, 4), nn.Linear(4, 4), Inner()
        self.second.weight, self.again = self.first.weight, self.first
        self.norm, self.unused = nn.BatchNorm1d(4), nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        self.register_buffer("zero", torch.zeros(1), persistent=False)

    def forward(self, x):
        return self.norm(self.inner(self.second(self.first(x))))


def hooked(change):
    return lambda back: back.register_forward_hook(lambda module, _, y: change(module, y))


def wrong_alone(back):
    inside = []
    back.inner.register_forward_hook(lambda module, _, y: y + (not inside))
    back.register_forward_pre_hook(lambda *_: inside.append(True))
    back.register_forward_hook(lambda *_: inside.clear())


DAMAGE = {
    "tree: unused": lambda back: delattr(back, "unused"),
    "tree: sharing": lambda back: setattr(back, "again", nn.Linear(4, 4)),
    "layers: setting": lambda back: setattr(back.norm, "momentum", 0.2),
    "layers: type": lambda back: setattr(back.norm, "__class__", nn.SyncBatchNorm),
    "layers: the original's class": lambda back: setattr(back.inner, "__class__", Inner),
    "layers: mode": lambda back: back.train(),
    "weights: tie": lambda back: setattr(back.second, "weight", nn.Parameter(back.first.weight.clone())),
    "weights: one bit": lambda back: back.zero.neg_(),
    "weights: persistence": lambda back: back.register_buffer("zero", back.zero),
    "weights: memory format": lambda back: back.unused.to(memory_format=torch.contiguous_format),
    "weights: requires_grad": lambda back: back.unused.bias.requires_grad_(False),
    "outputs: last place": hooked(lambda _, y: y * (1 + 2**-23)),
    "outputs: other size": hooked(lambda _, y: y * (len(y) - 2)),
    "outputs: nesting": hooked(lambda _, y: (y,)),
    "custom modules: alone": wrong_alone,
    "training: result": hooked(lambda module, y: y + module.training),
    "training: gradient": hooked(lambda _, y: y + (y - y.detach())),
    "training: statistics": hooked(
        lambda module, y: module.norm.running_var.data.add_(module.training).sum() * 0 + y
    ),
    "fixed point: bytes": lambda back: interface_of(back).metadata.update(more="text"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_it_needs_no_help_from_compare(name):
    def load(*args, **kwargs):
        DAMAGE[name](back := roundtrip.load(*args, **kwargs))
        return back

    with (
        mock.patch.multiple(assertions, load=load, compare=lambda *_: []),
        pytest.raises(AssertionError, match=f"^{name.partition(':')[0]}: "),
    ):
        assert_roundtrip(Net(), X, others=[X[:2]])


def test_it_leaves_the_model_and_the_random_state_alone():
    model = Net()
    before, state = {name: x.clone() for name, x in model.state_dict().items()}, torch.get_rng_state()
    assert_roundtrip(model, X, others=[X[:1]])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and model.first.weight.grad is None and torch.equal(state, torch.get_rng_state())


def test_a_plain_function_with_keywords():
    layer = nn.Linear(4, 2)

    def function(x, *, shift, power=2):
        return {"y": layer(x) ** power + shift}

    assert_roundtrip(
        function, {"shift": torch.ones(()), "x": X}, others=[{"x": X[:1], "shift": torch.zeros(())}]
    )


def test_the_tolerance_widens_only_where_rounding_matters():
    norm, flat = nn.Sequential(nn.Tanh(), nn.LayerNorm(4, eps=1e-9)), 0.5 + X * 1e-4
    exact = norm.double()(flat.double()).float().detach()
    norm.float()
    assert (exact - norm(flat)).abs().max() > 1e-4
    assert Reference(norm, flat).differences([exact]) == []
    assert Reference(norm, flat).differences([exact + 0.5]) != []
    assert Reference(norm, X).differences([norm(X).detach() + 1e-4]) != []


def test_it_works_under_O_and_without_hypothesis():
    code = """if True:
        import sys
        sys.modules["hypothesis"] = None
        import torch, roundtrip.testing
        from roundtrip.testing import assertions
        model, x = torch.nn.Linear(2, 2), torch.ones(1, 2)
        roundtrip.testing.assert_roundtrip(model, x)
        assertions.load = lambda *_, **__: torch.nn.Linear(2, 2).eval()
        try:
            roundtrip.testing.assert_roundtrip(model, x)
        except AssertionError as error:
            print(error)
    """
    result = subprocess.run([sys.executable, "-O", "-c", code], capture_output=True, text=True, check=True)
    assert result.stdout.startswith("weights: ")
