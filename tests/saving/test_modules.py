"""Modules that do more than call their children."""

import pytest
import torch
from torch import nn

import roundtrip
from tests.saving.test_code import Net, check


def in_eval_mode(m, x):
    m.frozen.eval()
    return m.a(m.frozen(x))


def one_layer_in_eval_mode(m, x):
    m.frozen[1].eval()
    return m.frozen(x)


def with_other_settings(m, x):
    m.frozen[1].p = 0.1
    return m.frozen(x)


def with_other_weights(m, x):
    return torch.func.functional_call(m.frozen, {"0.weight": m.b.weight * 2}, x)


def masks_its_weights(m, x):
    m.a.weight.data *= torch.ones(4, 4).tril()
    m.b.weight.data = m.b.weight.clamp(-0.2, 0.2)
    return m.b(m.a(x))


def profiled(m, x):
    with torch.profiler.record_function("layer"):
        return m.a(x)


@pytest.mark.parametrize(
    "forward",
    [
        in_eval_mode,
        one_layer_in_eval_mode,
        with_other_settings,
        with_other_weights,
        masks_its_weights,
        profiled,
    ],
)
def test_layers_that_forward_changes(forward):
    inner = Net(lambda m, x: m.a(x) * (2 if m.training else 3))
    check(Net(forward, frozen=nn.Sequential(nn.Linear(4, 4), nn.Dropout(), inner)))


class Doubled(nn.Linear):
    def __call__(self, x):
        return super().__call__(x + 1) * 2


@pytest.mark.parametrize("wrap", [lambda layer: layer, nn.Sequential])
def test_a_class_with_its_own_call(wrap):
    check(wrap(Doubled(4, 4)))


@pytest.mark.parametrize("value", [0, 1])
@pytest.mark.parametrize("test", [lambda on: on, lambda on: on.item() == 1])
def test_a_switch_in_a_buffer_is_kept_as_it_stands(test, value):
    model = Net(lambda m, x: m.a(x) if test(m.on) else m.b(x))
    model.register_buffer("on", torch.tensor(value))
    back = check(model)
    back.on.fill_(1 - value)
    with pytest.raises(roundtrip.RoundtripError, match="its buffers"):
        back(torch.ones(2, 5, 4))


def test_a_switch_that_forward_flips_keeps_both_sides():
    def forward(m, x):
        if not m.ready:
            m.ready.fill_(True)
            return x
        return m.a(x)

    model = Net(forward)
    model.register_buffer("ready", torch.tensor(False))
    back, x = check(model), torch.ones(2, 5, 4)
    assert torch.equal(back(x), x)
    assert torch.equal(back(x), model.a(x))


def test_a_module_from_torch_export_is_refused():
    x = torch.ones(2, 4)
    with pytest.raises(roundtrip.RoundtripError, match="module that it was made from"):
        roundtrip.to_onnx(torch.export.export(nn.Linear(4, 2), (x,)).module(), x)


def test_a_subclass_of_batch_norm_that_counts_its_batches():
    class Shifted(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x.mT) + 1

    check(Shifted(4, momentum=None), [(2, 5, 4), (3, 7, 4)])
