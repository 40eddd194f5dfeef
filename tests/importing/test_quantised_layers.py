"""Files from onnxruntime's quantisers take adapters and new heads as loaded, and stay quantised."""

from collections import Counter
from functools import cache

import onnx
import onnxruntime
import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

import roundtrip
from roundtrip.nn.functional import onnx_op
from tests.importing.graphs import operators

X = torch.randn(6, 3, 6, 6, generator=torch.Generator().manual_seed(0))
PRODUCTS = {
    "dynamic": "MatMulInteger",
    "fused": "DynamicQuantizeMatMul",
    "QDQ": "DequantizeLinear",
    "int4": "MatMulNBits",
}
KINDS = [kind if kind != "fused" else pytest.param(kind, marks=pytest.mark.slow) for kind in PRODUCTS]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.first = nn.Conv2d(3, 32, 3, padding=1), nn.Linear(32, 32)
        self.second, self.head = nn.Linear(32, 32), nn.Linear(32, 5)

    def forward(self, x):
        tokens = self.stem(x).relu().flatten(2).transpose(1, 2)
        return self.head(self.second(self.first(tokens)).mean(1))


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    from onnxruntime import quantization
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    folder = tmp_path_factory.mktemp("quantised")
    torch.manual_seed(0)
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(Net().eval(), (X,), source := folder / "float.onnx", dynamo=False, **axes)

    class Batches:
        def __init__(self):
            self.get_next = lambda rest=iter([{"x": X.numpy()}]): next(rest, None)  # noqa: B008

    @cache
    def file(kind):
        path = folder / f"{kind}.onnx"
        if kind == "dynamic":
            quantization.quantize_dynamic(source, path, reduce_range=True)
        elif kind == "fused":
            options = onnxruntime.SessionOptions()
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
            options.optimized_model_filepath = str(path)
            onnxruntime.InferenceSession(file("dynamic"), options)
        elif kind == "QDQ":
            quantization.quantize_static(source, path, Batches(), per_channel=True, reduce_range=True)
        else:
            quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=16)
            quantiser.process()
            onnx.save(quantiser.model.model, path)
        return path

    return file


def as_written(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return torch.from_numpy(onnxruntime.InferenceSession(source, options).run(None, {"x": X.numpy()})[0])


def assert_near(found, expected):
    """An activation that is rounded the other way moves a few results by one step."""
    assert (found - expected).norm() <= 0.005 * expected.norm()


def integer_weights(proto):
    stored = (onnx.numpy_helper.to_array(item) for item in proto.graph.initializer)
    return Counter(x.tobytes() for x in stored if x.ndim > 1 and x.dtype.itemsize == 1)


@pytest.mark.parametrize("kind", KINDS)
def test_an_early_adapter_gets_its_gradient_and_the_rest_is_saved_quantised(kind, quantised):
    def gradient(model):
        torch.manual_seed(0)
        adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["stem", "first"]))
        adapted(X).square().sum().backward()
        return adapted, [p.grad.flatten() for name, p in adapted.named_parameters() if "lora_B" in name]

    model, floats = (roundtrip.load(quantised(kind), fuse=False, dequantize=x) for x in (False, True))
    assert isinstance(model.first, nn.Linear) and (model.first.in_features, model.first.out_features) == (
        32,
        32,
    )
    assert_near(model(X), as_written(quantised(kind)))
    (adapted, found), (_, expected) = gradient(model), gradient(floats)
    assert len(found) == 2 and all(F.cosine_similarity(a, b, 0) > 0.97 for a, b in zip(found, expected))

    torch.optim.Adam([p for p in adapted.parameters() if p.requires_grad], 0.05).step()
    saved = roundtrip.to_onnx(adapted.eval())
    onnx.checker.check_model(saved, full_check=True)
    assert integer_weights(saved) == integer_weights(onnx.load(quantised(kind)))
    assert PRODUCTS[kind] in operators(saved.graph)
    assert_near(as_written(saved), adapted(X))
    assert torch.equal(roundtrip.load(saved)(X), adapted(X))
    # There are no float weights to add to, and that must not pass in silence.
    with pytest.raises(roundtrip.RoundtripError, match=r"cannot merge.*dequantize=True"):
        adapted.merge_and_unload()


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_head_is_float_and_keeps_old_classes(kind, quantised):
    model = roundtrip.load(quantised(kind))
    before, weights = model(X), integer_weights(onnx.load(quantised(kind)))
    roundtrip.edit.replace_head(model, 3, keep=[4, 1])
    assert type(model.head) is nn.Linear and model.head.weight.requires_grad
    torch.testing.assert_close(
        model(X)[:, :2], before[:, [4, 1]], rtol=0, atol=0.02 * before.abs().max().item()
    )

    with torch.no_grad():
        model.head.bias += 100
    saved = roundtrip.to_onnx(model)
    # The range that was measured on the old scores no longer clips them.
    assert as_written(saved).min() > 90
    assert (weights - integer_weights(saved)).total() == (kind != "int4")
    assert {item.name for item in saved.graph.initializer} <= {x for n in saved.graph.node for x in n.input}


@pytest.mark.slow
@pytest.mark.parametrize("kind", PRODUCTS)
def test_the_source_of_a_quantised_model_computes_the_same(kind, quantised, tmp_path):
    roundtrip.to_source(model := roundtrip.load(quantised(kind)), tmp_path)
    exec(
        (tmp_path / "model.py").read_text(), names := {"__file__": tmp_path / "model.py", "__name__": "model"}
    )
    rebuilt = names["load"]()
    assert torch.equal(rebuilt(X), model(X))
    rebuilt.load_state_dict(model.state_dict())


def test_a_dynamic_convolution_with_uneven_padding_is_a_layer():
    proto = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 13]>
        main (float[6, 3, 6, 6] x) => (float[6, 1, 3, 3] y)
        <uint8[1, 3, 1, 2] w = {1, 250, 30, 90, 200, 7}, uint8 zero = {100}, float scale = {0.01}> {
            stored, x_scale, x_zero = DynamicQuantizeLinear(x)
            sums = ConvInteger<strides = [2, 2], pads = [0, 0, 0, 1]>(stored, w, x_zero, zero)
            floats = Cast<to = 1>(sums)
            both = Mul(x_scale, scale)
            y = Mul(floats, both)
        }""")
    model = roundtrip.load(proto)
    assert any(isinstance(module, nn.Conv2d) for module in model.modules())
    for found in (model(X), as_written(roundtrip.to_onnx(model))):
        torch.testing.assert_close(found, as_written(proto))


class NoFloat64(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        assert getattr(result, "dtype", None) != torch.float64
        return result


def test_long_integer_sums_are_exact_without_float64():
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(200, 256, (2, 512, 3, 3), dtype=torch.uint8, generator=generator)
    weight = torch.randint(100, 128, (4, 512, 3, 3), dtype=torch.int8, generator=generator)
    zero = torch.tensor(-128, dtype=torch.int8)
    expected = x.flatten(1).long() @ (weight.flatten(1).long() + 128).T
    assert expected.min() > 2**27
    with NoFloat64():
        # A stack of matrices takes the path that other devices take.
        product = onnx_op("MatMulInteger", x.flatten(1), weight.flatten(1).T[None], None, zero, opset=10)
        convolved = onnx_op("ConvInteger", x, weight, None, zero, opset=10)
    assert torch.equal(product[0].long(), expected) and torch.equal(convolved.flatten(1).long(), expected)
