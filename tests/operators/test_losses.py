import numpy as np

from tests.operators.drawing import each_revision
from tests.operators.layers import check_trainable, maybe, real
from tests.operators.runner import run_reference


@each_revision("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def test_loss(case):
    # onnxruntime has no kernel for these.
    rest = case.shape(0, 3, empty=False)
    labels = case.random.integers(0, 4, (3, *rest), case.pick(np.int32, np.int64))
    ignored = case.pick(None, 2, -1)
    labels[0], labels[1] = 0, 1 if ignored is None else ignored
    weight = maybe(case, abs(real(case, 4)))
    settings = {
        "ignore_index": ignored,
        "reduction": case.pick("none", "sum", "mean"),
        "judge": run_reference,
    }
    x, outputs = real(case, 3, 4, *rest), case.integer(1, len(case.schema.outputs))
    case.check(x, labels, weight, outputs=outputs, **settings)
    check_trainable(case, x, labels, **settings)
