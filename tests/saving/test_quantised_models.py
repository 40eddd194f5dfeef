"""Fake quantisation, and the models that `torch.ao` and TorchScript make."""

import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization

import roundtrip
from roundtrip.errors import ExportError
from roundtrip.testing import assert_roundtrip

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
X = torch.linspace(-9, 9, 24).view(2, 3, 4) + 0.013
SCALES = torch.tensor([0.1, 0.03, 0.5])


def operators(model, example, **options):
    return [node.op_type for node in roundtrip.to_onnx(model, example, **options).graph.node]


def test_fake_quantisation_is_a_pair_of_nodes():
    def rounded(x):
        return torch.fake_quantize_per_tensor_affine(x, 0.05, 3, -128, 127)

    assert operators(rounded, X) == ["QuantizeLinear", "DequantizeLinear"]
    assert_roundtrip(rounded, X)


@pytest.mark.slow
@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize("limits", [(0, 255), (0, 127), (-8, 7), (-1000, 1000)])
@pytest.mark.parametrize("zeros", [torch.tensor([0, 2, 5], dtype=torch.int32), torch.tensor([0, 2.3, 5])])
def test_each_range_of_levels(zeros, limits, opset):
    def rounded(x):
        each = torch.fake_quantize_per_channel_affine(x, SCALES, zeros, 1, *limits)
        return each, torch.fake_quantize_per_tensor_affine(x, 0.07, 4, *limits)

    assert_roundtrip(rounded, X, shapes=[("batch", 3, "length")], opset=opset)


def observed(version):
    """Version 1 has the fused observer and quantiser."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 2)
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    model = quantization.prepare_qat(quantization.fuse_modules_qat(model, [["1", "2", "3"]]))
    model(x := torch.randn(5, 3, 4, 4))
    return model.eval(), x


@pytest.mark.slow
@pytest.mark.parametrize("version", [0, 1])
def test_a_model_trained_with_fake_quantisation(version):
    model, x = observed(version)
    model.apply(quantization.disable_observer)
    assert operators(model, x).count("QuantizeLinear") == 5
    assert_roundtrip(model, x, others=[x[:2]])


def test_an_observer_that_is_on_is_refused():
    with pytest.raises(ExportError, match="disable_observer"):
        roundtrip.to_onnx(*observed(1))


@pytest.mark.slow
def test_a_converted_model_is_refused_and_the_one_before_it_computes_the_same():
    model, x = observed(1)
    converted = quantization.convert(copy.deepcopy(model))
    with pytest.raises(ExportError, match="from before `convert`"):
        roundtrip.to_onnx(converted, x)
    back = roundtrip.load(roundtrip.to_onnx(model.apply(quantization.disable_observer), x))
    torch.testing.assert_close(back(x), converted(x), atol=converted[5].scale * 1.01, rtol=0)


def test_torchscript_is_refused_and_its_weights_fit_the_module_that_it_was_made_from():
    scripted, plain = torch.jit.script(nn.Linear(4, 2)), nn.Linear(4, 2)
    with pytest.raises(ExportError, match="Save the module that it was made from"):
        roundtrip.to_onnx(scripted, X)
    plain.load_state_dict(scripted.state_dict())
    assert torch.equal(assert_roundtrip(plain, X)(X), scripted(X))


@pytest.mark.slow
def test_a_dynamically_quantised_model_is_refused():
    converted = quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 2)))
    with pytest.raises(ExportError, match="the float model"):
        roundtrip.to_onnx(converted, X)
