import numpy as np
import pytest

from roundtrip.errors import UnsupportedError
from tests.operators.drawing import each_revision
from tests.operators.layers import check_trainable, real, revised
from tests.operators.runner import check

PLAIN = "Relu Sigmoid Tanh HardSwish Mish Softplus Softsign"
WITH_SETTINGS = "LeakyRelu ThresholdedRelu Elu Celu Selu Gelu HardSigmoid Swish Shrink"


@each_revision(*PLAIN.split(), *WITH_SETTINGS.split())
def test_activation(case):
    numbers = {name: case.pick(None, 1 / 6, 0.5, 2.0) for name in ("alpha", "beta", "gamma", "bias", "lambd")}
    settings = revised(case, approximate=case.pick("none", "tanh"), **numbers)
    check_trainable(case, np.asarray(case.array(case.shape(), "f") * case.pick(1, 10)), **settings)


@each_revision("Relu", "Shrink")
def test_activation_of_any_type(case):
    x = case.array(case.shape(1))
    case.check(abs(x) if x.dtype.kind == "u" else x, **revised(case, bias=0.5, lambd=1.5))


@each_revision("GeGLU", "SwiGLU")
def test_gated(case):
    shape = case.shape(1)
    settings = revised(case, approximate=case.pick("none", "tanh"), alpha=case.pick(1.0, 0.5))
    check_trainable(case, real(case, *shape), real(case, *shape), **settings)


@each_revision("PRelu")
def test_prelu(case):
    shape = case.shape(1)
    check_trainable(case, real(case, *shape), real(case, *case.broadcastable(shape)))


@each_revision("Softmax", "LogSoftmax")
def test_softmax(case):
    x = real(case, *case.shape(1))
    check_trainable(case, x, axis=case.axis(x.ndim))


@each_revision("Hardmax")
def test_hardmax_takes_the_first_of_equals(case):
    x = case.array(case.shape(1, empty=False), "f").round()
    case.check(x, axis=case.axis(x.ndim))


def test_unknown_approximation_is_refused():
    with pytest.raises(UnsupportedError, match="approximate is 'fast'"):
        check("Gelu", [np.zeros(2, "f")], 20, approximate="fast")
