"""Opsets, and what a graph holds and does not hold."""

import re
from concurrent.futures import ThreadPoolExecutor

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import roundtrip
from roundtrip.exporters.lower import torch_exporter
from roundtrip.testing import assert_roundtrip
from tests.export.judge import agree, assert_clean, export, operators, session
from tests.export.nn.helpers import perturbed


class Sorter(nn.Module):
    def forward(self, x):
        return x.unique()


class Network(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.blocks = nn.Sequential(nn.Linear(4, 4), nn.GELU(), last)

    def forward(self, x):
        return self.blocks(x)


@pytest.fixture(scope="module")
def resnet():
    torch.manual_seed(0)
    model = torchvision.models.resnet18().eval()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            perturbed(layer)
    return model


@pytest.mark.parametrize("opset", [7, 8, 9, 10, 11, 12, 21])
def test_resnet_18_with_dynamic_batch_height_and_width(resnet, opset):
    proto = export(resnet, torch.randn(1, 3, 224, 224), opset=opset, shapes=[("batch", 3, "height", "width")])
    assert [(item.domain, item.version) for item in proto.opset_import] == [("", opset)]
    assert_clean(proto.graph)
    assert len(proto.graph.node) == 69
    assert {"conv1/Conv", "layer2.0.downsample.1/BatchNormalization", "layer4.1/Add"} < {
        node.name for node in proto.graph.node
    }
    agree(proto, resnet, [torch.randn(2, 3, 96, 130)], tolerance=1e-4)


def test_an_opset_that_is_too_old_names_the_layer_and_the_lowest_that_works():
    with pytest.raises(roundtrip.RoundtripError, match=r"(?s)`blocks.2` at opset 9.*that works is 11\.$"):
        export(Network(Sorter()), torch.randn(2, 4), opset=9)
    # GELU stops opset 7 first, but is not what needs 11.
    with pytest.raises(roundtrip.RoundtripError, match=r"(?s)`blocks.1` at opset 7.*is 11.*`blocks.2`"):
        export(Network(Sorter()), torch.randn(2, 4), opset=7)
    assert "Unique" in operators(export(Network(Sorter()), torch.randn(2, 4), opset=11))


@pytest.mark.parametrize("opset", [6, 99, "12", 12.5])
def test_an_opset_that_does_not_exist(opset):
    with pytest.raises(roundtrip.RoundtripError, match="Choose one from 7 to"):
        export(nn.ReLU(), torch.randn(2), opset=opset)


def test_the_newest_opset_is_written():
    newest = onnx.defs.onnx_opset_version()
    assert export(Network(nn.Softmax(1)), torch.randn(2, 4), opset=newest).opset_import[0].version == newest


def test_a_call_that_no_output_needs_sets_no_limit():
    def function(x):
        x.unique()
        return x.relu()

    assert operators(export(function, torch.randn(3), opset=7)) == ["Relu"]


def test_fixed_shapes_leave_no_arithmetic_on_sizes():
    def function(x):
        batch, length, width = x.shape
        scale = torch.arange(length)[:, None] / width**0.5
        return (x * scale).view(batch, length * 2, width // 2).transpose(1, 2).reshape(batch, -1)

    found = operators(export(function, torch.randn(2, 3, 4), shapes=[(2, 3, 4)]))
    assert found == ["Mul", "Reshape", "Transpose", "Reshape"]


def test_a_dynamic_batch_needs_no_shape_node():
    found = operators(
        export(lambda x: x.view(x.size(0), 2, 6).flatten(1), torch.randn(2, 3, 4), shapes=[("n", 3, 4)])
    )
    assert "Shape" not in found


@pytest.mark.parametrize("opset", [14, 20])
def test_onnxruntime_fuses_what_is_faster_fused(opset, tmp_path):
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True).eval()
    proto = export(nn.Sequential(layer, nn.Linear(8, 8)), torch.randn(2, 3, 8), opset=opset)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 4
    onnxruntime.InferenceSession(proto.SerializeToString(), options)
    found = operators(onnx.load(options.optimized_model_filepath))
    fused = ("BiasGelu", "LayerNormalization", "FusedMatMul", "SkipLayerNormalization")
    assert [found.count(operator) for operator in fused] == [1, 2, 1, 0]


def test_no_if_or_sequence_stands_for_squeezing_or_splitting():
    def function(x):
        pieces = [*x.chunk(2, 1), *x.split(2, 1), *x.unbind(1)]
        return torch.cat([piece.flatten(1) for piece in pieces], 1), F.pad(x, (1, 1))[:, :1].squeeze(1)

    proto = export(function, torch.randn(2, 4, 3))
    assert_clean(proto.graph)
    assert not re.search("If|Loop|Sequence", " ".join(operators(proto)))


def test_a_call_with_no_rule_leaves_no_trace_of_this_machine():
    def function(x):
        return torch.logaddexp2(x, x.cos())  # a-secret-comment

    proto = export(function, torch.randn(2, 3), opset=13, fallback=True)
    assert_clean(proto.graph)
    agree(session(proto), function, [torch.randn(4, 1)])
    assert not re.search(rb"\.py\b|site-packages|secret|pkg\.torch|onnxscript", proto.SerializeToString())


def test_a_call_with_no_rule_exports_alike_beside_other_threads():
    def function(x):
        return torch.special.entr(x)

    x = torch.rand(2, 3)
    with ThreadPoolExecutor(1) as pool:
        proto = pool.submit(export, function, x, fallback=True).result()
    agree(proto, function, [torch.rand(5, 1)])
    torch_exporter.export.cache_clear()
    assert export(function, x, fallback=True) == proto


def test_strides_into_a_transposed_tensor():
    for view in (lambda x: x.T, lambda x: x.T.cos()):
        assert_roundtrip(lambda x, view=view: view(x).as_strided((2, 2), (1, 1)), torch.randn(3, 3))


def test_strides_into_a_slice_are_refused():
    with pytest.raises(roundtrip.RoundtripError, match="lies in memory"):
        export(lambda x: x[1:].as_strided((2, 2), (1, 1)), torch.randn(3, 3))


def test_a_call_that_nothing_can_export_is_refused_with_its_line():
    with pytest.raises(
        roundtrip.RoundtripError, match=r"(?s)linalg.qr.*test_graphs.py:\d+.*roundtrip.exports"
    ):
        export(lambda x: torch.linalg.qr(x)[0], torch.randn(3, 3), fallback=True)


def test_a_dynamic_number_of_chunks():
    def function(x):
        first, second, third = x.chunk(min(x.size(0), 3), 1)
        return first, second, third

    agree(export(function, torch.randn(5, 6)), function, [torch.randn(4, 7)])
    # Code that takes any number of them would get fewer at other sizes.
    proto = export(lambda x: x.chunk(min(x.size(0), 3), 1), torch.randn(5, 6))
    assert [dim.dim_value for dim in proto.graph.input[0].type.tensor_type.shape.dim] == [5, 6]


def test_the_size_of_an_inverted_matrix_is_specialised():
    def function(a, b):
        return a.inverse(), torch.linalg.solve(a, b)

    proto = export(function, torch.randn(2, 3, 3), torch.randn(2, 3))
    agree(proto, function, [torch.randn(5, 3, 3) + 4 * torch.eye(3), torch.randn(5, 3)])
