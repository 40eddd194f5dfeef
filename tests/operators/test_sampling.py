import numpy as np

from tests.operators.drawing import each_revision, ints
from tests.operators.layers import check_trainable, maybe, real, revised, scalar, some
from tests.operators.runner import run_onnxruntime


@each_revision("GridSample")
def test_grid_sample(case):
    mode = case.pick("linear", "nearest", "cubic")
    rank = case.integer(2, 3) if case.opset >= 20 and mode != "cubic" else 2
    x, grid = real(case, 2, 3, *some(case, rank, 2, 5)), real(case, 2, *some(case, rank, 1, 4), rank)
    mode = f"bi{mode}" if case.opset < 20 and mode != "nearest" else mode
    padding = case.pick("zeros", "border", "reflection")
    check_trainable(case, x, grid, mode=mode, padding_mode=padding, **case.flags("align_corners"))


@each_revision("AffineGrid")
def test_affine_grid(case):
    rank = case.integer(2, 3)
    size = ints([2, 3, *some(case, rank, 2, 4)])
    check_trainable(case, real(case, 2, rank, rank + 1), size, **case.flags("align_corners"))


@each_revision("CenterCropPad")
def test_center_crop_pad(case):
    x = real(case, *case.shape(1, empty=False))
    axes = maybe(case, case.axes(x.ndim))
    check_trainable(case, x, ints(some(case, len(axes or x.shape), 1, 7)), axes=axes)


@each_revision("DepthToSpace", "SpaceToDepth")
def test_blocks(case):
    block = case.integer(1, 3)
    x = real(case, 2, 2 * block**2, 2 * block, 3 * block)
    settings = revised(case, blocksize=block, mode=case.pick("DCR", "CRD"))
    check_trainable(case, x, **settings)
    case.check(x[:0], **settings)


def boxes(case, count, size):
    """Some reach outside an image of this size."""
    corners = case.random.uniform(-2, size + 2, (count, 2, 2)).astype("f")
    return np.sort(corners, 1).reshape(count, 4)


@each_revision("RoiAlign")
def test_roi_align(case):
    settings = revised(
        case,
        mode=case.pick("avg", "max"),
        coordinate_transformation_mode=case.pick("half_pixel", "output_half_pixel"),
        sampling_ratio=case.integer(0, 2),
        output_height=case.integer(1, 3),
        output_width=case.integer(1, 3),
        spatial_scale=case.pick(1.0, 0.5),
    )
    count = case.pick(5, 1, 0)
    inputs = real(case, 2, 3, 8, 7), boxes(case, count, 8), case.random.integers(0, 2, count)
    check_trainable(case, *inputs, learning=[0], **settings)


@each_revision("MaxRoiPool")
def test_max_roi_pool(case):
    def judge(model, feeds):
        # Nothing runs opset 22, which only added bfloat16.
        model.opset_import[0].version = 21
        return run_onnxruntime(model, feeds)

    regions = np.hstack([case.random.integers(0, 2, (4, 1)).astype("f"), boxes(case, 4, 12)])
    settings = {"pooled_shape": some(case, 2, 1, 7), "spatial_scale": case.pick(1.0, 0.5)}
    check_trainable(case, real(case, 2, 3, 9, 12), regions, learning=[0], judge=judge, **settings)


@each_revision("NonMaxSuppression")
def test_non_max_suppression(case):
    count = case.pick(20, 1, 0)
    corners = abs(np.stack([boxes(case, count, 8), boxes(case, count, 8)[:, ::-1]]))
    limits = ints([case.pick(3, 100, 0)]), maybe(case, scalar([0.3])), maybe(case, scalar([0.5]))
    case.check(corners, case.array((2, 3, count), "f"), *limits, **case.flags("center_point_box"))
