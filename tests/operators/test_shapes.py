import math

import numpy as np
from hypothesis import strategies as st

from tests.operators.drawing import each_revision, formula, ints
from tests.operators.runner import run_judge, run_reference


@each_revision("Shape", "Size")
def test_measures(case):
    bounds = {
        name: case.pick(None, *range(-6, 6)) for name in ("start", "end") if name in case.schema.attributes
    }
    case.check(case.array(case.shape()), **bounds)


@each_revision("Reshape")
def test_reshape(case):
    flags = case.flags("allowzero")
    x = case.array(case.shape(empty=bool(flags.get("allowzero"))))
    shape = case.draw(st.permutations([*x.shape, *[1] * case.integer(0, 1)]))
    if not flags.get("allowzero"):
        shape = [
            case.pick(0, size) if x.shape[axis : axis + 1] == (size,) else size
            for axis, size in enumerate(shape)
        ]
    if shape and x.size and case.pick(False, True):
        shape[case.integer(0, len(shape) - 1)] = -1
    case.check(x, ints(shape), **flags)


@each_revision("Flatten")
def test_flatten(case):
    x = case.array(case.shape(1))
    axis = case.integer(-x.ndim * (case.opset >= 11), x.ndim)
    # onnx.reference cannot flatten an empty tensor.
    case.check(
        x, axis=axis, judge=formula(lambda x: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))
    )


@each_revision("Squeeze", "Unsqueeze")
def test_unit_axes(case):
    shape = case.shape(1)
    axes = case.axes(len(shape))
    x = case.array([1 if {axis, axis - len(shape)} & set(axes) else size for axis, size in enumerate(shape)])
    if case.operator == "Squeeze":
        case.check(x, moved={"axes": case.pick(axes, None)})
    else:
        case.check(x.squeeze(tuple(axes)), moved={"axes": axes})


@each_revision("Transpose")
def test_transpose(case):
    x = case.array(case.shape())
    case.check(x, perm=case.pick(case.draw(st.permutations(range(x.ndim))) or None, None))


@each_revision("Expand")
def test_expand(case):
    shape = case.shape()
    case.check(case.array(case.broadcastable(shape)), ints(case.broadcastable(shape)))


@each_revision("Tile")
def test_tile(case):
    x = case.array(case.shape())
    case.check(x, ints([case.pick(1, 2, 3, 0) for _ in x.shape]))


@each_revision("Concat")
def test_concat(case):
    shape, dtype = case.shape(1), case.dtype()
    axis, parts = case.axis(len(shape)), []
    for _ in range(case.integer(1, 3)):
        shape[axis] = case.integer(0, 3)
        parts.append(case.array(shape, dtype))
    case.check(*parts, axis=axis)


@each_revision("Split")
def test_split(case):
    shape, count = case.shape(1), case.integer(1, 4)
    axis, even = case.axis(len(shape)), case.pick(False, True)
    sizes = [case.integer(1, 3)] * count if even else [case.integer(0, 3) for _ in range(count)]
    counted = {"num_outputs": count} if even and case.opset >= 18 else {}
    shape[axis] = sum(sizes) - (case.integer(0, min(sizes[0], count) - 1) if counted else 0)
    case.check(
        case.array(shape), moved={"split": None if even else sizes}, axis=axis, outputs=count, **counted
    )


@each_revision("Slice")
def test_slice(case):
    x = case.array(case.shape(1))
    axes = case.pick(case.axes(x.ndim), None)
    count = len(axes or x.shape)
    starts, ends = ([case.pick(*range(-7, 8), 2**63 - 1, -(2**63)) for _ in range(count)] for _ in range(2))
    steps = [case.pick(1, -1, 2, -2, 3, 2**63 - 1) if case.opset >= 10 else 1 for _ in range(count)]

    def by_specification(x, *_):
        # Stepping back, onnxruntime takes an end of INT_MAX for the front, and onnx.reference takes
        # a start before the front for nothing.
        for axis, start, end, step in zip(axes or range(count), starts, ends, steps):
            size, back = x.shape[axis], step < 0
            start = min(max(start + size * (start < 0), 0), size - back)
            end = min(max(end + size * (end < 0), -back), size - back)
            x = x.take(ints(list(range(start, end, step))), axis)
        return x

    moved = {"starts": starts, "ends": ends, "axes": axes} | ({"steps": steps} if case.opset >= 10 else {})
    case.check(x, moved=moved, judge=run_judge if set(steps) <= {1, 2, 3} else formula(by_specification))


@each_revision("Pad")
def test_pad(case):
    mode = case.pick("constant", "reflect", "edge", *["wrap"] * (case.opset >= 19))
    x = case.array(case.shape(1, 5, empty=mode == "constant"), largest=None)
    axes = case.pick(case.axes(x.ndim), None) if case.opset >= 18 else None
    padded = [axis % x.ndim for axis in axes or range(x.ndim)]
    pads = [case.pick(0, 0, 0, 1, 2, 6, -(x.shape[axis] > 2)) for axis in padded * 2]
    value = case.pick(None, case.array([], x.dtype, None)) if mode == "constant" else None

    def by_numpy(x, *_):
        # onnxruntime refuses to reflect further than the size, and onnx.reference to crop.
        for axis, before, after in zip(padded, pads, pads[len(padded) :]):
            x = x.take(ints(range(max(-before, 0), x.shape[axis] + min(after, 0))), axis)
            widths = [(max(before, 0), max(after, 0)) if index == axis else (0, 0) for index in range(x.ndim)]
            x = np.pad(x, widths, mode, **({} if value is None else {"constant_values": value}))
        return x

    judge = run_judge if set(pads) <= {0, 1} and min(x.shape) > 1 else formula(by_numpy)
    # Over a dynamic size, torch's own padding is used, which stops at the size as onnxruntime does.
    settings = {"mode": mode, "judge": judge, "dynamic": mode == "constant" or max(pads) < min(x.shape)}
    if case.opset < 11:
        case.check(x, pads=pads, value=None if value is None else float(value), **settings)
    else:
        case.check(x, ints(pads), value, axes and ints(axes), **settings)


@each_revision("CenterCropPad")
def test_center_crop_pad(case):
    x = case.array(case.shape(1, empty=False))
    axes = case.pick(case.axes(x.ndim), None)
    case.check(x, ints([case.integer(1, 7) for _ in axes or x.shape]), axes=axes, judge=run_reference)
