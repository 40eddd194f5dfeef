import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume

import roundtrip
from tests.export.judge import agrees, drawn, export, pick
from tests.export.nn.helpers import images, ints, runnable


def target(data, axes):
    if pick(data, True, False):
        return {"size": ints(data, 1, 14, axes)}
    factors = [pick(data, 2, 3.0, 0.5, 1.5, 0.7, 1.1, 2.3, 1.25, 1) for _ in range(axes)]
    return {"scale_factor": pick(data, factors[0], factors), "recompute_scale_factor": pick(data, None, True)}


def check(data, axes, **settings):
    settings |= target(data, axes)

    def resize(x):
        return F.interpolate(x, **settings)

    examples = runnable(resize, images(data, axes))
    # Antialiased to a width of 1, torch repeats its first row.
    assume(not settings.get("antialias") or all(resize(x).size(-1) > 1 for x in examples))
    agrees(resize, examples, since=9)


@drawn
def test_nearest_and_area(data):
    check(data, pick(data, 2, 1, 3), mode=pick(data, "nearest", "nearest-exact", "area"))


@drawn
def test_linear_and_cubic(data):
    axes, mode = pick(data, (2, "bilinear"), (2, "bicubic"), (1, "linear"), (3, "trilinear"))
    check(data, axes, mode=mode, align_corners=pick(data, False, True))


@drawn
def test_antialiasing(data):
    mode = pick(data, "bilinear", "bicubic", "lanczos")
    align = mode != "lanczos" and pick(data, False, True)
    check(data, 2, mode=mode, align_corners=align, antialias=True)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear", "area"])
def test_resizing_to_the_size_of_another_tensor(mode):
    # Dividing by the scale and multiplying by its inverse round differently for the later pairs.
    pairs = [(5, 9), (1, 4), (7, 1), (14, 46), (26, 22), (2, 82), (6, 74), (30, 58)]
    examples = [(torch.randn(1, 2, old), torch.randn(new)) for old, new in pairs]
    agrees(lambda x, like: F.interpolate(x, like.shape, mode=mode), examples, since=9)


@pytest.mark.parametrize(
    ("opset", "operator"), [(7, "Upsample"), (9, "Upsample"), (10, "Resize"), (19, "Resize")]
)
def test_doubling_is_one_node(opset, operator):
    examples = [torch.randn(2, 2, 3, 4), torch.randn(1, 2, 1, 5)]
    assert agrees(lambda x: F.interpolate(x, scale_factor=2), examples)[opset] == [operator]
    assert agrees(lambda x: F.interpolate(x, [2 * n for n in x.shape[2:]]), examples)[opset] == [operator]


def test_smooth_resizing_of_bytes_is_refused():
    x = torch.zeros(1, 3, 4, 4, dtype=torch.uint8)
    with pytest.raises(roundtrip.RoundtripError, match=r"float\(\)"):
        export(lambda x: F.interpolate(x, 7, mode="bilinear"), x)


@drawn
def test_grid_sample(data):
    axes, mode = pick(data, (2, "bilinear"), (2, "nearest"), (2, "bicubic"), (3, "bilinear"), (3, "nearest"))
    settings = mode, pick(data, "zeros", "border", "reflection"), pick(data, False, True)
    examples = [(x, torch.randn(len(x), *[len(x) + 1] * axes, axes) * 1.5) for x in images(data, axes)]
    agrees(lambda x, grid: F.grid_sample(x, grid, *settings), examples, since=9, tolerance=1e-4)


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@drawn
def test_affine_grid(data):
    axes, align = pick(data, 2, 3), pick(data, False, True)
    examples = [(torch.randn(len(x), axes, axes + 1), x) for x in images(data, axes)]
    agrees(lambda theta, x: F.affine_grid(theta, x.shape, align), examples, since=9)
