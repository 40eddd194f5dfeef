"""The numeric operators of `ai.onnx.ml`, spelt out in standard ones as they are read.

They hold their weights in attributes, which could not train. Each function returns the node's outputs, or
None for a node that stays opaque, as one with strings does. It decides that before it adds anything.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnx import TensorProto

from roundtrip.errors import FileError
from roundtrip.importers.frontend.constants import make_constant
from roundtrip.importers.frontend.fused_node import FusedNode, Input, Outputs, literal
from roundtrip.importers.frontend.queries import dims
from roundtrip.onnx.graph import Value

_TRANSFORMS = ("NONE", "SOFTMAX", "SOFTMAX_ZERO", "LOGISTIC")
# SOFTMAX_ZERO leaves out scores that are closer to zero than this.
_NEGLIGIBLE = 1e-7


def spelt_out(node: FusedNode, inputs: Sequence[Input]) -> Outputs:
    function, given = OPERATORS.get(node.operation.name), [value for value in inputs if value]
    if function is None or any(name.endswith("strings") for name in node.settings):
        return None
    count = {"ArrayFeatureExtractor": 2, "FeatureVectorizer": len(given) or 1}.get(node.operation.name, 1)
    _expect(node, len(given) == len(inputs) == count, f"has {len(inputs)} inputs")
    results = function(node, *given)
    _expect(node, len(node.outputs) <= len(results or node.outputs), f"has {len(node.outputs)} outputs")
    return node.named(results)


def _expect(node: FusedNode, condition: object, fault: str) -> None:
    if not condition:
        raise FileError(f"the {node.operation.name} node {node.name!r} is not valid: it {fault}.")


def _as(node: FusedNode, x: Value, code: int = TensorProto.FLOAT) -> Value:
    return x if x.code == code else node.add("Cast", x, to=code)


def _rows(node: FusedNode, x: Value) -> Value:
    """As a matrix of floats. A vector is one row."""
    return _as(node, node.add("Unsqueeze", x, literal([0])) if len(dims(x)) == 1 else x)


def _numbers(node: FusedNode, name: str) -> list[Any]:
    items = node.operation.attributes.get(name, ())
    _expect(node, type(items) is tuple and str not in map(type, items), f"has no list of numbers as `{name}`")
    return list(items)


def _scores(node: FusedNode, x: Value, count: int) -> Value:
    weight, bias = (literal(_numbers(node, name), torch.float32) for name in ("coefficients", "intercepts"))
    fits = type(count) is int and 0 < count <= weight.shape[0] and weight.shape[0] % count == 0
    _expect(node, fits and bias.shape[0] in (0, count), f"has weights that do not fit {count} outputs")
    assert weight.constant is not None and bias.constant is not None
    tensors = {"weight": weight.constant.view(count, -1), "bias": bias.constant}
    name = "classifier" if node.operation.name == "LinearClassifier" else "regressor"
    weights = [
        make_constant(f"{name}.{role}", item, weight=True) for role, item in tensors.items() if len(item)
    ]
    return node.add("Gemm", _rows(node, x), *weights, name=node.name, transB=1)


def _transformed(node: FusedNode, scores: Value, count: int) -> Value:
    """onnxruntime leaves a regressor's single score as it is."""
    kind = node.settings.get("post_transform") if count > 1 else None
    if kind == "SOFTMAX_ZERO":
        counts = node.add("Greater", node.add("Abs", scores), literal(_NEGLIGIBLE, torch.float32))
        scores = node.add("Where", counts, scores, literal(-math.inf, torch.float32))
    if kind == "LOGISTIC" and _are_opposite(node, count):
        # The same numbers as two sigmoids, but these still sum to 1 once training has changed the rows.
        return node.add("Softmax", node.add("Mul", scores, literal(0.5, torch.float32)), axis=1)
    if kind == "LOGISTIC":
        return node.add("Sigmoid", scores)
    return node.add("Softmax", scores, axis=1) if kind else scores


