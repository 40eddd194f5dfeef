"""Putting a file's weights into a model of the user's own class."""

from typing import Any

import torch
from torch import Tensor, nn

from roundtrip.api.load import load
from roundtrip.api.load_weights.file_inputs import Arguments, copied, for_file
from roundtrip.api.load_weights.matching import Attempt, Guesses, WeightSource
from roundtrip.api.load_weights.weight_uses import Use, Watcher, state_of, tolerance
from roundtrip.errors import EditError
from roundtrip.ir.interface import interface_of
from roundtrip.onnx import io
from roundtrip.tracer.containers import tensors_in
from roundtrip.tracer.inputs import split_example

__all__ = ["load_weights"]


# How many runs in a row may fail without getting any further.
_RETRIES = 40


def load_weights(existing: nn.Module, source: io.Source, example: Any) -> list[str]:
    """Put a file's weights into a model of your own class, which computes the same function.

    Layers are matched by what they do on the example, so names may differ or be missing. Transposes are
    undone. A BatchNorm that the file has folded away is set to pass its input on.

    Args:
        example: As for `save`, with varied values rather than zeros. Both models run on it. For a
            decoder, token ids are enough: the file gets a mask, positions and an empty cache.

    Returns:
        The names of the parameters that stay as they were: the outputs do not depend on them, and the file
        has none of that name.

    Raises:
        EditError: No assignment makes the outputs agree. The model is unchanged.

    >>> x = torch.randn(3, 4)
    >>> file = roundtrip.to_onnx(nn.Sequential(nn.Linear(4, 2)), x)
    >>> roundtrip.load_weights(nn.Linear(4, 2), file, x)
    []
    """
    arguments = split_example(example)
    device = next((tensor.device for tensor in tensors_in(arguments)), torch.device("cpu"))
    loaded = load(source, fuse=False, device=device, dequantize=True)
    file = WeightSource(state_of(loaded), [])

    def note(use: Use) -> dict[str, Tensor]:
        file.uses.append(use)
        return {}

    try:
        expected = _results(loaded, Watcher(loaded, note).run(*for_file(loaded, existing, copied(arguments))))
    except Exception as error:
        raise _refusal(f"the file does not run on this example ({error})") from error
    assigned, own = _search(existing, arguments, file, expected), state_of(existing)
    for name in own.keys() - assigned.keys():
        if name in file.tensors and file.tensors[name].shape == own[name].shape and _is_unused(name, file):
            assigned[name] = file.tensors[name]
    if on_meta := next((name for name in assigned if own[name].is_meta), None):
        raise _refusal(f"`{on_meta}` is on the meta device, so call `to_empty` first")
    with torch.no_grad():
        for name, tensor in assigned.items():
            own[name].copy_(tensor)
    return [name for name, _ in existing.named_parameters() if name not in assigned]


def _is_unused(name: str, file: WeightSource) -> bool:
    return not any(name in use.weights.values() for use in file.uses)


def _results(loaded: nn.Module, outputs: list[Tensor]) -> list[Tensor]:
    """The file's outputs but for its cache, which the user's class may lay out otherwise or not return."""
    specs = interface.outputs if (interface := interface_of(loaded)) else ()
    if len(specs) != len(outputs):
        return outputs
    return [x for spec, x in zip(specs, outputs) if not spec.name.startswith("present")] or outputs


def _search(
    model: nn.Module, arguments: Arguments, file: WeightSource, expected: list[Tensor]
) -> dict[str, Tensor]:
    guesses, furthest, retries, reason = Guesses(), -1, _RETRIES, ""
    reordered: Attempt | None = None
    while True:
        attempt = Attempt(model, file, guesses)
        try:
            outputs = Watcher(model, attempt.handle).run(*copied(arguments))
        except (IndexError, RuntimeError, ValueError) as error:
            # A wrong guess at a table of indices can end the run.
            outputs = []
            attempt.obstacle = attempt.obstacle or (len(attempt.assigned), f"it fails to run ({error})")
        if attempt.is_whole() and all(any(_agree(y, wanted) for y in outputs) for wanted in expected):
            # Two heads that have each other's weights give the same outputs, in another order.
            if _in_order(outputs, expected) and (not reordered or attempt.kinship >= reordered.kinship):
                return attempt.assigned
            reordered = attempt if not reordered or attempt.kinship > reordered.kinship else reordered
        reached, why = attempt.obstacle or (len(attempt.assigned), "its layers fit, but the outputs differ")
        if reached > furthest:
            furthest, retries, reason = reached, _RETRIES, why
        retries -= 1
        if not retries or not guesses.advance():
            if reordered:
                return reordered.assigned
            raise _refusal(reason)


def _in_order(outputs: list[Tensor], expected: list[Tensor]) -> bool:
    """Whether those of one shape come in the file's order."""
    left = {wanted.shape: iter(outputs) for wanted in expected}
    return all(any(_agree(y, wanted) for y in left[wanted.shape]) for wanted in expected)


def _agree(output: Tensor, wanted: Tensor) -> bool:
    if output.shape != wanted.shape or not wanted.numel():
        return output.shape == wanted.shape
    largest = float(wanted.abs().nan_to_num(0, 0, 0).max()) if wanted.is_floating_point() else 0
    allowed = max(tolerance(output.dtype), tolerance(wanted.dtype)) * largest
    return output.to(wanted.dtype).allclose(wanted, rtol=0, atol=allowed, equal_nan=True)


def _refusal(reason: str) -> EditError:
    return EditError(
        f"cannot put the file's weights into this model: {reason}. The model is unchanged. "
        "Compare it with `roundtrip.summary(roundtrip.load(source))`, or use that loaded model itself."
    )
