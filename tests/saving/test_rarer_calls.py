"""Calls that research code makes: grouped products, `vmap`, complex weights, computed `groups` and more."""

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import roundtrip
from roundtrip.errors import ExportError
from roundtrip.testing import assert_roundtrip

slow = pytest.mark.slow


class With(nn.Module):
    """A function of some weights and the inputs."""

    def __init__(self, function, *weights):
        super().__init__()
        self.function, self.weights = function, nn.ParameterList(weights)

    def forward(self, x):
        return self.function(x, *self.weights)


def check(function, shape, other, *weights):
    """The axes on which the two shapes differ have to stay dynamic."""
    shapes = [[a if a == b else None for a, b in zip(shape, other)]]
    return assert_roundtrip(
        With(function, *weights), torch.randn(shape), others=[torch.randn(other)], shapes=shapes
    )


def modulated(x, weight, convolve=F.conv2d):
    batch, channels, height, width = x.shape
    kernels = (weight * x.mean((2, 3)).view(batch, 1, channels, 1, 1)).view(-1, channels, 3, 3)
    y = convolve(x.reshape(1, -1, height, width), kernels, stride=2, groups=batch)
    return y.view(batch, channels, *y.shape[2:])


def correlated(x, bias):
    batch, channels = x.shape[:2]
    kernels = x[:, :, 2:, 3:].reshape(batch * channels, 1, x.size(2) - 2, -1)
    y = F.conv2d(x.view(1, -1, *x.shape[2:]), kernels, bias.repeat(batch), groups=batch * channels)
    return y.view(batch, channels, *y.shape[2:])


@pytest.mark.parametrize(
    ("function", "weight"),
    [
        (modulated, (3, 3, 3, 3)),
        pytest.param(lambda x, w: modulated(x, w, F.conv_transpose2d), (3, 3, 3, 3), marks=slow),
        pytest.param(correlated, (3,), marks=slow),
    ],
)
def test_groups_may_follow_the_batch(function, weight):
    check(function, (2, 3, 6, 7), (5, 3, 8, 6), torch.randn(weight))


@slow
def test_groups_may_follow_the_channels():
    def blurred(x, kernel):
        return F.conv2d(x, kernel.expand(x.size(1), 1, 3, 3), groups=x.size(1))

    check(blurred, (2, 3, 6, 7), (1, 5, 8, 6), torch.randn(1, 1, 3, 3))


@pytest.mark.parametrize(("batch_first", "side"), [(True, "right"), pytest.param(False, "left", marks=slow)])
def test_pad_sequence(batch_first, side):
    def padded(a, b):
        return pad_sequence([a, b * 2], batch_first, -1.0, side)

    example, other = (torch.randn(2, 3), torch.randn(4, 3)), (torch.randn(6, 2), torch.randn(1, 2))
    assert_roundtrip(padded, example, others=[other])


@pytest.mark.parametrize(
    "name", ["scatter", *(pytest.param(n, marks=slow) for n in ["scatter_add", "scatter_"])]
)
def test_scatter_takes_a_larger_source(name):
    def scattered(x):
        return getattr(torch.zeros_like(x), name)(1, x[1:].topk(2).indices, x)

    check(scattered, (3, 5), (4, 7))


def pairwise(x, weight):
    def distance(a, b):
        return {"gap": (a @ weight - b).square().sum(), "both": a + b}

    return torch.vmap(torch.vmap(distance, (None, 0)), (0, None), out_dims=1)(x, x)


@pytest.mark.parametrize(
    "function",
    [pairwise, pytest.param(lambda x, w: torch.vmap(torch.outer, 1, chunk_size=2)(x @ w, x), marks=slow)],
)
def test_vmap(function):
    check(function, (3, 4), (5, 4), torch.randn(4, 4))


@slow
def test_vmap_over_a_layer():
    class Mapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Sequential(nn.Linear(4, 3), nn.GELU())

        def forward(self, x):
            return torch.func.vmap(self.layer, in_dims=1)(x)

    assert_roundtrip(Mapped(), torch.randn(2, 3, 4), others=[torch.randn(1, 5, 4)])


def test_random_numbers_under_vmap_are_refused():
    with pytest.raises(ExportError, match="random numbers under `vmap`"):
        roundtrip.to_onnx(lambda x: torch.vmap(torch.rand_like, randomness="same")(x), torch.ones(2, 3))


def spectral(x, weight):
    spectrum = torch.fft.rfft2(x)
    kept = torch.zeros(*spectrum.shape, dtype=torch.cfloat, device=x.device)
    kept[:, :, :2, :2] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, :2, :2], weight)
    kept[..., :1] += spectrum[..., 1:2]
    return torch.fft.irfft2(kept, s=x.shape[-2:])


def test_complex_weights():
    back = check(spectral, (2, 3, 8, 8), (1, 3, 6, 10), torch.randn(3, 3, 2, 2, dtype=torch.cfloat))
    assert back.weights[0].dtype == torch.cfloat


