"""The ways to say what a model takes, and the nestings that it may take and return."""

from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from torch import nn

import roundtrip
from roundtrip.testing import assert_roundtrip

pytestmark = pytest.mark.filterwarnings("ignore:axis .* is fixed at 4")


def shapes_of(values):
    return {
        value.name: [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in values
    }


def test_a_closure_saves_from_shapes_alone():
    conv, linear = nn.Conv2d(2, 3, 3), nn.Linear(4, 3)

    def f(x, y):
        return conv(x).mean((2, 3)) + linear(y)

    file = roundtrip.to_onnx(f, shapes={"x": ("batch", 2, "h", "w"), "y": ("batch", 4)})
    assert shapes_of(file.graph.input) == {"x": ["batch", 2, "h", "w"], "y": ["batch", 4]}
    back, inputs = roundtrip.load(file), (torch.randn(3, 2, 5, 9), torch.randn(3, 4))
    assert (type(back.conv), type(back.linear)) == (nn.Conv2d, nn.Linear)
    assert torch.equal(back(*inputs), f(*inputs))
    assert torch.equal(back(y=inputs[1], x=inputs[0]), f(*inputs))
    assert roundtrip.verify(f, file, inputs).ok
    assert roundtrip.to_onnx(back) == file


def test_axes_that_differ_among_examples_are_dynamic():
    file = roundtrip.to_onnx(torch.relu, examples=[(torch.ones(5, 6),), (torch.ones(6, 6),)])
    assert list(shapes_of(file.graph.input).values()) == [["batch", 6]]


def test_axes_that_vary_together_share_a_name():
    examples = [(torch.ones(n, 2), torch.ones(n, m)) for n, m in [(2, 3), (4, 7)]]
    file = roundtrip.to_onnx(lambda a, b: torch.cat([a, b], 1), examples=examples)
    assert shapes_of(file.graph.input) == {"a": ["batch", 2], "b": ["batch", "b_1"]}


def test_names_opset_and_metadata_are_kept_through_load():
    options = {
        "input_names": ["image"],
        "output_names": ["logits"],
        "opset": 12,
        "metadata": {"labels": "a,b"},
    }
    first = roundtrip.to_onnx(nn.Linear(4, 2), torch.ones(3, 4), shapes=[("n", 4)], **options)
    file = roundtrip.to_onnx(roundtrip.load(first))
    assert shapes_of([*file.graph.input, *file.graph.output]) == {"image": ["n", 4], "logits": ["n", 2]}
    assert file.opset_import[0].version == 12
    assert {entry.key: entry.value for entry in file.metadata_props}["labels"] == "a,b"


def test_a_loaded_model_takes_inputs_by_the_files_names():
    model, x = nn.Sequential(nn.Linear(4, 2)), torch.ones(3, 4)
    back = roundtrip.load(roundtrip.to_onnx(model, x, input_names=["image"]))
    assert torch.equal(back(image=x), model(x))
    assert torch.equal(back(input=x), model(x))


def test_token_inputs_from_shapes_alone():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2))
    for options in ({}, {"dtypes": [torch.int64]}):
        file = roundtrip.to_onnx(model, shapes=[("batch", "length")], **options)
        assert roundtrip.verify(model, file, torch.randint(9, (2, 5))).ok


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


@dataclass
class Result:
    total: torch.Tensor
    parts: list
    missing: torch.Tensor | None = None


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, batch, pair, *, mask=None, scale=1.0, mode="sum"):
        x = self.layer(batch["x"]) + batch["more"][1] * scale
        x = x if mask is None else x * mask
        total = x + pair.low if mode == "sum" else x - pair.low
        return Result(total, [Pair(x, pair.high * 2), {"count": 3, "none": None}])


def nested_inputs(rows, **options):
    a, b, c, d, e = torch.randn(5, rows, 4)
    return {"batch": {"x": a, "more": (b, c)}, "pair": Pair(d, e), "mask": None, "scale": 0.5} | options


def test_nested_inputs_and_outputs():
    model, inputs = Nested(), nested_inputs(5)
    back = assert_roundtrip(model, nested_inputs(3), others=[inputs])
    found, expected = back(**inputs), model(**inputs)
    assert torch.equal(found.total, expected.total)
    assert torch.equal(found.parts[0].high, expected.parts[0].high)
    assert found.parts[1] == {"count": 3, "none": None}
    assert found.missing is None


@pytest.mark.parametrize("other", [{"scale": 2.0}, {"mask": torch.ones(4)}, {"mode": "difference"}])
def test_a_call_that_was_not_saved_raises(other):
    back = roundtrip.load(roundtrip.to_onnx(Nested(), nested_inputs(3, mode="sum")))
    with pytest.raises(roundtrip.RoundtripError, match="was not saved"):
        back(**nested_inputs(3, **other))


def test_shapes_may_fix_other_sizes_than_the_examples():
    file = roundtrip.to_onnx(lambda x: x.view(x.shape[0] * x.shape[1]), torch.ones(6, 8), shapes=[(1, 16)])
    assert shapes_of([*file.graph.input, *file.graph.output]) == {"x": [1, 16], "output": [16]}


def test_fixing_an_axis_fixes_its_namesakes():
    back = roundtrip.load(roundtrip.to_onnx(lambda a, b: a + b, shapes=[("n", 3), ("n", 3)]))
    assert shapes_of(roundtrip.to_onnx(back, shapes={"a": (5, 3)}).graph.input) == {"a": [5, 3], "b": [5, 3]}
