import numpy as np

from tests.operators.drawing import each_revision, formula, is_float
from tests.operators.runner import run_judge, run_reference

KINDS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
# What comes before and after the sum. On integers, onnxruntime rounds each term, and onnx.reference
# fails, as it does on a bfloat16 scalar.
FORMULAS = {
    "ReduceLogSum": (np.positive, np.log),
    "ReduceLogSumExp": (np.exp, np.log),
    "ReduceSumSquare": (np.square, np.positive),
}


@each_revision(*[f"Reduce{kind}" for kind in KINDS.split()])
def test_reduce(case):
    dtype = case.dtype()
    logarithm = "Log" in case.operator
    # The mean of nothing is undefined, and an integer cannot be the logarithm of 0.
    empty = case.operator != "ReduceMean" and (is_float(dtype) or not logarithm)
    x = case.array(case.shape(0, 3, empty), dtype, 2 if case.operator == "ReduceProd" else 6)
    if logarithm:
        x = np.asarray(abs(x) + dtype.type(1))
    axes = case.pick(case.axes(x.ndim, fewest=0), None)
    flags = case.flags("keepdims", "noop_with_empty_axes")
    over = tuple(axes) if axes else () if flags.get("noop_with_empty_axes") else None

    def by_specification(x, *_):
        before, after = FORMULAS[case.operator]
        return np.asarray(after(np.sum(before(x.astype("f8")), over, keepdims=flags["keepdims"]))).astype(
            dtype
        )

    unrunnable = not is_float(dtype) or dtype.name == "bfloat16"
    judge = formula(by_specification) if case.operator in FORMULAS and unrunnable else run_judge
    # `amax` raises for an empty axis, so the rule has to know of one at load.
    dynamic = bool(x.size) or case.operator not in ("ReduceMax", "ReduceMin")
    case.check(x, moved={"axes": axes}, judge=judge, dynamic=dynamic, **flags)


@each_revision("ArgMax", "ArgMin")
def test_place_of_extreme(case):
    x = case.array(case.shape(1, empty=False), largest=case.pick(1, None))
    case.check(x, axis=case.axis(x.ndim), **case.flags("keepdims", "select_last_index"))


@each_revision("CumSum", "CumProd")
def test_running(case):
    x = case.array(case.shape(1))
    case.check(x, np.array(case.axis(x.ndim), case.dtype(1)), **case.flags("exclusive", "reverse"))


@each_revision("LogCumSumExp")
def test_running_log_sum_exp(case):
    x = case.array(case.shape(1))
    case.check(x, axis=case.axis(x.ndim))


@each_revision("MatMul")
def test_matmul(case):
    batch, (rows, inner, columns), dtype = case.shape(0, 2), case.shape(3, 3), case.dtype()
    a = case.array(case.pick([*case.broadcastable(batch), rows, inner], [inner]), dtype)
    b = case.array(case.pick([*case.broadcastable(batch), inner, columns], [inner]), dtype)
    case.check(a, b, judge=run_judge if a.size and b.size else run_reference)


@each_revision("Gemm")
def test_gemm(case):
    (rows, inner, columns), dtype = case.shape(3, 3, empty=False), case.dtype()
    flags = case.flags("transA", "transB")
    batch = case.shape(0, 2) if case.opset >= 29 else []
    a = case.array(batch + ([inner, rows] if flags["transA"] else [rows, inner]), dtype)
    b = case.array([columns, inner] if flags["transB"] else [inner, columns], dtype)
    c = case.pick(case.array(case.broadcastable([rows, columns]), dtype), *[None] * (case.opset >= 11))
    case.check(a, b, c, alpha=case.pick(1.0, 2.0, 0.5), beta=case.pick(1.0, 0.0, 0.5), **flags)


@each_revision("Einsum")
def test_einsum(case):
    equation = case.pick(
        "ij,jk->ik", "bij, bkj -> bik", "...ii->...i", "ij->", "jA,Ai", "i,i", "i,j,k->kji", "ji"
    )
    sizes, dtype = dict(zip("ijkbA.", case.shape(6, 6, empty=False))), case.dtype()
    terms = equation.replace(" ", "").replace("...", ".").partition("->")[0].split(",")
    case.check(
        *[case.array([sizes[letter] for letter in term], dtype, 2) for term in terms], equation=equation
    )


@each_revision("Det")
def test_determinant(case):
    size = case.integer(1, 3)
    case.check(case.array([*case.shape(0, 2, empty=False), size, size]))
