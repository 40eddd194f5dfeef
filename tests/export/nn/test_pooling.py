import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import roundtrip
from tests.export.judge import agrees, drawn, export, pick
from tests.export.nn.helpers import images, ints, runnable


def window(data, axes):
    kernel = ints(data, 1, 4, axes)
    padding = [p % (k // 2 + 1) for p, k in zip(ints(data, 0, 2, axes), kernel)]
    return {"kernel_size": kernel, "stride": ints(data, 1, 4, axes), "padding": padding}


def check(data, layer, axes, since=7):
    examples = images(data, axes, low=pick(data, 1, 4))
    agrees(layer, runnable(layer, pick(data, examples, [x[0] for x in examples])), since)


@drawn
def test_max_pool(data):
    axes = pick(data, 1, 2, 3)
    settings = window(data, axes) | {"ceil_mode": pick(data, True, False)}
    settings["return_indices"] = pick(data, False, True)
    check(data, getattr(nn, f"MaxPool{axes}d")(**settings), axes, since=7 + settings["return_indices"])


@drawn
def test_dilated_max_pool(data):
    settings = window(data, 2) | {
        "kernel_size": ints(data, 2, 4, 2),
        "padding": 1,
        "dilation": 2,
        "ceil_mode": pick(data, True, False),
    }
    since = pick(data, 10, 22)
    layer = nn.MaxPool2d(**settings | ({"stride": 2} if since < 22 else {}), return_indices=True)
    agrees(layer, images(data, 2, low=7), since)


def test_dilated_max_pool_names_the_opset_that_rounds_as_torch_does():
    with pytest.raises(roundtrip.RoundtripError, match="22"):
        export(nn.MaxPool1d(2, 4, dilation=2, ceil_mode=True), torch.randn(1, 1, 8), opset=17)


@drawn
def test_average_pool(data):
    axes = pick(data, 1, 2, 3)
    settings = window(data, axes) | {
        name: pick(data, True, False) for name in ("ceil_mode", "count_include_pad")
    }
    settings |= {"divisor_override": pick(data, None, 3)} if axes > 1 else {}
    check(data, getattr(nn, f"AvgPool{axes}d")(**settings), axes)


def test_pooling_over_the_whole_of_a_dynamic_size():
    examples = [torch.randn(2, 2, 5, 6), torch.randn(1, 2, 1, 3)]
    found = agrees(lambda x: (F.avg_pool2d(x, x.shape[2:]), F.max_pool2d(x, x.shape[2:])), examples)
    assert found[7] == ["GlobalAveragePool", "GlobalMaxPool"]


@drawn
def test_lp_pool(data):
    axes, power = pick(data, 1, 2, 3), pick(data, 1, 2, 3.5, math.inf, -math.inf)
    layer = getattr(nn, f"LPPool{axes}d")(
        power, pick(data, 2, 3), pick(data, None, 2), pick(data, True, False)
    )
    check(data, layer, axes)


@drawn
def test_unpool(data):
    axes, sized = pick(data, 1, 2, 3), pick(data, True, False)
    pool, unpool = getattr(F, f"max_pool{axes}d"), getattr(F, f"max_unpool{axes}d")

    def there_and_back(x):
        return unpool(*pool(x, 2, return_indices=True), 2, output_size=x.shape if sized else None)

    examples = images(data, axes, low=2)
    agrees(there_and_back, examples if sized else [x.repeat(1, 1, *[2] * axes) for x in examples], since=9)


@drawn
def test_adaptive_pool(data):
    axes = pick(data, 1, 2, 3)
    size = pick(data, ints(data, 1, 7, axes), 1, 2, (3, None, 1)[:axes])
    mean, largest = (getattr(F, f"adaptive_{kind}_pool{axes}d") for kind in ("avg", "max"))
    indices = pick(data, False, True)
    # Rounding makes ties, and torch gives the first of them.
    check(
        data,
        lambda x: (mean(x, size), largest(x, size), largest(x.floor(), size, indices)),
        axes,
        11 if indices else 9,
    )


def test_even_adaptive_pool_is_one_node():
    assert agrees(nn.AdaptiveAvgPool2d(2), [torch.randn(1, 2, 6, 4)])[7] == ["AveragePool"]
