"""Axes stay dynamic, and apart, where only the example's sizes suggest otherwise."""

import onnxruntime
import pytest
import torch
import torch.nn.functional as F

import roundtrip
from roundtrip.errors import CallError, ExportError, RoundtripWarning


def agrees(function, shapes, *others):
    data = roundtrip.to_onnx(function, tuple(map(torch.rand, shapes))).SerializeToString()
    back, session = roundtrip.load(data), onnxruntime.InferenceSession(data)
    for sizes in (shapes, *others):
        inputs = [*map(torch.rand, sizes)]
        feed = {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), inputs)}
        assert torch.equal(back(*inputs), function(*inputs))
        torch.testing.assert_close(torch.from_numpy(session.run(None, feed)[0]), function(*inputs))
    return back, data


BROADCASTS = {
    "own sizes": lambda a, b: (a + b).view(-1, 1) * a.new_ones(a.shape).sum() + torch.ones_like(b).sum(),
    "reshape": lambda a, b: (a + b).view(a.size(0), -1).exp() + b.flatten().sum(),
    "expand": lambda a, b: b.expand_as(a + b).sum(0) + a.expand((a * b).shape).sum(0),
    "buffers": lambda a, b: (a.exp().sin() + b.exp().sin()).cos() * a.tanh() - b.tanh(),
    "no shape rule": lambda a, b: torch.atan2(a, b).flatten() * torch.ones_like(b).sum(),
}


@pytest.mark.parametrize("name", BROADCASTS)
def test_either_of_two_sizes_that_were_broadcast_together_may_be_one(name):
    others = [(1, 4), (3, 4)], [(3, 4), (1, 4)], [(3, 1), (1, 5)]
    back, data = agrees(BROADCASTS[name], [(3, 4), (3, 4)], *others)
    assert roundtrip.to_onnx(back).SerializeToString() == data


def test_a_batch_may_be_broadcast_to_a_product_that_it_equals_in_the_example():
    def shifted(x, shifts):
        column = shifts.view(-1, 1)
        return (x.exp().sin() + column.exp().sin()).cos() * torch.ones_like(column).sum() + x.tanh()

    agrees(shifted, [(8, 1), (2, 4)], [(1, 1), (1, 4)], [(3, 1), (1, 1)])


def test_a_batch_that_is_broadcast_to_a_fixed_size_may_be_one():
    def scaled(x):
        return (x * torch.arange(4.0).view(4, 1)).flatten() + x.size(0)

    with pytest.warns(RoundtripWarning, match="axis 0 of `x` can only be 4 or 1"):
        agrees(scaled, [(4, 3)], [(1, 5)])
    with pytest.raises(ExportError, match="cannot keep axis 0 of `x` dynamic"):
        roundtrip.to_onnx(scaled, torch.rand(4, 3), shapes=[("batch", 3)])


def test_squeezing_a_dynamic_axis_drops_it_only_at_size_one():
    agrees(lambda x: x.squeeze((0, -1)).tanh() * 2, [(2, 3, 4)], [(1, 1, 4)], [(5, 1, 1)], [(1, 2, 1)])


def test_an_axis_is_fixed_if_squeezing_it_would_change_what_follows():
    with pytest.warns(RoundtripWarning, match="axis 1 of `x` is fixed at 3"):
        agrees(lambda x: x.squeeze(1).sum(1), [(2, 3, 4)], [(1, 3, 1)])


@pytest.mark.parametrize("loss", [F.mse_loss, F.smooth_l1_loss, F.binary_cross_entropy_with_logits])
def test_a_loss_takes_squeezed_tensors(loss):
    agrees(lambda a, b: loss(a.squeeze(), b.squeeze()), [(3, 2)] * 2, [(1, 2)] * 2, [(1, 1)] * 2)


def test_an_axis_is_fixed_if_text_that_is_made_of_it_matters():
    with pytest.warns(RoundtripWarning, match="axis 1 of `x` is fixed at 3.*makes text"):
        agrees(lambda x: x * {"3": 2.0}.get("%d" % x.size(1), 5.0), [(2, 3)], [(4, 3)])  # noqa: UP031


@pytest.mark.parametrize("use", [lambda x, xs: [x, *xs], lambda x, xs: [x] + xs, lambda x, xs: xs[1:]])
def test_an_axis_is_fixed_if_a_list_of_its_length_is_not_joined_as_it_is(use):
    with pytest.warns(RoundtripWarning, match="axis 1 of `x` is fixed at 3"):
        agrees(lambda x: torch.cat(use(x, [x] * x.size(1))), [(2, 3)], [(4, 3)])


def test_sizes_that_are_compared_after_broadcasting_have_to_stay_equal():
    back, data = agrees(
        lambda a, b: (a + b) * (2 if a.size(0) == b.size(0) else 3), [(3,), (3,)], [(5,), (5,)]
    )
    with pytest.raises(CallError):
        back(torch.rand(3), torch.rand(1))
    assert roundtrip.to_onnx(back).SerializeToString() == data


def test_a_view_by_the_batch_of_another_input_fixes_neither():
    def weighted(x, labels):
        return x * (labels.view(x.size(0), -1) @ torch.ones(3, 1))

    back, data = agrees(weighted, [(4, 2), (4, 3)], [(1, 5), (1, 3)], [(7, 2), (7, 3)])
    assert roundtrip.to_onnx(back).SerializeToString() == data


def test_a_reduction_over_a_selection():
    def forward(x):
        others = (x @ x.T)[~torch.eye(len(x), dtype=torch.bool)]
        return torch.logsumexp(others.view(len(x), -1), dim=1)

    agrees(forward, [(3, 4)], [(5, 4)])


def test_a_slice_up_to_a_vector_of_one_element():
    agrees(lambda x: x[: -(x[:1] > 0.5).sum(1) - 1, :], [(8, 4)], [(9, 3)])


def test_a_loss_on_a_selection():
    agrees(
        lambda x, y: F.binary_cross_entropy_with_logits(x[y > 0.2], y[y > 0.2]), [(8, 4)] * 2, [(9, 3)] * 2
    )
