import numpy as np
import pytest
import torch

from tests.operators.drawing import each_revision
from tests.operators.layers import check_trainable, maybe, real, revised, scalar
from tests.operators.runner import bind_node, check, make_node, run_reference


def epsilon(case):
    return revised(case, epsilon=case.pick(None, 1e-2))


@each_revision("BatchNormalization")
def test_batch_norm(case):
    x = real(case, 3, *case.shape(1, 3, empty=False))
    settings = epsilon(case) | case.flags("spatial", "training_mode")
    shape = x.shape[1:2] if settings.get("spatial", 1) else x.shape[1:]
    scale, bias, mean, variance = (real(case, *shape) for _ in range(4))
    if settings.get("training_mode"):
        check_trainable(case, x, scale, bias, mean, abs(variance), learning=[0, 1, 2], outputs=3, **settings)
    else:
        check_trainable(case, x, scale, bias, mean, abs(variance) + 0.1, **settings)


@each_revision("InstanceNormalization", "GroupNormalization")
def test_norm_by_channel(case):
    x = real(case, 2, 4, 5, *case.shape(0, 2, empty=False))
    check_trainable(case, x, real(case, 4), real(case, 4), **epsilon(case), **revised(case, num_groups=2))


def test_group_norm_has_a_scale_for_each_group_before_opset_21():
    # The revision is deprecated, so the runtimes no longer load it.
    x, scale, bias = np.random.default_rng(0).random((2, 6, 4), "f"), scalar([2, 3]), scalar([5, 7])

    def judge(model, feeds):
        groups = x.reshape(2, 2, -1)
        normal = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
        return [(normal * scale[:, None] + bias[:, None]).reshape(x.shape)]

    check("GroupNormalization", [x, scale, bias], 18, judge=judge, num_groups=2)


@each_revision("LayerNormalization", "RMSNormalization")
def test_norm_over_last_axes(case):
    x = real(case, *case.shape(0, 3, empty=False), 6)
    axis = case.axis(x.ndim)
    shape = case.pick(x.shape[axis:], case.broadcastable(list(x.shape[axis:])))
    biased = case.operator == "LayerNormalization"
    inputs = x, real(case, *shape), *[maybe(case, real(case, *shape))] * biased
    check_trainable(case, *inputs, axis=axis, outputs=case.integer(1, 1 + 2 * biased), **epsilon(case))


@pytest.mark.parametrize("outputs", [1, 2])
def test_simplified_layer_norm_in_the_default_domain(outputs):
    random = np.random.default_rng(0)
    inputs = [random.random((2, 3, 8), "f"), random.random(8, "f")]
    check("SimplifiedLayerNormalization", inputs, 14, outputs=outputs, epsilon=1e-6, stash_type=1, axis=-1)


@each_revision("LpNormalization")
def test_lp_normalization(case):
    x = np.maximum(real(case, *case.shape(1, empty=False)), 0) * np.float32(case.pick(1, 1e-15))
    case.check(x, axis=case.axis(x.ndim), p=case.pick(1, 2))
    check_trainable(case, x.round(), p=case.pick(1, 2))


@each_revision("MeanVarianceNormalization")
def test_mean_variance_normalization(case):
    check_trainable(case, real(case, 3, 4, 5, 4), axes=case.pick(None, [1, 2], [2, 3]), atol=1e-4)


@each_revision("LRN")
def test_lrn(case):
    size = case.integer(1, 5)
    # onnxruntime takes only odd sizes.
    judge = {} if size % 2 else {"judge": run_reference}
    check_trainable(case, real(case, 4, 4, 2, 3), size=size, alpha=0.5, beta=0.6, bias=2.0, **judge)


@each_revision("Dropout")
def test_dropout_does_nothing_in_inference(case):
    x = real(case, *case.shape())
    inputs = [x, scalar(0.3), maybe(case, scalar(False, bool))] if case.opset >= 12 else [x]
    check_trainable(case, *inputs, learning=[0], outputs=case.integer(1, 1 + (case.opset >= 12)))


def test_dropout_in_training_scales_what_its_mask_keeps():
    inputs = [torch.rand(10_000) + 1, torch.tensor(0.25), torch.tensor(True)]
    y, mask = bind_node(make_node("Dropout", inputs, 2), 22)(*inputs)
    torch.testing.assert_close(y, inputs[0] * mask / 0.75)
    assert mask.float().mean() == pytest.approx(0.75, abs=0.02)
