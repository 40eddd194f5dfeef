import numpy as np

from tests.operators.drawing import each_revision
from tests.operators.layers import check_trainable, maybe, real, revised, scalar
from tests.operators.runner import run_reference


@each_revision("DFT")
def test_dft(case):
    flags = case.flags("inverse", "onesided")
    parts = 1 + flags["inverse"] if flags["onesided"] else case.integer(1, 2)
    x, axis = real(case, 2, case.integer(2, 6), case.integer(2, 6), parts), case.pick(1, 2, -2)
    inputs = [x, maybe(case, scalar(case.integer(2, 8), np.int64))] + [scalar(axis, np.int64)] * (
        case.opset >= 20
    )
    check_trainable(case, *inputs, judge=run_reference, **flags, **revised(case, axis=axis))


@each_revision("STFT")
def test_stft(case):
    length, flags = case.integer(2, 8), case.flags("onesided")
    x, window = real(case, 2, 20, 1), maybe(case, real(case, length))
    given = scalar(length, np.int64) if window is None or case.pick(False, True) else None
    check_trainable(case, x, scalar(case.integer(1, 5), np.int64), window, given, atol=1e-4, **flags)


@each_revision("HannWindow", "HammingWindow", "BlackmanWindow")
def test_window(case):
    settings = case.flags("periodic") | revised(
        case, alpha=maybe(case, 0.6), output_datatype=case.pick(1, 11)
    )
    case.check(scalar(case.integer(2, 20), np.int64), atol=1e-6, **settings)


@each_revision("MelWeightMatrix")
def test_mel_weight_matrix(case):
    sizes = [scalar(size, np.int64) for size in (case.integer(1, 40), case.pick(16, 400, 512), 16000)]
    case.check(*sizes, scalar(case.pick(0, 125)), scalar(case.pick(3800, 7600)))
