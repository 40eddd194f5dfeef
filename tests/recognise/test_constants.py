"""Which of a file's float tensors train, and that training stays finite."""

import math
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import roundtrip
from roundtrip import edit
from tests.importing.graphs import operators, parse
from tests.recognise.decoders import decoder_file, language_model, merged
from tests.recognise.judging import exported, load_and_check, perturbed, without_names

STEPS = torch.arange(32.0)
ANGLES = 2 * math.pi * STEPS[:17, None] * STEPS / 32
FOURIER = torch.cat([ANGLES.cos(), -ANGLES.sin()])
PHASES = STEPS[:, None] * 1000 ** (-STEPS[:16] / 16)
SINUSOIDS = torch.stack([PHASES.sin(), PHASES.cos()], -1).flatten(1)
MEL = (1 - (STEPS[:, None] - torch.tensor([2, 4.5, 7.5, 11, 16, 22])).abs() / torch.linspace(2, 6, 6)).relu()
CELLS = torch.cartesian_prod(STEPS[:4], STEPS[:8])
SOBEL = torch.tensor([[1.0, 0, -1], [2, 0, -2], [1, 0, -1]])
COLOURS = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


class Uses(nn.Module):
    """Applies a tensor to its input, of shape (2, 3, 32, 32), or to what a layer makes of that."""

    def __init__(self, tensor, use, first):
        super().__init__()
        self.fc, self.tensor, self.use, self.first = (
            nn.Linear(32, 32),
            nn.Parameter(tensor.clone()),
            use,
            first,
        )

    def forward(self, x):
        if self.first:
            return self.fc(x[0, 0]), self.use(x, self.tensor)
        return self.use(self.fc(x).tanh(), self.tensor)


def along_rows(x, filters):
    return F.conv1d(x.reshape(-1, 1, 32), filters[:, None])


def per_channel(x, kernel):
    return F.conv2d(x, kernel, groups=3)


FIRST, LATER = True, False
FIXED = {
    "Fourier filters": (FOURIER * torch.hann_window(32), along_rows, FIRST),
    "Fourier filters in half precision": (
        (FOURIER * torch.hann_window(32)).half().float(),
        along_rows,
        FIRST,
    ),
    "a Fourier matrix with a lopsided window": ((FOURIER * (1 + STEPS / 9)).T, torch.matmul, LATER),
    "a cosine transform": ((math.pi / 32 * (STEPS[:, None] + 0.5) * STEPS[:13]).cos(), torch.matmul, LATER),
    "a mel filterbank": (MEL, torch.matmul, LATER),
    "a low-pass filter": (torch.sinc((STEPS[None, :12] - 5.5) / 2), along_rows, LATER),
    "an edge filter": (SOBEL.repeat(3, 1, 1, 1), per_channel, LATER),
    "a box filter": (torch.full((3, 1, 3, 3), 1 / 9), per_channel, LATER),
    "a window": (torch.hamming_window(32), torch.mul, LATER),
    "half a window": (torch.hamming_window(64)[:32], torch.mul, LATER),
    "a sinc grid": (STEPS[None] * 0.013 - 0.42, lambda x, grid: (x[..., :1] @ grid).sin(), LATER),
    "frequencies": (1000 ** (-STEPS / 32), lambda x, rates: (x * rates).cos(), LATER),
    "sinusoidal positions": (SINUSOIDS, torch.add, LATER),
    "anchor centres": (CELLS.T + 0.5, lambda x, grid: x[:, :, :2] + grid, LATER),
    "anchors as fractions": ((CELLS + 0.5) / 7, lambda x, grid: x[..., :2] + grid, LATER),
    "strides": (torch.tensor([8.0] * 24 + [16.0] * 8), torch.mul, LATER),
    "a projection of bins": (STEPS[:, None], lambda x, bins: x.softmax(-1) @ bins, LATER),
    "a soft argmax": (torch.linspace(-1, 1, 32), lambda x, places: x.softmax(-1) * places, LATER),
    "a mean": (noise(32), torch.sub, FIRST),
    "a deviation": (COLOURS, torch.div, FIRST),
    "a factor for each colour": (1 / COLOURS, torch.mul, FIRST),
    "a mask of ones": (torch.ones(32, 32).tril(), torch.mul, LATER),
    "a mask of -100": (torch.full((32, 32), -100.0).triu(1), torch.add, LATER),
}
LEARNT = {
    "positions": (noise(32, 32), torch.add, FIRST),
    "fresh positions": (torch.zeros(32, 32), torch.add, LATER),
    "positions that began as sinusoids": (SINUSOIDS + 1e-3 * noise(32, 32), torch.add, LATER),
    "filters that began as Fourier's": (FOURIER + 1e-3 * noise(34, 32), along_rows, FIRST),
    "a filterbank that began as mel": (MEL + 1e-3 * noise(32, 6), torch.matmul, LATER),
    "a fresh class token": (torch.zeros(2, 3, 1, 32), lambda x, token: torch.cat([token, x], 2), LATER),
    "a fresh layer scale": (torch.full((32,), 1e-5), torch.mul, LATER),
    "a layer scale in bfloat16": ((1 + 0.004 * noise(32)).bfloat16().float(), torch.mul, LATER),
    "a layer scale after a few steps": (1 + 1e-5 * noise(32), torch.mul, LATER),
    "a gain on the input": (1 + 0.1 * noise(32), torch.mul, FIRST),
    "a fresh gain on the colours": (torch.ones(3, 1, 1), torch.mul, FIRST),
    "a centre": (noise(32), torch.sub, LATER),
    "mixing rates that begin as a ramp": (STEPS / 32, torch.mul, LATER),
    "a fresh identity": (torch.eye(32), torch.matmul, LATER),
    "a fresh identity filter": (nn.init.dirac_(torch.empty(3, 1, 3, 3), 3), per_channel, LATER),
    "three taps in half precision": (torch.tensor([[0.301, -0.7, 0.3]]).half().float(), along_rows, LATER),
    "binary filters": (noise(3, 1, 3, 3).sign(), per_channel, FIRST),
    "a pruned positive matrix": ((noise(32, 8) - 1).relu(), torch.matmul, LATER),
    "reference points": (noise(32, 2), lambda x, points: x[..., :2] + points, LATER),
}


