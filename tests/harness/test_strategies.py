"""The strategies reach what they promise, and a failure comes out small and reproducible."""

from itertools import count

import pytest
import torch
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from torch import nn

from roundtrip.ir.layers import CONTAINERS, LAYERS
from roundtrip.testing import Layer, graphs, models
from roundtrip.testing.cases import IMPORTS, execute
from roundtrip.testing.idioms import ACTIVATIONS, CALLS, STATE
from roundtrip.testing.layer_strategies import STOCK, defaults_of, ranks_of, stock_layer
from roundtrip.testing.module_drafts import DraftStep, ModuleDraft
from tests.harness import planted
from tests.harness.properties import Property, round_trip

NAMES = execute(IMPORTS, {})


def accepted(step, shape):
    return ModuleDraft([torch.randn(shape)], dict(NAMES), count()).attempt(step)


def test_every_layer_is_drawn_or_is_a_container():
    assert set(LAYERS) - {cls.__name__ for cls in STOCK} == {*CONTAINERS, "Fused"}


@pytest.mark.parametrize("cls", STOCK, ids=lambda cls: cls.__name__)
def test_every_setting_is_drawn_in_a_layer_that_runs(cls):
    shape = (3, 4, 4, 4, 4)[: (ranks_of(cls) or (3,))[0]]
    missing = {"the layer itself", *defaults_of(cls)}

    def note(layer):
        call = f"x = {layer.call.format('self.layer')}.reshape(-1, 1)"
        if missing & {"the layer itself", *layer.kwargs} and accepted(
            DraftStep([call], [f"self.layer = {layer}"]), shape
        ):
            missing.difference_update({"the layer itself"}, layer.kwargs)

    drawn = Property(note, st.tuples(st.composite(lambda draw: stock_layer(cls, draw, torch.ones(shape)))()))
    for seed in range(300):
        if missing:
            drawn.try_seed(seed)
    assert missing == set()


def test_every_idiom_runs():
    steps = [DraftStep(line.split("; ")) for line in ACTIVATIONS + CALLS]
    steps += [DraftStep(forward.format("a", 4).split("; "), [init.format("a", 4)]) for init, forward in STATE]
    assert [step for step in steps if not accepted(step, (2, 4, 4, 4))] == []


@pytest.mark.parametrize("text", ["torch.autograd.Function", "nn.utils."])
def test_training_idioms_are_drawn_and_kept(text):
    brief = settings(max_examples=500, derandomize=True, database=None, phases=[Phase.generate])
    find(models([nn.Linear], max_steps=2), lambda case: text in case.source, settings=brief).check()


class Swish(nn.Module):
    def __init__(self, beta):
        super().__init__()
        self.beta = beta

    def forward(self, x):
        return x * torch.sigmoid(self.beta * x)


def swish(draw, x):
    return Layer(Swish, beta=draw(st.sampled_from([1.0, 2.5])))


def test_a_layer_of_ones_own():
    case = find(models([], extra=[swish]), lambda case: "Swish(beta=2.5)" in case.source)
    assert any(isinstance(module, Swish) for module in case.model.modules())
    assert f"from {__name__} import Swish" in case.source
    case.check()


@settings(max_examples=5)
@given(models(), graphs())
def test_a_case_is_what_its_source_makes(case, graph):
    again = execute([case.source], {})
    torch.testing.assert_close(again["model"].state_dict(), case.model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(again["inputs"], case.inputs, rtol=0, atol=0)
    assert execute([graph.source], {})["proto"] == graph.proto


def test_a_failure_shrinks_and_prints_its_code():
    narrow = Property(round_trip.check, st.tuples(models([nn.Tanh, nn.LeakyReLU]), st.just(20)))
    with planted.export_rule_ignoring("F.leaky_relu", "negative_slope", 0.01)():
        with pytest.raises(AssertionError, match="onnxruntime") as caught:
            for seed in range(100):
                narrow.try_seed(seed, shrink=True)
        code = next(note for note in caught.value.__notes__ if note.startswith("To reproduce:")).partition(
            "\n"
        )[2]
        with pytest.raises(AssertionError, match="onnxruntime"):
            execute([code], {})
    model = execute([code], {})["model"]
    assert len(list(model.children())) <= 2, code


def test_the_planted_faults_still_fit_the_code():
    assert len(planted.FAULTS) == 20
    for fault in planted.FAULTS:
        with fault.plant():
            pass
