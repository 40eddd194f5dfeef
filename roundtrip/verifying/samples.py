"""Made-up inputs for a loaded model."""

from typing import Any

import torch
from torch import nn

from roundtrip.errors import RoundtripError
from roundtrip.exporters.capture.inputs import candidates
from roundtrip.exporters.capture.objects import from_tree
from roundtrip.observing import Observed, observe
from roundtrip.program.interface import interface_of
from roundtrip.program.scope import TensorSpec

_ADVICE = "Pass an example (on the command line, --inputs)."


def made_up_run(model: nn.Module) -> tuple[dict[str, Any], Observed]:
    """Keyword arguments that the model runs on, the same each time, and that run."""
    interface = interface_of(model)
    if interface is None:
        raise RoundtripError(f"this model does not know its inputs. {_ADVICE}")
    errors, tried = [], set()
    for inputs in candidates(model, interface, (), None, None):
        if (sizes := tuple(spec.example for spec in inputs.specs)) not in tried:
            tried.add(sizes)
            example = _sample(model, inputs.trees)
            try:
                return example, observe(model, example)
            except (RuntimeError, ValueError, IndexError, RoundtripError) as error:
                errors.append(error)
    reason = str(errors[0]).partition("\n")[0].rstrip(".")
    raise RoundtripError(f"the model does not run on made-up inputs ({reason}). {_ADVICE}") from errors[0]


def _sample(model: nn.Module, trees: dict[str, Any]) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(0)
    device = next(model.parameters(), torch.empty(0)).device

    def tensor(spec: Any) -> Any:
        if type(spec) is not TensorSpec:
            return spec
        values = torch.randn(spec.example or (), generator=generator)
        if not (spec.dtype.is_floating_point or spec.dtype.is_complex):
            # Ones are valid as ids, masks, lengths and indices alike. Zeros at a row's end are padding.
            values = torch.ones_like(values)
            if values.ndim > 1 and values.numel() and values.shape[-1] > 3:
                values[-1, ..., -1] = 0
        return values.to(device, spec.dtype)

    return from_tree(trees, tensor)  # type: ignore[no-any-return]
