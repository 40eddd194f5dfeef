"""`load_weights`."""

from typing import Any

import torch
from torch import Tensor, nn

from roundtrip import onnxfile
from roundtrip._torch import tree_map_only
from roundtrip.errors import EditError
from roundtrip.exporters.capture.inputs import split_example
from roundtrip.exporters.capture.objects import tensors_in
from roundtrip.exporters.capture.parameters import by_name
from roundtrip.loading import load
from roundtrip.program.interface import interface_of
from roundtrip.program.scope import TensorSpec
from roundtrip.transplanting.matching import Attempt, Guesses, Source
from roundtrip.transplanting.uses import Use, Watcher, state_of, tolerance

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# How many runs in a row may fail without getting any further.
_PATIENCE = 40


def load_weights(existing: nn.Module, source: onnxfile.Source, example: Any) -> list[str]:
    """Put a file's weights into a model of your own class, which computes the same function.

    Layers are matched by what they do on the example, so names may differ or be missing. Transposes are
    undone. A BatchNorm that the file has folded away is set to pass its input on.

    Args:
        example: As for `save`, with varied values rather than zeros. Both models run on it.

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
    file = Source(state_of(loaded), [])

    def note(use: Use) -> dict[str, Tensor]:
        file.uses.append(use)
        return {}

    try:
        expected = Watcher(loaded, note).run(*_copy(_for_file(loaded, existing, arguments)))
    except Exception as error:
        raise _refusal(f"the file does not run on this example ({error})") from error
    assigned, own = _search(existing, arguments, file, expected), state_of(existing)
    for name in own.keys() - assigned.keys():
        if name in file.tensors and file.tensors[name].shape == own[name].shape and _is_unused(name, file):
            assigned[name] = file.tensors[name]
    if hollow := next((name for name in assigned if own[name].is_meta), None):
        raise _refusal(f"`{hollow}` is on the meta device, so call `to_empty` first")
    with torch.no_grad():
        for name, tensor in assigned.items():
            own[name].copy_(tensor)
    return [name for name, _ in existing.named_parameters() if name not in assigned]


def _is_unused(name: str, file: Source) -> bool:
    return not any(name in use.weights.values() for use in file.uses)


def _copy(arguments: Arguments) -> Arguments:
    return tree_map_only(Tensor, torch.clone, arguments)  # type: ignore[no-any-return]


def _for_file(loaded: nn.Module, existing: nn.Module, arguments: Arguments) -> Arguments:
    """The example as the file's model takes it. Other tools give it a flat list of tensors."""
    interface, named = interface_of(loaded), by_name(existing, *arguments)
    wanted = interface.inputs if interface else {}
    if not all(isinstance(item, TensorSpec) for item in wanted.values()):
        return arguments
    if wanted.keys() <= named.keys():
        return (), {name: named[name] for name in wanted}
    return tuple(tensors_in(named)), {}


def _search(
    model: nn.Module, arguments: Arguments, file: Source, expected: list[Tensor]
) -> dict[str, Tensor]:
    guesses, furthest, patience, reason = Guesses(), -1, _PATIENCE, ""
    while True:
        attempt = Attempt(model, file, guesses)
        outputs = Watcher(model, attempt.handle).run(*_copy(arguments))
        if all(any(_agree(output, wanted) for output in outputs) for wanted in expected):
            return attempt.assigned
        reached, why = attempt.obstacle or (len(attempt.assigned), "its layers fit, but the outputs differ")
        if reached > furthest:
            furthest, patience, reason = reached, _PATIENCE, why
        patience -= 1
        if not patience or not guesses.advance():
            raise _refusal(reason)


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
