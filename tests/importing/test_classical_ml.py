"""The operators of `ai.onnx.ml`, in files that are written by hand, against onnxruntime."""

import math

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

import roundtrip
from roundtrip import edit
from roundtrip.errors import EditError, FileError, UnsupportedError
from tests.importing.graphs import assert_agrees, parse, run, run_onnxruntime, session
from tests.operators.runner import make_model, make_node

ML = "ai.onnx.ml"
X = np.array([[1, -2, 0], [0, 0, 0], [-3, -1, -2], [2, 5, 2]], "f")
GAPS = np.where(X == 2, np.nan, X).astype("f")
WEIGHTS = [0.5, -1.0, 2.0, 0.25, 1.5, -0.75]
TWO = {"coefficients": WEIGHTS, "intercepts": [0.0, 0.5]}
ONE = {"coefficients": WEIGHTS[:3], "intercepts": [0.5]}
OPPOSITE = {"coefficients": [-w for w in WEIGHTS[:3]] + WEIGHTS[:3], "intercepts": [-0.5, 0.5]}
TRANSFORMS = ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO")
TENSORS = {"keys": np.array([2, 0], np.int64), "values": np.array([0.5, 7], "f"), "default": np.ones(1, "f")}

CASES = [
    *(("LinearClassifier", [X], TWO | {"classlabels_ints": [7, 3], "post_transform": x}) for x in TRANSFORMS),
    ("LinearClassifier", [X], OPPOSITE | {"classlabels_ints": [0, 1], "post_transform": "LOGISTIC"}),
    (
        "LinearClassifier",
        [X.astype(np.int64)],
        ONE | {"classlabels_ints": [7, 3], "post_transform": "LOGISTIC"},
    ),
    ("LinearClassifier", [X[0]], ONE | {"classlabels_ints": [7, 3]}),
    ("LinearRegressor", [X], TWO | {"targets": 2, "post_transform": "SOFTMAX"}),
    ("LinearRegressor", [X], {"coefficients": WEIGHTS[:3]}),
    ("Scaler", [X.astype("d")], {"offset": WEIGHTS[:3], "scale": WEIGHTS[3:]}),
    ("Scaler", [X.astype(np.int64)], {"offset": [0.5], "scale": [3.0]}),
    *(("Normalizer", [X], {"norm": norm}) for norm in ("MAX", "L1", "L2")),
    ("Binarizer", [X], {"threshold": 1.0}),
    ("Imputer", [GAPS], {"imputed_value_floats": WEIGHTS[:3], "replaced_value_float": math.nan}),
    ("Imputer", [X.astype(np.int64)], {"imputed_value_int64s": [9]}),
    ("ArrayFeatureExtractor", [X, np.array([[2], [0]])], {}),
    ("ArrayFeatureExtractor", [X[0], np.array([2, 0])], {}),
    ("OneHotEncoder", [X + 0.5], {"cats_int64s": [2, 0, -1]}),
    ("LabelEncoder", [GAPS], {"keys_floats": [1.0, math.nan], "values_int64s": [4, 6]}),
    (
        "LabelEncoder",
        [X.astype(np.int64)],
        {f"{k}_tensor": numpy_helper.from_array(v) for k, v in TENSORS.items()},
    ),
    ("FeatureVectorizer", [X, X, X], {"inputdimensions": [3, 2, 4]}),
]


def one_node(operator, inputs, attributes):
    node = make_node(operator, inputs, 1 + (operator == "LinearClassifier"), ML, **attributes)
    return make_model(node, inputs, 4)[0]