@slow
@pytest.mark.parametrize(
    "function",
    [
        lambda z, w: F.linear(z, w, w[0]),
        lambda z, w: F.conv1d(z[..., None], w[..., None], w[1]),
        lambda z, w: torch.einsum("bi,ij,jk->bk", z, w, w.conj()) + z @ w.T,
        lambda z, w: torch.where(z.real > 0, z, 1j) * F.pad(w[0, 1:], (1, 0), value=2.0).log(),
    ],
)
def test_complex_products(function):
    weight = torch.randn(3, 3, dtype=torch.cfloat).T
    check(lambda x, w: torch.view_as_real(function(x.to(w.dtype) * (1 + 2j), w)), (2, 3), (4, 3), weight)


@slow
@pytest.mark.parametrize("ranks", [(2, 3), (3, 2), (2, 2), (3, 3)])
def test_grouped_products(ranks):
    def grouped(x):
        offsets = torch.tensor([4, 4, 8], dtype=torch.int32) if min(ranks) == 2 else None
        a, b = (x if rank == 3 else x[0] for rank in ranks)
        return torch._grouped_mm(a, b.mT, offs=offsets)

    assert_roundtrip(grouped, torch.randn(3, 8, 8), shapes=[(3, 8, 8)])


@slow
@pytest.mark.parametrize("limits", [(0, 0), (-1, 1), (2, 2)])
def test_histc(limits):
    check(lambda x: torch.histc(x, 5, *limits), (4, 9), (1, 1))


@slow
def test_strides_and_sizes_in_tensors_stay_dynamic():
    def windows(x):
        rows = x.transpose(0, 1)
        count = torch.div(rows.size(0), 2, rounding_mode="trunc") - 1
        step, across = rows.stride()
        return rows.as_strided((count, 4, rows.size(1)), (2 * step, step, across)) * 2

    check(windows, (2, 8), (3, 11))


@slow
def test_the_extremes_of_a_shape_stay_dynamic():
    check(lambda x: x * min(x.shape) / max(size + 1 for size in x.shape), (2, 3), (5, 4))


@slow
def test_elementwise_calls_of_einx_stay_dynamic():
    einx = pytest.importorskip("einx")

    def gaps(x):
        table = einx.subtract("... j, ... i -> 1 ... i j", x, x * 2)
        return einx.where("b j, a b i j,", x > 0, table, 0.5), einx.multiply("j b, b j -> b j", x.T, x)

    check(gaps, (2, 3), (4, 5))


@pytest.mark.parametrize("result", [0, (0.5, None, True)])
def test_a_model_that_returns_only_constant_numbers(result):
    proto = roundtrip.to_onnx(lambda x: result, x := torch.ones(2))
    back = roundtrip.load(proto)
    assert back(x) == result and roundtrip.to_onnx(back) == proto
    found = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": x.numpy()})
    assert [y.item() for y in found] == ([0.5, True] if result else [0])


class WithIdleLoss(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y, 0.0, {"count": 3, "hidden": y.relu()}


def test_a_constant_number_keeps_its_place_among_the_outputs():
    model, x = WithIdleLoss(4, 2).eval(), torch.randn(3, 4)
    back = assert_roundtrip(model, x, output_names=["y", "h"])
    assert roundtrip.verify(model, roundtrip.to_onnx(back), x).ok
    roundtrip.edit.append(back, nn.Tanh(), inputs=["h"])
    session = onnxruntime.InferenceSession(roundtrip.to_onnx(back).SerializeToString())
    assert [output.name for output in session.get_outputs()] == ["y", "output_1", "output_2_count", "h"]
    y, loss, count, hidden = session.run(None, {"x": x.numpy()})
    assert (loss, count) == (0, 3)
    torch.testing.assert_close(torch.from_numpy(y), model(x)[0])
    torch.testing.assert_close(torch.from_numpy(hidden), model(x)[0].relu().tanh())


@pytest.mark.parametrize(
    ("make", "batch"),
    [
        (lambda x, scale: torch.distributions.Beta(x.exp(), scale), None),
        (lambda x, scale: torch.distributions.Gamma(x.exp() * scale, 2.0), None),
        (lambda x, scale: torch.distributions.MultivariateNormal(x, scale.diag()), 4),
    ],
    ids=["beta", "gamma", "multivariate normal"],
)
def test_a_distribution_keeps_its_density_its_draws_and_their_gradients(make, batch):
    class Policy(With):
        def forward(self, x):
            distribution = make(x, self.weights[0].exp())
            return distribution.log_prob(distribution.rsample() if self.training else x.sigmoid())

    model = Policy(None, torch.randn(3))
    assert_roundtrip(model, torch.randn(4, 3), others=[torch.randn(batch or 6, 3)], shapes=[(batch, 3)])


def test_a_hook_that_clips_only_large_gradients_is_refused():
    model = nn.Linear(2, 2)
    model.weight.register_hook(lambda grad: grad / grad.norm() if grad.norm() > 10 else None)
    with pytest.raises(ExportError, match="a hook changes its gradient"):
        roundtrip.to_onnx(model, torch.ones(3, 2))
