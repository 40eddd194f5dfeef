"""What does not change a model's results does not change its code, nor how often it is traced."""

from unittest.mock import patch

import torch

import roundtrip
from roundtrip.testing import assert_roundtrip
from roundtrip.tracer.check.repeated_layers import LayerResults
from roundtrip.tracer.run import Run
from tests.saving.test_code import Net


def test_a_size_that_is_never_used_has_no_say_in_what_branches_share():
    def unused(m, x):
        if x.sum() > 0:
            x.size(0)
            return m.a(x).tanh()
        return m.a(x).sin()

    def plain(m, x):
        return m.a(x).tanh() if x.sum() > 0 else m.a(x).sin()

    model, x = Net(unused), torch.rand(2, 5, 4)
    back = assert_roundtrip(model, x, others=[-torch.rand(3, 6, 4)])
    model.function = plain
    assert roundtrip.compare(model, back) == []


def test_a_size_in_the_message_of_an_assertion_costs_no_trace():
    def plain(m, x):
        torch._assert(x.ndim == 3, "wrong shape")
        return m.a(x)

    def formatted(m, x):
        torch._assert(x.ndim == 3, f"wrong shape {x.size(1)} for {x.ndim}")
        return m.a(x)

    def traces(forward):
        with patch.object(Run, "trace", autospec=True, side_effect=Run.trace) as trace:
            roundtrip.to_onnx(Net(forward), torch.randn(2, 5, 4), check=False)
        return trace.call_count

    assert traces(formatted) == traces(plain) > 0


def test_the_check_computes_a_wide_layer_once_for_all_sides():
    layers, x, weight = LayerResults(), torch.randn(2, 4), torch.randn(3, 4, requires_grad=True)
    computed = []

    def result(x, call="linear"):
        return layers.result(call, [x, weight], lambda: computed.append(x) or x @ weight.T)

    result(x).zero_()
    again = result(x.clone())
    assert torch.equal(again, x @ weight.T) and again.requires_grad and len(computed) == 1
    assert torch.equal(result(x.add_(1)), x @ weight.T)
    result(x, "another call")
    assert len(computed) == 3
