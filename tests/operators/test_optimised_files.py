"""Files that onnxruntime's own optimisers and quantisers make from small models."""

import platform
import warnings

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers import optimizer
from torch import nn

import roundtrip
from roundtrip.errors import UnsupportedError
from tests.importing.graphs import parse
from tests.operators.runner import make_model, make_node, run_onnxruntime, to_numpy


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.block = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1, groups=2)
        self.head = nn.Linear(16, 5)

    def forward(self, x):
        x = F.max_pool2d(F.relu6(self.stem(x * 8)), 2)
        x = torch.cat([F.relu(self.block(x) + x), x * torch.sigmoid(x)], 1)
        return self.head(F.adaptive_avg_pool2d(x, 1).flatten(1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.head = nn.Embedding(20, 32), nn.LSTM(32, 16), nn.Linear(16, 5)

    def forward(self, ids):
        return self.head(self.lstm(self.embed(ids))[0])


class Layer(nn.Module):
    """Spelt as in the BERT that the optimiser was written for."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out, self.up, self.down = (nn.Linear(32, 32) for _ in range(6))
        self.first, self.second = nn.LayerNorm(32), nn.LayerNorm(32)

    def forward(self, x, mask):
        query, key, value = (f(x).view(*x.shape[:2], 4, 8) for f in (self.query, self.key, self.value))
        scores = query.permute(0, 2, 1, 3) @ key.permute(0, 2, 3, 1) / 8**0.5 + mask
        mixed = (scores.softmax(-1) @ value.permute(0, 2, 1, 3)).permute(0, 2, 1, 3)
        x = self.first(self.out(mixed.reshape(*mixed.shape[:2], 32)) + x)
        return self.second(self.down(F.gelu(self.up(x))) + x)


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.kinds = (nn.Embedding(20, 32) for _ in range(3))
        self.norm, self.layer = nn.LayerNorm(32), Layer()
        self.register_buffer("positions", torch.arange(20)[None])
        # Equal weights would be merged.
        for weight in self.parameters():
            weight.data += torch.randn_like(weight) / 20

    def forward(self, ids, mask, kinds):
        x = self.words(ids) + self.kinds(kinds) + self.places(self.positions[:, : ids.shape[1]])
        return self.layer(self.norm(x), (1.0 - mask.unsqueeze(1).unsqueeze(2).float()) * -10000.0)


def example(kind):
    if kind is Convolutional:
        return {"x": torch.randn(8, 3, 8, 8)}
    ids, mask = torch.randint(20, (2, 6)), torch.ones(2, 6, dtype=torch.int64).tril(3)
    return {"ids": ids} if kind is Recurrent else {"ids": ids, "mask": mask, "kinds": ids % 2}


class Batches(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.left = [feeds]

    def get_next(self):
        return self.left.pop() if self.left else None


def graph_optimised(path, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(path.read_bytes(), options)


def transformer_optimised(path, feeds):
    optimizer.optimize_model(str(path), "bert", 4, 32, opt_level=0).save_model_to_file(str(path))


# Without VNNI, onnxruntime's products saturate on weights of more than 7 bits, and it is no judge.
SEVEN_BITS = platform.machine() == "x86_64" and not torch.cpu._is_vnni_supported()


def dynamic(path, feeds):
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(
        path, path, weight_type=quantization.QuantType.QUInt8, extra_options=options, reduce_range=SEVEN_BITS
    )


def static(form, per_channel):
    def quantise(path, feeds):
        unsigned = quantization.QuantType.QUInt8
        types = {"activation_type": unsigned, "weight_type": unsigned, "reduce_range": SEVEN_BITS}
        quantization.quantize_static(path, path, Batches(feeds), form, per_channel=per_channel, **types)

    return quantise


def four_bits(path, feeds):
    quantiser = MatMulNBitsQuantizer(
        onnx.load(path), block_size=16, op_types_to_quantize=("MatMul", "Gather")
    )
    quantiser.process()
    onnx.save(quantiser.model.model, path)


QDQ, QOPERATOR = quantization.QuantFormat.QDQ, quantization.QuantFormat.QOperator
# The model, what is done to its file, and the operators that this has to bring.
FLOAT_FILES = [
    (Convolutional, [graph_optimised], "FusedConv QuickGelu"),
    (Bert, [graph_optimised], "BiasGelu FusedMatMul"),
    (Bert, [transformer_optimised], "Attention EmbedLayerNormalization SkipLayerNormalization"),
]
QUANTISED_FILES = [
    (Convolutional, [static(QDQ, False)], "DequantizeLinear"),
    (Convolutional, [static(QDQ, True)], "DequantizeLinear"),
    (Convolutional, [static(QOPERATOR, True)], "QLinearConv QLinearAdd QLinearMul QLinearConcat QGemm"),
    (Convolutional, [dynamic], "ConvInteger MatMulInteger"),
    (Recurrent, [dynamic], "DynamicQuantizeLSTM"),
    (Bert, [dynamic], "MatMulInteger"),
    (Bert, [dynamic, graph_optimised], "DynamicQuantizeMatMul MatMulIntegerToFloat"),
    (Bert, [transformer_optimised, dynamic], "QAttention QEmbedLayerNormalization"),
    (Bert, [four_bits], "MatMulNBits GatherBlockQuantized"),
]


def made(folder, kind, steps, operators):
    """The original model, its inputs, and the file."""
    model, inputs, path = kind().eval(), example(kind), folder / "model.onnx"
    axes = {name: {0: "batch"} | ({1: "length"} if kind is Bert else {}) for name in inputs}
    with warnings.catch_warnings(action="ignore"):
        settings = {"input_names": list(inputs), "dynamic_axes": axes, "opset_version": 17, "dynamo": False}
        torch.onnx.export(model, tuple(inputs.values()), path, **settings)
        for step in steps:
            step(path, feeds_of(inputs))
    proto = onnx.load(path)
    assert set(operators.split()) <= {node.op_type for node in proto.graph.node}
    declared = {item.name: item.type.tensor_type.elem_type for item in proto.graph.input}
    inputs = {name: x.int() if declared[name] == onnx.TensorProto.INT32 else x for name, x in inputs.items()}
    return model, inputs, proto


def feeds_of(inputs):
    return {name: to_numpy(value) for name, value in inputs.items()}


def error(actual, expected):
    expected = torch.as_tensor(expected)
    return ((actual - expected).norm() / expected.norm()).item()


def assert_trains(model, output):
    (output * torch.randn_like(output)).sum().backward()
    assert all(weight.grad is not None and weight.grad.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize(("kind", "steps", "operators"), FLOAT_FILES)
def test_optimised_file_runs_and_trains(tmp_path, kind, steps, operators):
    original, inputs, proto = made(tmp_path, kind, steps, operators)
    model = roundtrip.load(proto)
    output = model(**inputs)
    assert error(output, run_onnxruntime(proto, feeds_of(inputs))[0]) < 1e-5
    assert_trains(model, output)
    assert count(model) == count(original)
    assert error(output, run_saved(model, inputs)) < 1e-5
    assert layers(model) == layers(original)
    if kind is Bert:
        unfused = roundtrip.load(proto, fuse=False)
        assert dict(unfused.named_parameters()).keys() == dict(original.named_parameters()).keys()


def run_saved(model, inputs):
    return torch.tensor(run_onnxruntime(roundtrip.to_onnx(model), feeds_of(inputs))[0])


def count(model):
    return sum(weight.numel() for weight in model.parameters())


@pytest.mark.parametrize(("kind", "steps", "operators"), QUANTISED_FILES)
def test_quantised_file_runs_as_written_and_dequantises(tmp_path, kind, steps, operators):
    original, inputs, proto = made(tmp_path, kind, steps, operators)
    (expected,), exact = run_onnxruntime(proto, feeds_of(inputs)), original(**inputs)
    rounding = error(exact, expected)
    as_written = roundtrip.load(proto)
    assert error(as_written(**inputs), expected) < rounding / 4
    assert error(run_saved(as_written, inputs), expected) < rounding / 4

    model = roundtrip.load(proto, dequantize=True)
    output = model(**inputs)
    assert error(output, exact) < rounding * 1.5
    assert error(output, run_saved(model, inputs)) < 1e-5
    assert_trains(model, output)
    assert count(model) == count(original)
    assert layers(model) == layers(original)


def layers(model):
    kinds = nn.Conv2d, nn.Linear, nn.LSTM, nn.Embedding
    return [sum(isinstance(module, kind) for module in model.modules()) for kind in kinds]


@pytest.mark.parametrize("step", [static(QDQ, True), static(QOPERATOR, True), dynamic])
def test_dequantised_weights_have_their_own_names(tmp_path, step):
    original, _, proto = made(tmp_path, Convolutional, [step], "")
    weights = roundtrip.load(proto, dequantize=True, fuse=False).state_dict()
    torch.testing.assert_close(dict(weights), dict(original.state_dict()), atol=2e-3, rtol=0)


def test_a_bias_that_is_rounded_in_the_graph_is_dequantised():
    text = """g (float[n, 2, 5] x) => (float[n, 3, 5] y) {
        steps, unit, zero = DynamicQuantizeLinear(x)
        both = Mul(unit, scale)
        exact = Div(bias, both)
        rounded = Floor(exact)
        whole = Cast<to=6>(rounded)
        column = Reshape(whole, shape)
        product = ConvInteger(steps, kernel, zero)
        sums = Add(product, column)
        real = Cast<to=1>(sums)
        y = Mul(real, both)
    }"""
    kernel, scale, bias = torch.randint(255, (3, 2, 1), dtype=torch.uint8), torch.tensor(0.01), torch.randn(3)
    proto, x = parse(text, kernel=kernel, scale=scale, bias=bias, shape=[1, -1, 1]), torch.randn(4, 2, 5)
    model = roundtrip.load(proto, dequantize=True)
    torch.testing.assert_close(model(x), F.conv1d(x, kernel * scale, bias))
    assert count(model) == 9


def test_a_product_with_no_scales_cannot_be_dequantised():
    inputs = [to_numpy(torch.ones(2, 2, dtype=torch.uint8))] * 2
    proto, _ = make_model(make_node("MatMulInteger", inputs), inputs, 10)
    with pytest.raises(UnsupportedError, match="1 MatMulInteger"):
        roundtrip.load(proto, dequantize=True)