def _are_opposite(node: FusedNode, count: int) -> bool:
    """scikit-learn's two classes share one score, which is written once with each sign."""
    halves = (torch.tensor(_numbers(node, name)).view(2, -1) for name in ("coefficients", "intercepts"))
    is_binary = count == 2 and node.operation.name == "LinearClassifier"
    return is_binary and all(torch.equal(first, -second) for first, second in halves)


def _linear_regressor(node: FusedNode, x: Value) -> Outputs:
    if node.settings.get("post_transform", "NONE") not in _TRANSFORMS:
        return None
    count = node.settings.get("targets", 1)
    return [_transformed(node, _scores(node, x, count), count)]


def _linear_classifier(node: FusedNode, x: Value) -> Outputs:
    if node.settings.get("post_transform", "NONE") not in _TRANSFORMS:
        return None
    labels, count = _numbers(node, "classlabels_ints"), len(_numbers(node, "intercepts"))
    _expect(node, max(count, 2) == len(labels), "does not have a label for each class")
    scores = _scores(node, x, count)
    if count > 1:
        best = node.add("ArgMax", scores, axis=1, keepdims=0)
        return [_looked_up(node, literal(labels), best), _transformed(node, scores, count)]
    is_positive = node.add("Greater", node.add("Squeeze", scores, literal([1])), literal(0, torch.float32))
    best = _as(node, is_positive, TensorProto.INT64)
    scores = node.add("Sigmoid", scores) if node.settings.get("post_transform") == "LOGISTIC" else scores
    both = node.add("Concat", node.add("Sub", literal(1, torch.float32), scores), scores, axis=1)
    return [node.add("Gather", literal(labels), best), both]


def _looked_up(node: FusedNode, table: Value, indices: Value) -> Value:
    """Classes that are numbered from 0 need no table, and so their number can change."""
    maker, labels = indices.producer, table.constant
    if maker and maker.op_type == "ArgMax" and maker.inputs[0] and labels is not None and not labels.is_meta:
        sizes, axis = dims(maker.inputs[0]), maker.attributes["axis"]
        if sizes[axis:][:1] == labels.shape and labels.tolist() == list(range(len(labels))):
            return _as(node, indices, table.code)
    return node.add("Gather", table, indices)


def _array_feature_extractor(node: FusedNode, x: Value, indices: Value) -> Outputs:
    if len(dims(x)) == 1:
        return [node.add("Reshape", _looked_up(node, x, indices), literal([1, -1]))]
    flat = indices if len(dims(indices)) == 1 else node.add("Reshape", indices, literal([-1]))
    return [node.add("Gather", x, flat, axis=-1)]


def _scaler(node: FusedNode, x: Value) -> Outputs:
    x = x if x.code == TensorProto.DOUBLE else _as(node, x)
    for operator, name in (("Sub", "offset"), ("Mul", "scale")):
        if numbers := _numbers(node, name):
            x = node.add(operator, x, make_constant(name, torch.tensor(numbers, dtype=x.dtype), weight=False))
    return [_as(node, x)]


def _normalizer(node: FusedNode, x: Value) -> Outputs:
    kind = node.settings.get("norm", "MAX")
    _expect(node, kind in ("MAX", "L1", "L2"), f"has the norm {kind!r}")
    x = _as(node, x)
    softmax = x.producer if x.producer and x.producer.operation.standard == "Softmax" else None
    if kind == "L1" and softmax and len(dims(x)) == 2 and softmax.attributes["axis"] in (1, -1):
        return [x]
    operator = {"MAX": "ReduceMax", "L1": "ReduceL1", "L2": "ReduceSumSquare"}[kind]
    size = node.add(operator, x, literal([-1]))
    size = node.add("Where", node.add("Equal", size, literal(0, x.dtype)), literal(1, x.dtype), size)
    return [node.add("Div", x, node.add("Sqrt", size) if kind == "L2" else size)]


def _binarizer(node: FusedNode, x: Value) -> Outputs:
    if not x.code:
        return None
    threshold = literal(node.operation.attributes["threshold"], torch.float32)
    real = x if x.code == TensorProto.DOUBLE else _as(node, x)
    return [_as(node, node.add("Greater", real, _as(node, threshold, real.code)), x.code)]


