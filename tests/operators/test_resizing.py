import numpy as np
import pytest

from roundtrip.errors import UnsupportedError
from tests.operators.drawing import each_revision, ints
from tests.operators.layers import check_trainable, real, revised, scalar, some
from tests.operators.runner import check, run_onnxruntime, run_reference

SCALES = (2, 3, 0.5, 1.5, 0.75, 0.7, 2.3, 1)
TRANSFORMS = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"]


@each_revision("Resize", "Upsample")
def test_resize(case):
    mode = case.pick("nearest", "linear", *["cubic"] * (case.opset >= 11))
    x = real(case, 2, 2, *some(case, 2 if mode == "cubic" else case.integer(2, 3), 3, 7))
    scales = [1, 1] + [case.pick(*SCALES[: 2 if case.pick(False, True) else None]) for _ in x.shape[2:]]
    if case.operator == "Upsample":
        scales = [float(max(scale, 1)) for scale in scales]
    if case.opset < 9:
        check_trainable(case, x, mode=mode, scales=scales)
    elif case.opset < 11:
        check_trainable(case, x, scalar(scales), mode=mode, learning=[0])
    else:
        check_since_11(case, x, mode, scales)


def check_since_11(case, x, mode, scales):
    special = {11: ["tf_half_pixel_for_nn"] * (mode == "nearest"), 19: ["half_pixel_symmetric"]}
    transform = case.pick(*TRANSFORMS, *special.get(case.opset, []))
    settings = revised(
        case,
        mode=mode,
        coordinate_transformation_mode=transform,
        nearest_mode=case.pick("floor", "round_prefer_floor", "round_prefer_ceil", "ceil"),
        cubic_coeff_a=case.pick(-0.75, -0.5),
        exclude_outside=int(mode == "cubic" and case.pick(False, True)),
        antialias=int(mode != "nearest" and case.pick(False, False, True)),
        extrapolation_value=9.0,
    )
    crop = [0, 0] + [-0.25, 0.125, 0.25][: x.ndim - 2] + [1, 1] + [0.75, 1.25, 1][: x.ndim - 2]
    roi, none = scalar(crop if transform == "tf_crop_and_resize" else []), scalar([])
    sizes = ints([2, 2, *(case.pick(2 * size, case.integer(1, 12)) for size in x.shape[2:])])
    target = [scalar(scales)] if case.pick(False, True) else [none if case.opset < 13 else None, sizes]
    # Where they differ, the specification is with onnx.reference: onnxruntime skips an axis whose size
    # stays, even if it is cropped or scaled, and its antialiasing always leaves out what is outside.
    size_stays = any(sizes[2:] == x.shape[2:]) if len(target) == 2 else 1 in scales[2:]
    if mode == "nearest" and size_stays and len(roi):
        return
    judge = run_reference if mode != "nearest" else run_onnxruntime
    check_trainable(case, x, roi, *target, learning=[0], judge=judge, **settings)


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_sizes_for_some_axes(policy, mode):
    x = np.random.default_rng(0).random((1, 2, 4, 8), "f")
    check(
        "Resize", [x, None, None, ints([12, 10])], 19, axes=[3, 2], mode=mode, keep_aspect_ratio_policy=policy
    )


@pytest.mark.parametrize(("length", "size"), [(2, 82), (14, 46), (26, 22), (6, 74), (25, 50), (25, 49)])
def test_nearest_takes_the_same_side_of_an_edge_as_onnxruntime(length, size):
    inputs = [np.arange(length, dtype="f").reshape(1, 1, 1, -1), None, None, ints([1, 1, 1, size])]
    check("Resize", inputs, 19, nearest_mode="floor", coordinate_transformation_mode="asymmetric")


def test_a_scale_gives_the_size_that_float32_does():
    check("Resize", [np.ones((1, 1, 10, 10), "f"), None, scalar([1, 1, 0.7, 0.9])], 19, mode="linear")


def test_unknown_mode_is_refused():
    with pytest.raises(UnsupportedError, match="mode is 'area'"):
        check("Resize", [np.ones((1, 1, 2, 2), "f"), None, scalar([1, 1, 2, 2])], 19, mode="area")
