import math

import numpy as np

from tests.operators.drawing import each_revision, formula, ints, is_float
from tests.operators.runner import run_judge, run_reference


def reduction(case, dtype):
    known = [(16, "add"), (16, "mul"), (18, "max"), (18, "min"), (29, "mean")]
    return case.pick(None, *[name for since, name in known if since <= case.opset and dtype.kind != "b"])


@each_revision("Gather")
def test_gather(case):
    x = case.array(case.shape(1, empty=False), largest=None)
    axis = case.axis(x.ndim)
    indices = case.indices(case.shape(0, 2), x.shape[axis], case.dtype(1))
    case.check(
        x, indices, axis=axis, judge=run_judge if indices.size else formula(lambda x, i: x.take(i, axis))
    )


@each_revision("GatherElements")
def test_gather_elements(case):
    x = case.array(case.shape(1, empty=False), np.float32 if case.pick(0, 1) else None)
    axis = case.axis(x.ndim)
    # onnx.reference needs the other axes whole.
    shape = [case.integer(1, size) if x.dtype == np.float32 else size for size in x.shape]
    shape[axis] = case.integer(1, 6)
    case.check(x, case.indices(shape, x.shape[axis], case.dtype(1)), axis=axis)


@each_revision("GatherND")
def test_gather_nd(case):
    x = case.array(case.shape(1, empty=False))
    batch = case.integer(0, x.ndim - 1) if case.opset >= 12 else 0
    outer = [*x.shape[:batch], *case.shape(0, 2, empty=False)]
    sizes = x.shape[batch : case.integer(batch + 1, x.ndim)]
    case.check(
        x,
        np.stack([case.indices(outer, size, case.dtype(1)) for size in sizes], -1).astype(case.dtype(1)),
        batch_dims=batch or None,
    )


@each_revision("Scatter", "ScatterElements")
def test_scatter_elements(case):
    x = case.array(case.shape(1, empty=False))
    axis, combine = case.axis(x.ndim), reduction(case, x.dtype)
    shape = [case.integer(1, size) for size in x.shape]
    indices = case.indices(shape, x.shape[axis]) if combine else case.random.random(shape).argsort(axis)
    # onnxruntime has no kernel for some reductions of float16, and fails only when it runs.
    judge = run_reference if combine and x.dtype == np.float16 else run_judge
    case.check(
        x,
        indices.astype(case.dtype(1)),
        case.array(shape, x.dtype),
        axis=axis,
        reduction=combine,
        judge=judge,
    )


@each_revision("ScatterND")
def test_scatter_nd(case):
    x = case.array(case.shape(1, empty=False))
    combine, depth = reduction(case, x.dtype), case.integer(1, x.ndim)
    rows = math.prod(x.shape[:depth])
    picked = case.random.choice(rows, case.pick([], [min(rows, 3)], [1, min(rows, 2)]), replace=bool(combine))
    indices = np.stack(np.unravel_index(picked, x.shape[:depth]), -1) - ints(x.shape[:depth]) * case.pick(
        0, 1
    )
    updates = case.array(indices.shape[:-1] + x.shape[depth:], x.dtype)
    judge = run_reference if combine and x.dtype == np.float16 else run_judge
    case.check(x, indices, updates, reduction=combine, judge=judge)


@each_revision("TensorScatter")
def test_tensor_scatter(case):
    cache = case.array(case.shape(2, empty=False))
    axis, mode = case.spelt(case.integer(1, cache.ndim - 1), cache.ndim), case.pick("linear", "circular")
    shape = list(cache.shape)
    shape[axis] = case.integer(1, shape[axis])
    room = cache.shape[axis] - shape[axis] + 1 if mode == "linear" else 9
    starts = case.pick(case.random.integers(0, room, shape[0]), None)
    case.check(cache, case.array(shape, cache.dtype), starts, axis=axis, mode=mode)


@each_revision("ReverseSequence")
def test_reverse_sequence(case):
    x, time = case.array(case.shape(2, empty=False)), case.pick(0, 1)
    lengths = case.random.integers(1, x.shape[time] + 1, x.shape[1 - time])
    case.check(x, lengths, time_axis=time, batch_axis=1 - time)


@each_revision("Compress")
def test_compress(case):
    x = case.array(case.shape(1))
    axis = case.pick(case.axis(x.ndim), None)
    case.check(x, case.array([case.integer(0, x.size if axis is None else x.shape[axis])], bool), axis=axis)


@each_revision("NonZero")
def test_nonzero(case):
    x = case.array(case.shape(), largest=1)
    # For a scalar the specification gives no rows, and onnxruntime one.
    case.check(x, judge=run_judge if x.ndim else formula(lambda x: np.zeros((0, int(x != 0)), np.int64)))


@each_revision("Trilu")
def test_triangle(case):
    case.check(case.array(case.shape(2)), case.pick(ints(case.integer(-6, 6)), None), **case.flags("upper"))


@each_revision("OneHot")
def test_one_hot(case):
    indices, depth = case.array(case.shape(1, 3, empty=False)), case.integer(1, 5)
    if case.opset < 11:
        indices = abs(indices)
    if is_float(indices.dtype):
        indices = np.trunc(indices)
    axis = case.pick(-1, case.axis(indices.ndim + 1))
    case.check(indices, np.array(depth, case.dtype(1)), case.array([2], case.dtype(2)), axis=axis)


@each_revision("TopK")
def test_top_k(case):
    x = case.array(case.shape(1, empty=False), largest=case.pick(2, None))
    axis = case.axis(x.ndim)
    k = case.integer(1, x.shape[axis])
    inputs, attributes = ([ints([k])], {}) if case.opset >= 10 else ([], {"k": k})
    case.check(x, *inputs, axis=axis, outputs=2, **attributes, **case.flags("largest"))


@each_revision("Unique")
def test_unique(case):
    x = case.array(case.shape(1, 3, empty=False), largest=1)
    case.check(x, axis=case.pick(case.axis(x.ndim), None), outputs=4, **case.flags("sorted"))


@each_revision("TfIdfVectorizer")
def test_tf_idf(case):
    tokens = case.random.integers(0, 3, [*case.shape(0, 1, empty=False), case.integer(1, 9)]).astype(
        case.dtype()
    )
    shortest = case.integer(1, 3)
    case.check(
        tokens,
        mode=case.pick("TF", "IDF", "TFIDF"),
        min_gram_length=shortest,
        max_gram_length=case.integer(shortest, 3),
        max_skip_count=case.integer(0, 2),
        pool_int64s=[2, 0, 0, 1, 1, 1, 2, 0, 0, 1, 2],
        ngram_counts=[0, 2, 8],
        ngram_indexes=case.pick([0, 1, 2, 3, 4, 5], [5, 0, 3, 2, 1, 4]),
        weights=case.pick([0.5, 1.0, 1.5, 2.0, 2.5, 3.0], None),
    )