def _imputer(node: FusedNode, x: Value) -> Outputs:
    if not x.code:
        return None
    kind = "float" if x.is_float else "int64"
    missing, numbers = (
        node.operation.attributes[f"replaced_value_{kind}"],
        _numbers(node, f"imputed_value_{kind}s"),
    )
    _expect(node, numbers, f"has no `imputed_value_{kind}s`")
    is_missing = (
        node.add("IsNaN", x) if math.isnan(missing) else node.add("Equal", x, literal(missing, x.dtype))
    )
    return [node.add("Where", is_missing, literal(numbers, x.dtype), x)]


def _matches(node: FusedNode, x: Value, keys: torch.Tensor) -> Value:
    """Which of the keys each element is, along a new last axis."""
    column = node.add("Unsqueeze", x, literal([-1]))
    same = node.add("Equal", column, make_constant("categories", keys, weight=False))
    if not keys.isnan().any():
        return same
    is_nan = make_constant("", keys.isnan(), weight=False)
    return node.add("Or", same, node.add("And", node.add("IsNaN", column), is_nan))


def _one_hot_encoder(node: FusedNode, x: Value) -> Outputs:
    categories = torch.tensor(_numbers(node, "cats_int64s"), dtype=torch.int64)
    return [_as(node, _matches(node, _as(node, x, TensorProto.INT64), categories))]


def _listed(node: FusedNode, role: str) -> torch.Tensor | None:
    """LabelEncoder's keys or values, which may come in any of three attributes."""
    for kind, dtype in (("int64s", torch.int64), ("floats", torch.float32)):
        if numbers := _numbers(node, f"{role}_{kind}"):
            return torch.tensor(numbers, dtype=dtype)
    tensor = node.settings.get(f"{role}_tensor")
    return tensor.flatten() if isinstance(tensor, torch.Tensor) else None


def _label_encoder(node: FusedNode, x: Value) -> Outputs:
    keys, values, default = (_listed(node, role) for role in ("keys", "values", "default"))
    if keys is None or values is None:
        return None
    _expect(node, 0 < len(keys) == len(values), "does not have a value for each key")
    if default is None:
        name = "default_float" if values.is_floating_point() else "default_int64"
        default = values.new_tensor([node.operation.attributes[name]])
    # The default is first, so it is the best where no key matches.
    found = node.add("Pad", _as(node, _matches(node, x, keys)), literal([1, 0]), None, literal([-1]))
    table = make_constant("codes", torch.cat([default[:1].to(values.dtype), values]), weight=False)
    return [node.add("Gather", table, node.add("ArgMax", found, axis=-1, keepdims=0))]


def _feature_vectorizer(node: FusedNode, *inputs: Value) -> Outputs:
    widths, parts = _numbers(node, "inputdimensions"), []
    _expect(node, len(widths) == len(inputs) and min(widths) >= 0, "does not have a width for each input")
    for x, width in zip(inputs, widths):
        x = _rows(node, x) if len(dims(x)) in (1, 2) else _as(node, node.add("Flatten", x))
        if dims(x)[1:] != (width,):
            x = node.add(
                "Slice", node.add("Pad", x, literal([0, 0, 0, width])), *map(literal, ([0], [width], [1]))
            )
        parts.append(x)
    return [node.add("Concat", *parts, axis=1)]


OPERATORS: dict[str, Callable[..., Outputs]] = {
    "ArrayFeatureExtractor": _array_feature_extractor,
    "Binarizer": _binarizer,
    "FeatureVectorizer": _feature_vectorizer,
    "Imputer": _imputer,
    "LabelEncoder": _label_encoder,
    "LinearClassifier": _linear_classifier,
    "LinearRegressor": _linear_regressor,
    "Normalizer": _normalizer,
    "OneHotEncoder": _one_hot_encoder,
    "Scaler": _scaler,
}
