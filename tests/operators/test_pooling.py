import numpy as np

from tests.operators.drawing import each_revision, ints
from tests.operators.layers import check_trainable, maybe, real, revised, window


def pool(case):
    settings, sizes = window(case, case.integer(1, 3))
    if settings["auto_pad"].startswith("SAME"):
        # With a longer stride, onnxruntime pads by a negative amount.
        settings["strides"] = list(map(min, settings["strides"], settings["kernel_shape"]))
    elif settings["auto_pad"] == "NOTSET":
        settings |= case.flags("ceil_mode")
    return real(case, 2, 2, *sizes), settings


@each_revision("MaxPool")
def test_max_pool(case):
    x, settings = pool(case)
    outputs = case.integer(1, len(case.schema.outputs))
    check_trainable(case, x, outputs=outputs, **settings, **case.flags("storage_order"))
    if case.opset >= 12:
        case.check((x * 20).astype(np.int8).astype(case.pick(np.int8, np.uint8)), **settings)


@each_revision("AveragePool", "LpPool")
def test_summing_pool(case):
    x, settings = pool(case)
    settings |= case.flags("count_include_pad") | revised(case, p=case.integer(1, 3))
    check_trainable(case, np.maximum(x, 0) if case.pick(False, True) else x, **settings)


@each_revision("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def test_global_pool(case):
    check_trainable(case, real(case, *case.shape(3, 5, empty=False)), **revised(case, p=case.integer(1, 3)))


@each_revision("MaxUnpool")
def test_max_unpool(case):
    x = real(case, 2, 2, 3, 2)
    indices = case.random.permutation(2 * 2 * 6 * 4)[: x.size].reshape(x.shape)
    check_trainable(case, x, indices, maybe(case, ints([2, 2, 7, 5])), kernel_shape=[2, 2], strides=[2, 2])
