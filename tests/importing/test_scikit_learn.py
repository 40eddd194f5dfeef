"""scikit-learn's models as skl2onnx writes them by default."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn

import roundtrip
from roundtrip import edit

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
X = np.concatenate([RANDOM.integers(0, 3, (60, 2)), RANDOM.normal(3, 2, (60, 3))], 1).astype("f")


def estimators():
    pytest.importorskip("skl2onnx")
    from sklearn import compose, decomposition, impute, linear_model, neural_network, pipeline, svm
    from sklearn import preprocessing as steps

    encoders = [("a", steps.OneHotEncoder(), [0]), ("b", steps.OrdinalEncoder(), [1])]
    columns = compose.ColumnTransformer([*encoders, ("c", steps.RobustScaler(), [2, 3, 4])])
    chain = impute.SimpleImputer(), steps.MinMaxScaler(), steps.Normalizer(), decomposition.PCA(3)
    return {
        "logistic": pipeline.make_pipeline(steps.StandardScaler(), linear_model.LogisticRegression()),
        "columns": pipeline.make_pipeline(columns, linear_model.LogisticRegression()),
        "mlp": pipeline.make_pipeline(
            steps.StandardScaler(), neural_network.MLPClassifier((6, 4), max_iter=5)
        ),
        "svc": svm.LinearSVC(),
        "sgd": linear_model.SGDClassifier(loss="log_loss", learning_rate="constant", eta0=1e-3),
        "ridge": pipeline.make_pipeline(*chain, linear_model.Ridge()),
        "mlp regressor": neural_network.MLPRegressor(hidden_layer_sizes=6, max_iter=5),
    }


def converted(name, classes):
    estimator = estimators()[name]
    from skl2onnx import to_onnx

    with warnings.catch_warnings(action="ignore"):
        return to_onnx(estimator.fit(X, np.resize(classes, len(X))), X[:1])


@pytest.mark.parametrize("classes", [[0, 1], [0, 1, 2], [-1, 4, 6]])
@pytest.mark.parametrize("name", ["logistic", "columns", "mlp", "svc", "sgd", "ridge", "mlp regressor"])
def test_it_agrees_trains_and_is_saved_again(name, classes):
    proto, x = converted(name, classes), torch.from_numpy(X)
    model = roundtrip.load(proto)
    assert roundtrip.verify(model, proto, x)
    assert {type(module) for module in model.modules() if list(module.parameters(recurse=False))} == {
        nn.Linear
    }
    outputs = model(x)
    (outputs[-1] if isinstance(outputs, tuple) else outputs)[:, 0].sum().backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.parameters())
    torch.optim.SGD(model.parameters(), 1e-3).step()
    again = roundtrip.to_onnx(model)
    assert roundtrip.verify(model, again, x)
    assert [item.type.WhichOneof("value") for item in again.graph.output] == [
        item.type.WhichOneof("value") for item in proto.graph.output
    ]


@pytest.mark.parametrize("classes", [[0, 1], [0, 1, 2]])
@pytest.mark.parametrize("name", ["logistic", "columns", "mlp"])
def test_a_new_head(name, classes):
    model, x = roundtrip.load(converted(name, classes)), torch.from_numpy(X)
    edit.replace_head(model, 5)
    labels, probabilities = model(x)
    torch.testing.assert_close(probabilities.sum(1), torch.ones(len(x)))
    assert probabilities.shape == (len(x), 5)
    assert torch.equal(labels, probabilities.argmax(1))
    assert roundtrip.verify(model, roundtrip.to_onnx(model), x)