@pytest.mark.parametrize("name", FIXED | LEARNT)
def test_a_tensor_with_no_name_trains_only_if_it_may_have_been_learnt(name):
    tensor, use, first = (FIXED | LEARNT)[name]
    x = noise(2, 3, 32, 32)
    model = load_and_check(without_names(exported(Uses(tensor, use, first), x)), x)
    trained = sum(parameter.numel() for parameter in model.parameters()) - 32 * 33
    assert trained == (tensor.numel() if name in LEARNT else 0)


@pytest.mark.parametrize(
    ("name", "trains"),
    [("mask_token", True), ("log_std", True), ("attn_mask", False), ("std", False), ("pixel_mean", False)],
)
def test_a_name_can_tell(name, trains):
    file = exported(Uses(noise(32), torch.mul, LATER), noise(2, 32))
    for item in file.graph.initializer:
        item.name = name if item.name == "tensor" else item.name
    file.graph.node[-1].input[1] = name
    model = roundtrip.load(file)
    assert model.state_dict(keep_vars=True)[name].requires_grad == trains


class Spectrum(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("basis", (FOURIER * torch.hann_window(32))[:, None])

    def forward(self, x):
        real, imaginary = F.conv1d(x, self.basis, torch.zeros(34), stride=16).chunk(2, 1)
        return (real**2 + imaginary**2).sqrt()


@pytest.fixture
def listener():
    layers = OrderedDict(stft=Spectrum(), norm=perturbed(nn.BatchNorm1d(17)), head=nn.Conv1d(17, 2, 1))
    return roundtrip.load(exported(nn.Sequential(layers), noise(2, 1, 64)))


def trainable(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


def test_a_constant_stays_one_until_it_is_named(listener):
    learnt, keys = {"norm.weight", "norm.bias", "head.weight", "head.bias"}, set(listener.state_dict())
    model = roundtrip.load(roundtrip.to_onnx(listener))
    edit.freeze(model)
    edit.unfreeze(model)
    edit.unfreeze(model, "stft", dry_run=True)
    assert trainable(model.requires_grad_()) == learnt
    edit.unfreeze(model, "stft.conv.weight")
    assert trainable(model) == learnt | {"stft.conv.weight"}
    edit.unfreeze(model, "stft")
    assert trainable(roundtrip.load(roundtrip.to_onnx(model))) == learnt | {"stft.conv.weight"}
    edit.unfreeze(listener, "stft")
    assert trainable(listener) == learnt | {"stft.conv.weight", "stft.conv.bias"}
    assert set(listener.state_dict()) == keys
    listener(torch.cat([noise(1, 1, 64), torch.zeros(1, 1, 64)])).sum().backward()
    assert listener.stft.conv.weight.grad.isfinite().all() and listener.stft.conv.weight.grad.any()
    with pytest.raises(roundtrip.RoundtripError, match="running_mean` has no gradient"):
        edit.unfreeze(listener, "norm.running_mean")


SINGULAR = {
    "magnitude": lambda a, b: (a * a + b * b).sqrt(),
    "compression": lambda a, b: (a * a + b * b) ** 0.25,
    "phase": lambda a, b: torch.atan2(a + 1, b) * a,
    "division where it can": lambda a, b: torch.where(b == 0, 0, a / b),
    "floored logarithm": lambda a, b: (a * a + b * b).log().clamp(min=-50),
}


@pytest.mark.parametrize("name", SINGULAR)
def test_a_silent_row_adds_nothing_to_the_gradient(name):
    original = Uses(noise(32), lambda x, gain: SINGULAR[name](*(x * gain).chunk(2, -1)), LATER)
    original.fc.bias = None
    x = torch.cat([noise(1, 32), torch.zeros(1, 32)])
    file = exported(original, x)
    model = load_and_check(file, x, fuse=False)
    saved = roundtrip.to_onnx(model, check=False)
    assert operators(saved.graph).count("Where") == operators(file.graph).count("Where")
    model.double()(x.double()).sum().backward()
    original.double()(x[:1].double()).sum().backward()
    torch.testing.assert_close(model.fc.weight.grad, original.fc.weight.grad)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_the_branches_of_a_merged_decoder_share_their_weights(kind):
    original = language_model(kind)
    halves = decoder_file(original, with_past=False), decoder_file(original)
    for share in (True, False):
        model = roundtrip.load(merged(*halves, share=share), fuse=False).model
        assert dict(model.named_parameters()).keys() == dict(original.named_parameters()).keys()


def test_branches_share_only_equal_weights_of_one_module():
    def sizes(second):
        text = """m (bool c, float[2, 4] x) => (float[2, 4] y) {
            y = If(c) <then_branch = a () => (float[2, 4] p) { p = Mul(x, one) },
                       else_branch = b () => (float[2, 4] q) { q = Mul(x, other) }> }"""
        model = roundtrip.load(parse(text, one=noise(4).numpy(), other=second.numpy()))
        return [parameter.numel() for parameter in model.parameters()]

    assert sizes(noise(4)) == [4]
    assert sizes(noise(4) * torch.tensor([1, 1, 1, 2])) == [4, 4]


class Stated(nn.Module):
    """With tensors whose values and places would mislead."""

    def __init__(self):
        super().__init__()
        self.fc, self.centre, self.tau = nn.Linear(8, 8), nn.Parameter(noise(8)), nn.Parameter(noise(1)[0])
        self.register_buffer("projection", noise(8, 8))
        self.register_buffer("signs", noise(9)[1:])
        self.register_buffer("scale", torch.tensor(2.5))

    def forward(self, x):
        y = F.linear(self.fc(x - self.centre) * self.tau, self.projection) * self.signs
        return y.tanh() * self.scale + (0.7 ** torch.arange(8))


def test_the_dynamo_exporter_says_which_were_parameters():
    original, x = Stated(), noise(3, 8) + 1
    assert trainable(load_and_check(exported(original, x, dynamo=True), x)) == trainable(original)


class Scores(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.logit_scale, self.use = nn.Parameter(torch.tensor(0.7)), use

    def forward(self, x):
        return self.use(x @ x.transpose(1, 2), self.logit_scale).softmax(-1) @ x


@pytest.mark.parametrize("use", [torch.mul, torch.div, lambda x, scale: x * scale.clamp(max=4).exp()])
def test_a_temperature_trains_inside_a_formula(use):
    original, x = Scores(use), noise(2, 3, 4)
    model = load_and_check(exported(original, x), x)
    for each in (model, original):
        each(x).sum().backward()
    torch.testing.assert_close(model.logit_scale.grad, original.logit_scale.grad)