@pytest.mark.parametrize(("operator", "inputs", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_it_runs_and_is_saved_again(operator, inputs, attributes):
    proto, tensors = one_node(operator, inputs, attributes), tuple(map(torch.from_numpy, inputs))
    # The oldest that skl2onnx writes.
    proto.opset_import[0].version = 9
    model = roundtrip.load(proto)
    assert_agrees(proto, model, *tensors)
    assert_agrees(roundtrip.to_onnx(model, tensors), model, *tensors)
    layers = [type(module) for module in model.modules() if list(module.parameters(recurse=False))]
    assert layers == [nn.Linear] * operator.startswith("Linear")


def classifier(labels, kind="int64"):
    names = "ints" if kind == "int64" else "strings"
    proto = parse(f"""g (float[n, 2] x) => ({kind}[n] label, seq(map({kind}, float)) probabilities) {{
        label, p = ai.onnx.ml.LinearClassifier<classlabels_{names}={labels}, coefficients={WEIGHTS},
            intercepts=[0.1, -0.2, 0.3], post_transform="SOFTMAX">(x)
        probabilities = ai.onnx.ml.ZipMap<classlabels_{kind}s={labels}>(p)
    }}""")
    proto.opset_import.append(helper.make_opsetid(ML, 1))
    return proto


def maps(proto, x):
    return session(proto).run(None, {"x": x.numpy()})[-1]


def test_a_zip_map_is_a_matrix_in_torch_and_a_map_again_in_the_file():
    proto, x = classifier([7, 3, 5]), torch.randn(4, 2)
    model = roundtrip.load(proto)
    expected = maps(proto, x)
    torch.testing.assert_close(
        model(x)[1], torch.tensor([[row[key] for key in (7, 3, 5)] for row in expected])
    )
    again = roundtrip.to_onnx(model)
    onnx.checker.check_model(again, full_check=True)
    assert again.graph.output[1] == proto.graph.output[1]
    assert maps(again, x) == [pytest.approx(row, abs=1e-6) for row in expected]
    assert roundtrip.to_onnx(roundtrip.load(again)).SerializeToString() == again.SerializeToString()
    assert roundtrip.verify(model, proto, x)


@pytest.mark.parametrize("new", [5, nn.Linear(2, 5)])
def test_the_keys_follow_a_new_head(new):
    model, x = roundtrip.load(classifier([0, 1, 2])), torch.randn(4, 2)
    edit.replace_head(model, new)
    labels, scores = model(x)
    assert torch.equal(labels, scores.argmax(1))
    assert maps(roundtrip.to_onnx(model), x) == [
        pytest.approx(dict(enumerate(row))) for row in scores.tolist()
    ]


@pytest.mark.parametrize("fuse", [False, True])
def test_one_logit_for_two_classes_becomes_a_softmax(fuse):
    proto = parse(
        """g (float[n, 2] x) => (int64[n] label, seq(map(int64, float)) probabilities) <float one = {1}> {
            logit = MatMul(x, w)
            p = Sigmoid(logit)
            rest = Sub(one, p)
            both = Concat<axis=1>(rest, p)
            label = ArgMax<axis=1, keepdims=0>(both)
            probabilities = ai.onnx.ml.ZipMap<classlabels_int64s=[0, 1]>(both)
        }""",
        w=torch.randn(2, 1),
    )
    proto.opset_import.append(helper.make_opsetid(ML, 1))
    model, x = roundtrip.load(proto, fuse=fuse), torch.randn(4, 2)
    with pytest.raises(EditError, match="one logit for its two classes"):
        edit.replace_head(model, 3, keep=[0])
    edit.replace_head(model, 3)
    [weight] = model.parameters()
    expected = (x @ weight.T).softmax(1)
    torch.testing.assert_close(model(x), (expected.argmax(1), expected))
    assert [list(row) for row in maps(roundtrip.to_onnx(model), x)] == [[0, 1, 2]] * 4


def test_named_classes_are_refused_with_a_way_forward():
    proto, x = classifier('["b", "a", "c"]', "string"), torch.randn(4, 2)
    with pytest.raises(UnsupportedError, match=r"edit\.cut\(model, end='probabilities'"):
        roundtrip.load(proto)
    model = roundtrip.load(proto, unknown="keep")
    labels = [
        session(file).run(None, {"x": x.numpy()})[0].tolist() for file in (proto, roundtrip.to_onnx(model))
    ]
    assert labels[0] == labels[1]
    edit.cut(model, end="probabilities")
    torch.testing.assert_close(
        model(x), torch.tensor([[row[key] for key in "bac"] for row in maps(proto, x)])
    )
    edit.replace_head(model, labels=["yes", "no"])
    assert model(x).shape == (4, 2)


def test_the_map_behind_an_opaque_classifier_is_saved_again():
    proto = parse("""g (float[n, 2] x) => (seq(map(int64, float[])) probabilities) {
        label, p = ai.onnx.ml.SVMClassifier<classlabels_ints=[4, 5, 6], rho=[0.0],
            kernel_params=[0.0, 0.0, 0.0], coefficients=[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]>(x)
        probabilities = ai.onnx.ml.ZipMap<classlabels_int64s=[4, 5, 6]>(p)
    }""")
    proto.opset_import.append(helper.make_opsetid(ML, 1))
    x = torch.randn(4, 2)
    assert maps(roundtrip.to_onnx(roundtrip.load(proto, unknown="keep")), x) == maps(proto, x)


def test_two_opposite_scores_sum_to_one_after_training():
    proto = one_node(
        "LinearClassifier", [X], OPPOSITE | {"classlabels_ints": [0, 1], "post_transform": "LOGISTIC"}
    )
    model, x = roundtrip.load(proto), torch.from_numpy(X)
    model(x)[1][:, 0].log().sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert not torch.allclose(run(model, x)[1], run_onnxruntime(proto, x)[1])
    torch.testing.assert_close(model(x)[1].sum(1), torch.ones(4))


def test_what_is_refused():
    with pytest.raises(FileError, match="weights that do not fit 4 outputs"):
        roundtrip.load(one_node("LinearRegressor", [X], TWO | {"targets": 4}))
    with pytest.raises(UnsupportedError, match="no rule:\n  LinearRegressor"):
        roundtrip.load(one_node("LinearRegressor", [X], ONE | {"post_transform": "PROBIT"}))
