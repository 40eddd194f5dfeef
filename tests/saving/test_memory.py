"""A loaded model holds no more activations than the one that was saved."""

import torch
from torchvision.models.resnet import Bottleneck, ResNet

import roundtrip
from benchmarks.activations import peak_bytes


def test_a_branch_is_freed_before_the_shortcut_runs():
    model, x = ResNet(Bottleneck, [1, 1, 1, 1]).layer1.eval(), torch.randn(2, 64, 8, 8)
    back = roundtrip.load(roundtrip.to_onnx(model, x))
    with torch.no_grad():
        assert peak_bytes(lambda: back(x)) <= peak_bytes(lambda: model(x))
