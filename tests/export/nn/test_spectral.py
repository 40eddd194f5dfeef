import pytest
import torch

from tests.export.judge import agrees, drawn, pick
from tests.export.nn.helpers import images

pytestmark = pytest.mark.filterwarnings("ignore:A window was not provided", "ignore:The length of signal")


@drawn
def test_fourier_transforms(data):
    norm, dim, n = pick(data, None, "ortho", "forward"), pick(data, -1, 0, 2), pick(data, None, 3, 8)

    def all_of_them(x):
        z = torch.complex(x, x.cos())
        spectra = [
            torch.fft.fft(x, n, dim, norm),
            torch.fft.ifft(z, n, dim, norm),
            torch.fft.rfft(x, n, dim, norm),
            torch.fft.rfft2(x, norm=norm),
            torch.fft.fftn(z, dim=(1, 3)),
        ]
        signals = torch.fft.irfft(z, n, -1, norm), torch.fft.irfft2(z, x.shape[2:], norm=norm)
        return [*map(torch.view_as_real, spectra), *signals]

    agrees(all_of_them, images(data, 2, low=2), since=17, tolerance=1e-4)


@drawn
def test_short_time_transform_and_its_inverse(data):
    n_fft, center = pick(data, 16, 15, 20), pick(data, True, False)
    width = pick(data, n_fft, 12) if center else n_fft
    settings = n_fft, pick(data, None, 5), width, pick(data, torch.hamming_window(width), None), center
    flags = {"normalized": pick(data, False, True), "onesided": pick(data, True, False)}
    same_length = pick(data, False, True)

    def filtered(x):
        z = torch.stft(x, *settings, **flags, return_complex=True)
        y = torch.istft(
            z * z.abs().sigmoid(), *settings, **flags, length=x.shape[-1] if same_length else None
        )
        return torch.view_as_real(z), z[..., :-1].abs() ** 2, y

    examples = [torch.randn(2, 40), torch.randn(3, 77), torch.randn(1, 31)]
    agrees(filtered, pick(data, examples, [x[0] for x in examples]), since=11)


def test_complex_arithmetic():
    def all_of_them(x):
        z = torch.view_as_complex(x.reshape(x.shape[0], 3, 2))
        turn = torch.polar(x[0, :3].abs() + 1, x[0, 3:])
        results = (
            z * turn,
            z / turn,
            2 - z.conj(),
            z / 2 + x[:, :3],
            (1j * z).exp(),
            torch.cat([z, -z]).sum(0),
        )
        return [*map(torch.view_as_real, results), z.angle(), z.transpose(0, 1).real, z.flatten().imag]

    agrees(all_of_them, [torch.randn(n, 6) for n in (2, 5, 1)], since=11)
