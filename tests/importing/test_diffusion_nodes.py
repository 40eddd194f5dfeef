"""onnxruntime's nodes for diffusion models. It has no CPU kernels for them, so the torch modules judge."""

import io
import warnings

import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import numpy_helper
from torch import nn

import roundtrip
from tests.importing.graphs import assert_agrees, operators, parse


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(3, 4, (3, 2), (2, 1), 1), nn.Linear(4, 8)
        self.first, self.second, self.third = nn.GroupNorm(2, 4), nn.GroupNorm(2, 4, 0.1), nn.GroupNorm(1, 4)
        self.shift = nn.Parameter(torch.zeros(4))
        for weight in self.parameters():
            nn.init.normal_(weight)

    def forward(self, x, time):
        x = F.silu(self.first(self.conv(x.permute(0, 3, 1, 2)))) + (time + self.shift)[..., None, None]
        normed = self.third(self.second(x)).permute(0, 2, 3, 1)
        linear, gate = self.linear(normed).chunk(2, -1)
        return linear * F.gelu(gate) + self.shift + x.permute(0, 2, 3, 1)


def fused(block):
    weights = {name.replace(".", "_"): item.detach() for name, item in block.named_parameters()}
    weights |= {
        "conv_weight": weights["conv_weight"].permute(0, 2, 3, 1),
        "linear_weight": weights["linear_weight"].T,
    }
    return parse(
        """g (float[n, h, w, 3] x, float[n, 4] time) => (float[n, a, b, 4] y) {
            c = com.microsoft.NhwcConv<strides=[2, 1], pads=[1, 1, 1, 1]>(x, conv_weight, conv_bias)
            d = com.microsoft.GroupNorm<groups=2, activation=1>(c, first_weight, first_bias)
            e, total = com.microsoft.SkipGroupNorm<groups=2, activation=0, epsilon=0.1>(
                d, second_weight, second_bias, time, shift)
            f = Transpose<perm=[0, 3, 1, 2]>(e)
            g = com.microsoft.GroupNorm<groups=1, activation=0, channels_last=0>(f, third_weight, third_bias)
            i = Transpose<perm=[0, 2, 3, 1]>(g)
            j = MatMul(i, linear_weight)
            k = com.microsoft.BiasSplitGelu(j, linear_bias)
            y = com.microsoft.BiasAdd(k, shift, total)
        }""",
        **weights,
    )


def test_they_become_layers():
    block, inputs = Block(), (torch.randn(2, 5, 4, 3), torch.randn(2, 4))
    model = roundtrip.load(fused(block), fuse=False)
    torch.testing.assert_close(model(*inputs), block(*inputs), rtol=1e-4, atol=1e-4)
    layers = [sorted(repr(m) for m in net.modules() if hasattr(m, "weight")) for net in (model, block)]
    assert layers[0] == layers[1]
    for net in (model, block):
        net(*inputs).sum().backward()
    torch.testing.assert_close(
        *(sorted(float(p.grad.norm()) for p in net.parameters()) for net in (model, block)),
        rtol=1e-3,
        atol=1e-3,
    )
    assert_agrees(roundtrip.to_onnx(model), model, *inputs)


def test_their_rules_take_weights_that_are_computed():
    block, inputs = Block(), (torch.randn(2, 5, 4, 3), torch.randn(2, 4))
    proto = fused(block)
    weights = [torch.tensor(numpy_helper.to_array(item)) for item in proto.graph.initializer]
    proto.graph.input.extend(
        onnx.helper.make_tensor_value_info(item.name, item.data_type, item.dims)
        for item in proto.graph.initializer
    )
    del proto.graph.initializer[:]
    torch.testing.assert_close(roundtrip.load(proto)(*inputs, *weights), block(*inputs), rtol=1e-4, atol=1e-4)


class Stage(nn.Module):
    """A residual block and a GEGLU, spelt as in Stable Diffusion, at a width that the optimiser fuses."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.GroupNorm(32, 320) for _ in range(3))
        self.stem, self.conv, self.last = (nn.Conv2d(320, 320, size, padding=size // 2) for size in (1, 3, 1))
        self.up, self.down = nn.Linear(320, 2560), nn.Linear(1280, 320)
        for weight in self.parameters():
            weight.data += torch.randn_like(weight) / 50

    def forward(self, x, time):
        x = self.stem(x)
        y = self.conv(F.silu(self.first(x))) + time[:, :, None, None]
        x = self.third(x + self.last(F.silu(self.second(y)))).permute(0, 2, 3, 1).reshape(2, -1, 320)
        linear, gate = self.up(x).chunk(2, -1)
        return self.down(linear * F.gelu(gate)) + x


@pytest.mark.slow
def test_a_file_from_onnxruntimes_optimiser():
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.onnx_model_unet import UnetOnnxModel

    stage, inputs, file = Stage(), (torch.randn(2, 320, 4, 4), torch.randn(2, 320)), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(stage, inputs, file, dynamo=False, opset_version=17)
        optimised = UnetOnnxModel(onnx.load_from_string(file.getvalue()))
        optimised.optimize(FusionOptions("unet"))
        optimised.topological_sort()
    fused_nodes = {"NhwcConv", "GroupNorm", "SkipGroupNorm", "BiasSplitGelu"}
    assert fused_nodes <= set(operators(optimised.model.graph))
    model = roundtrip.load(optimised.model, fuse=False)
    torch.testing.assert_close(model(*inputs), stage(*inputs), rtol=1e-3, atol=1e-4)
    layers = [sorted(repr(m) for m in net.modules() if hasattr(m, "weight")) for net in (model, stage)]
    assert layers[0] == layers[1]
    assert roundtrip.verify(model, roundtrip.to_onnx(model), inputs)
