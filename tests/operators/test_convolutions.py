import math

import numpy as np

from tests.operators.drawing import each_revision, ints
from tests.operators.layers import check_trainable, maybe, real, revised, some, window
from tests.operators.runner import check, run_judge, run_reference


@each_revision("Conv")
def test_conv(case):
    settings, sizes = window(case, case.integer(1, 3))
    group, kernel = case.integer(1, 2), settings["kernel_shape"]
    settings["kernel_shape"] = maybe(case, kernel)
    x, weight = real(case, case.pick(2, 1, 0), 2 * group, *sizes), real(case, 3 * group, 2, *kernel)
    check_trainable(case, x, weight, maybe(case, real(case, 3 * group)), group=group, **settings)


def test_same_padding_counts_dilations():
    # onnxruntime refuses this.
    random = np.random.default_rng(0)
    inputs = [random.random((1, 1, 7, 8), "f"), random.random((1, 1, 2, 3), "f")]
    check("Conv", inputs, 22, judge=run_reference, auto_pad="SAME_LOWER", dilations=[3, 2], strides=[2, 1])


@each_revision("ConvTranspose")
def test_conv_transpose(case):
    settings, sizes = window(case, case.integer(1, 3))
    group, kernel, strides = case.integer(1, 2), settings["kernel_shape"], settings["strides"]
    extras = [case.integer(0, stride - 1) for stride in strides]
    if settings["auto_pad"].startswith("SAME"):
        # onnxruntime's output falls short of the specified size when the stride is longer than the kernel.
        settings["strides"], extras = list(map(min, strides, kernel)), None
    elif case.pick(False, True):
        axes = zip(sizes, strides, kernel, settings["dilations"])
        full = [(size - 1) * stride + (k - 1) * dilation + 1 for size, stride, k, dilation in axes]
        settings["output_shape"] = [max(n, size - case.integer(0, 3)) for n, size in zip(sizes, full)]
    x, weight = real(case, 2, 2 * group, *sizes), real(case, 2 * group, 3, *kernel)
    bias = maybe(case, real(case, 3 * group))
    check_trainable(case, x, weight, bias, group=group, output_padding=extras, **settings)


def places(settings, sizes):
    pads = settings["pads"]
    axes = zip(
        sizes, settings["kernel_shape"], settings["strides"], settings["dilations"], pads, pads[len(sizes) :]
    )
    return [(n + before + after - (k - 1) * d - 1) // stride + 1 for n, k, stride, d, before, after in axes]


@each_revision("DeformConv")
def test_deform_conv(case):
    settings, sizes = window(case, 2)
    group, offset_group = some(case, 2, 1, 2)
    taps, shape = offset_group * math.prod(settings["kernel_shape"]), places(settings, sizes)
    x, weight = real(case, 2, 4, *sizes), real(case, 2 * group, 4 // group, *settings["kernel_shape"])
    optional = maybe(case, real(case, 2 * group)), maybe(case, real(case, 2, taps, *shape))
    offset = real(case, 2, 2 * taps, *shape)
    check_trainable(case, x, weight, offset, *optional, group=group, offset_group=offset_group, **settings)


@each_revision("Col2Im")
def test_col2im(case):
    settings, sizes = window(case, case.integer(1, 3))
    x = real(case, 2, 2 * math.prod(settings["kernel_shape"]), math.prod(places(settings, sizes)))
    # With other than two axes, onnxruntime departs from the specification for some uneven pads.
    judge = run_judge if len(sizes) == 2 else run_reference
    check_trainable(case, x, ints(sizes), ints(settings.pop("kernel_shape")), judge=judge, **settings)


@each_revision("CausalConvWithState")
def test_causal_conv(case):
    settings = revised(case, activation=case.pick("none", "silu"), dilation=case.integer(1, 2))
    kernel = case.integer(1, 4)
    past = maybe(case, real(case, 2, 3, (kernel - 1) * settings.get("dilation", 1)))
    inputs = real(case, 2, 3, case.integer(1, 5)), real(case, 3, 1, kernel), maybe(case, real(case, 3)), past
    check_trainable(case, *inputs, outputs=2, **settings)
