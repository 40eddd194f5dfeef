import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.export.judge import agrees, drawn, pick
from tests.export.nn.helpers import images, ints, runnable


@drawn
def test_linear(data):
    rank = pick(data, 0, 1, 2, 3)
    examples = [torch.randn(*[n] * rank, 4) for n in (2, 3, 1)]
    agrees(nn.Linear(4, 3, bias=pick(data, True, False)), examples)


@pytest.mark.parametrize(("shape", "nodes"), [((2, 4), ["Gemm"]), ((2, 5, 4), ["MatMul", "Add"])])
def test_linear_reads_its_weight_directly(shape, nodes):
    assert agrees(nn.Linear(4, 3), [torch.randn(shape)])[17] == nodes


@drawn
def test_bilinear(data):
    rank = pick(data, 0, 1, 2)
    examples = [(torch.randn(*[n] * rank, 4), torch.randn(*[n] * rank, 2)) for n in (2, 3, 1)]
    agrees(nn.Bilinear(4, 2, 3, bias=pick(data, True, False)), examples)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@drawn
def test_convolution(data):
    axes = pick(data, 1, 2, 3)
    padding = pick(data, ints(data, 0, 2, axes), "same", "valid")
    layer = getattr(nn, f"Conv{axes}d")(
        2,
        4,
        ints(data, 1, 3, axes),
        1 if padding == "same" else ints(data, 1, 3, axes),
        padding,
        ints(data, 1, 2, axes),
        groups=pick(data, 1, 2),
        bias=pick(data, True, False),
        padding_mode=pick(data, "zeros", "reflect", "replicate", "circular"),
    )
    examples = images(data, axes, low=5)
    agrees(layer, pick(data, examples, [x[0] for x in examples]))


@drawn
def test_transposed_convolution(data):
    axes = pick(data, 1, 2, 3)
    stride = ints(data, 1, 3, axes)
    dilation = ints(data, 1, 3, axes)
    extra = [n % max(limits) for n, *limits in zip(ints(data, 0, 2, axes), stride, dilation)]
    settings = ints(data, 1, 3, axes), stride, ints(data, 0, 1, axes), extra, pick(data, 1, 2)
    layer = getattr(nn, f"ConvTranspose{axes}d")(2, 4, *settings, dilation=dilation)
    agrees(layer, runnable(layer, images(data, axes, low=3, high=5)))


def test_transposed_convolution_to_a_dynamic_size():
    down, up = nn.Conv2d(2, 2, 3, 2, 1), nn.ConvTranspose2d(2, 2, 3, 2, 1)
    examples = [torch.randn(2, 2, 8, 7), torch.randn(1, 2, 5, 6), torch.randn(1, 2, 1, 2)]
    agrees(lambda x: up(down(x), output_size=x.shape), examples, since=11)


def test_same_padding_with_a_kernel_of_dynamic_size():
    examples = [(torch.randn(1, 2, 9), torch.randn(3, 2, k)) for k in (3, 5, 1)]
    agrees(lambda x, w: F.conv1d(x, w, padding="same"), examples, since=11)


def test_convolution_over_time_batch_channels():
    weight, bias = torch.randn(3, 2, 4), torch.randn(4)
    agrees(lambda x: F.conv_tbc(x, weight, bias, 1), [torch.randn(5, 3, 2), torch.randn(1, 1, 2)])
