"""`compare`."""

from collections.abc import Iterator
from itertools import starmap

from torch import nn

from roundtrip.comparing import attributes, tensors
from roundtrip.comparing.trees import Structural, Trees, label, same_paths
from roundtrip.errors import RoundtripError
from roundtrip.exporters.capture import capture
from roundtrip.exporters.capture.undo import undoes
from roundtrip.onnxfile import Source
from roundtrip.opening import opened
from roundtrip.program.classes import is_current
from roundtrip.program.describe import describe
from roundtrip.program.encoding import encode_blueprint
from roundtrip.program.graph import leaves
from roundtrip.program.interface import interface_of
from roundtrip.program.scope import Interface, Program, Scope, TensorSpec, join
from roundtrip.saving import Model

__all__ = ["compare"]


@undoes
def compare(a: Model | Source, b: Model | Source) -> list[str]:
    """The differences between two models or files, a sentence each. Empty if they are identical.

    It covers the tree, what is shared, layer types and settings, and each tensor's bits, dtype, memory
    format and `requires_grad`. If either was loaded, it covers what each `forward` does in both modes.
    If neither was, it covers their code, hooks and plain attributes. Devices and modes are left out.

    >>> model = nn.Linear(4, 2)
    >>> back = roundtrip.load(roundtrip.to_onnx(model, torch.randn(3, 4)))
    >>> roundtrip.compare(model, back)
    []
    >>> back.bias.requires_grad = False
    >>> roundtrip.compare(model, back)
    ['bias: requires_grad is True against False']
    """
    models = [opened(a), opened(b)]
    scopes: dict[nn.Module, Scope] = {}
    programs = [describe(model, scopes) for model in models]
    found = list(Trees().differences(programs[0].root, programs[1].root))
    if not any(isinstance(difference, Structural) for difference in found):
        known = _strictest(models)
        if known is None:
            found += attributes.differences(models[0], models[1], scopes)
        elif all(starmap(is_current, scopes.items())) and not any(_forwards(*programs)):
            found += _constants(*programs)
        else:
            found += _traced(models, known)
    return list(map(str, found))


def _strictest(models: list[nn.Module]) -> Interface | None:
    """The signature to trace both on. Saving can have pinned axes, and has found sizes that work."""

    def strictness(interface: Interface) -> tuple[int, int]:
        specs = leaves(interface.inputs, TensorSpec)
        return sum(len(spec.enforced) for spec in specs), sum(spec.example is not None for spec in specs)

    return max(filter(None, map(interface_of, models)), key=strictness, default=None)


def _traced(models: list[nn.Module], known: Interface) -> Iterator[str]:
    try:
        a, b = (capture(model, training=False, interface=known).program for model in models)
    except RoundtripError as error:
        yield f"{label('')}: forward cannot be compared: {str(error).splitlines()[0]}"
        return
    yield from _forwards(a, b)
    yield from _constants(a, b)


def _constants(a: Program, b: Program) -> Iterator[str]:
    for path, x, y in same_paths(a.root, b.root):
        for name in x.constants:
            if name in y.constants:
                yield from tensors.differences(join(path, name), x.constants[name], y.constants[name])


def _forwards(a: Program, b: Program) -> Iterator[str]:
    verdicts: dict[tuple[int, int], bool] = {}
    for path, x, y in same_paths(a.root, b.root):
        pair = id(x.blueprint), id(y.blueprint)
        if pair not in verdicts:
            left, right = (side.blueprint and repr(encode_blueprint(side.blueprint)) for side in (x, y))
            verdicts[pair] = left == right
        if not verdicts[pair] or x.layer != y.layer:
            yield f"{label(path)}: forward differs"
