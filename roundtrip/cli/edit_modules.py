"""The modules that `roundtrip edit` puts before, inside or after a model."""

from collections.abc import Callable

import torch
import typer
from torch import nn

import roundtrip
from roundtrip.cli.model_factory import make_model


class Pixels(nn.Module):
    """From uint8 pictures with their channels last to normalised floats with their channels first."""

    def __init__(self, mean: torch.Tensor, std: torch.Tensor) -> None:
        super().__init__()
        self.mean, self.std = nn.Buffer(mean.view(-1, 1, 1)), nn.Buffer(std.view(-1, 1, 1))

    def forward(self, pictures: torch.Tensor) -> torch.Tensor:
        return (pictures.permute(0, 3, 1, 2).to(self.mean.dtype) / 255 - self.mean) / self.std


class MeanPooling(nn.Module):
    def forward(self, hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        weights = mask.unsqueeze(-1).to(hidden.dtype)
        return (hidden * weights).sum(1) / weights.sum(1).clamp(min=1)


_READY: dict[str, Callable[[], nn.Module]] = {
    "softmax": lambda: nn.Softmax(-1),
    "sigmoid": nn.Sigmoid,
    "mean-pooling": MeanPooling,
}


def stage(text: str) -> nn.Module:
    if text in _READY:
        return _READY[text]()
    if text.lower().endswith(".onnx"):
        return roundtrip.load(text)
    if ":" not in text:
        raise typer.BadParameter(f"{text!r} is none of {', '.join(_READY)}, file.onnx and script.py:name.")
    return make_model(text, [])


def pixels(model: nn.Module, mean: str, std: str) -> tuple[nn.Module, torch.Tensor]:
    """The module for a model's first input, and an example of what it takes."""
    first = roundtrip.interface(model).inputs[0]
    if len(first.shape or ()) != 4:
        raise typer.BadParameter(
            f"--pixels needs an input of four axes, and `{first.name}` is {first.shape}."
        )
    try:
        means, deviations = (torch.tensor([float(word) for word in text.split(",")]) for text in (mean, std))
    except ValueError:
        raise typer.BadParameter("--mean and --std are numbers with commas, such as 0.5,0.5,0.5.") from None
    usual = (2, max(len(means), len(deviations), 3), 64, 64)
    batch, channels, height, width = (
        dim if type(dim) is int else n for dim, n in zip(first.shape or (), usual)
    )
    return Pixels(means, deviations), torch.zeros(batch, height, width, channels, dtype=torch.uint8)
