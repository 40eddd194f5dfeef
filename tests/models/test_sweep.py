"""Every family comes back identical, and agrees with onnxruntime at a new size."""

import pytest

import roundtrip
from roundtrip.observing import tensors_in
from roundtrip.testing import assert_roundtrip
from tests.models.zoo import SWEEP

QUICK = ("torchvision/squeezenet1_1", "transformers/bert", "transformers/gpt2", "transformers/llama")


@pytest.mark.filterwarnings("ignore:axis .* is fixed")
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in SWEEP]
)
def test_family(name, record_property):
    family = SWEEP[name]
    model, example = family.model(), family.inputs(2, 0)
    proto = roundtrip.to_onnx(model, example, **family.options)
    shapes = [[dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in proto.graph.input]

    def fits(inputs):
        sizes = [tensor.shape for tensor in tensors_in(inputs)]
        pairs = [pair for shape, size in zip(shapes, sizes) for pair in zip(shape, size)]
        return len(sizes) == len(shapes) and all(fixed in (0, size) for fixed, size in pairs)

    others = [inputs for inputs in (family.inputs(3, 1), family.inputs(3, 0)) if fits(inputs)]
    record_property("free", ["none", "batch", "all"][len(others)])
    assert_roundtrip(model, example, others=others[:1], **family.options)
