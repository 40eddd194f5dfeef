"""The model behind whatever a user passes to be looked at."""

from torch import nn

from roundtrip.exporters.capture.subject import as_module
from roundtrip.loading import load
from roundtrip.onnxfile import Source
from roundtrip.saving import Model


def opened(model: Model | Source, device: str = "cpu") -> nn.Module:
    """A module without torch's wrappers, a function as a module, or a file's model, loaded to `device`."""
    if isinstance(model, nn.Module) or callable(model):
        return as_module(model)
    return load(model, device=device)
