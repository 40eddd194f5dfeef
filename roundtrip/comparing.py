"""`compare`."""

from collections.abc import Iterator
from itertools import starmap
from typing import Any

import torch
from torch import nn

from roundtrip.codegen.expressions import tree_source
from roundtrip.errors import RoundtripError
from roundtrip.loading import load
from roundtrip.onnxfile import Source
from roundtrip.program.classes import is_current
from roundtrip.program.describe import describe
from roundtrip.program.encoding import encode_blueprint, same
from roundtrip.program.interface import interface_of
from roundtrip.program.scope import Program, Scope, join
from roundtrip.record.memory import unusual_strides


def compare(a: nn.Module | Source, b: nn.Module | Source) -> list[str]:
    """The differences between two models or files, a sentence each. Empty if they are identical.

    It covers the tree, what is shared, layer types and settings, and each tensor's bits, dtype, memory
    format and `requires_grad`. If either was loaded, it also covers what each `forward` does.

    >>> model = nn.Linear(4, 2)
    >>> back = roundtrip.load(roundtrip.to_onnx(model, torch.randn(3, 4)))
    >>> roundtrip.compare(model, back)
    []
    >>> back.bias.requires_grad = False
    >>> roundtrip.compare(model, back)
    ['bias: requires_grad is True against False']
    """
    models = [item if isinstance(item, nn.Module) else load(item) for item in (a, b)]
    scopes: dict[nn.Module, Scope] = {}
    programs = [describe(model, scopes) for model in models]
    differences = list(_Comparison().scopes("", programs[0].root, programs[1].root))
    alike = not any(isinstance(difference, _Structural) for difference in differences)
    return differences + (list(_behaviour(models, programs, scopes)) if alike else [])


class _Structural(str):
    """A difference after which the two `forward`s cannot be compared."""


class _Comparison:
    def __init__(self) -> None:
        # On each side, the first path of every scope and tensor.
        self.first: tuple[dict[int, str], dict[int, str]] = {}, {}

    def scopes(self, path: str, a: Scope, b: Scope) -> Iterator[str]:
        label = path or "(root)"
        if _kind(a) != _kind(b):
            yield _Structural(f"{label}: is a {_kind(a)} against a {_kind(b)}")
            return
        settings = a.settings | a.attributes, b.settings | b.attributes
        for name in settings[0] | settings[1]:
            x, y = (side.get(name) for side in settings)
            if not same(x, y):
                yield f"{label}: {name} is {_show(x)} against {_show(y)}"
        for name in sorted((a.non_persistent ^ b.non_persistent) & a.buffers.keys() & b.buffers.keys()):
            yield f"{join(path, name)}: is a persistent buffer in only one"
        kinds = {"parameter": "parameters", "buffer": "buffers", "module": "children"}
        for kind, field in kinds.items():
            left, right = (
                {k: v for k, v in getattr(side, field).items() if v is not None} for side in (a, b)
            )
            for name in left | right:
                if name in left and name in right:
                    yield from self._pair(join(path, name), left[name], right[name])
                else:
                    side = "first" if name in left else "second"
                    yield _Structural(f"{join(path, name)}: this {kind} is only in the {side}")
            if left.keys() == right.keys() and list(left) != list(right):
                yield f"{label}: the {field} are in another order"

    def _pair(self, path: str, a: Any, b: Any) -> Iterator[str]:
        firsts = [side.setdefault(id(item), path) for side, item in zip(self.first, (a, b))]
        if firsts[0] != firsts[1]:
            x, y = ("its own" if first == path else f"shared with {first}" for first in firsts)
            yield f"{path}: is {x} against {y}"
        elif firsts[0] == path:
            yield from self.scopes(path, a, b) if isinstance(a, Scope) else _tensors(path, a, b)


def _kind(scope: Scope) -> str:
    return scope.blueprint.name if scope.blueprint else scope.layer


def _show(setting: Any) -> str:
    return tree_source(setting, lambda attr: str(attr.path))


def _tensors(path: str, a: torch.Tensor, b: torch.Tensor) -> Iterator[str]:
    for name, x, y in [("shape", tuple(a.shape), tuple(b.shape)), ("dtype", a.dtype, b.dtype)]:
        if x != y:
            yield _Structural(f"{path}: {name} is {x} against {y}")
            return
    if a.requires_grad != b.requires_grad:
        yield f"{path}: requires_grad is {a.requires_grad} against {b.requires_grad}"
    if unusual_strides(a) != unusual_strides(b):
        yield f"{path}: strides are {a.stride()} against {b.stride()}"
    if a.is_meta or b.is_meta:
        yield from [] if a.is_meta == b.is_meta else [f"{path}: has values in only one"]
        return
    a, b = a.detach(), b.detach().to(a.device)
    if not torch.equal(_bits(a), _bits(b)):
        wide = torch.complex128 if a.is_complex() else torch.float64
        yield f"{path}: values differ, by up to {(a.to(wide) - b.to(wide)).abs().max():.3g}"


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    words = {1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(tensor.element_size(), torch.int64)
    return (torch.view_as_real(tensor) if tensor.element_size() > 8 else tensor).view(words)


def _behaviour(
    models: list[nn.Module], programs: list[Program], scopes: dict[nn.Module, Scope]
) -> Iterator[str]:
    """Compare the `forward`s: as they were generated if that settles it, and else as traced."""
    known = interface_of(models[0]) or interface_of(models[1])
    if known is None:
        return
    if all(starmap(is_current, scopes.items())) and not any(_forwards(*programs)):
        yield from _constants(*programs)
        return
    from roundtrip.exporters.capture import capture

    try:
        a, b = (capture(model, training=False, interface=known).program for model in models)
    except RoundtripError as error:
        yield f"(root): forward cannot be compared: {str(error).splitlines()[0]}"
        return
    yield from _forwards(a, b)
    yield from _constants(a, b)


def _constants(a: Program, b: Program) -> Iterator[str]:
    for (path, x), (_, y) in zip(a.root.walk(), b.root.walk()):
        for name in x.constants.keys() & y.constants.keys():
            yield from _tensors(join(path, name), x.constants[name], y.constants[name])


def _forwards(a: Program, b: Program) -> Iterator[str]:
    verdicts: dict[tuple[int, int], bool] = {}
    for (path, x), (_, y) in zip(a.root.walk(), b.root.walk()):
        pair = id(x.blueprint), id(y.blueprint)
        if pair not in verdicts:
            left, right = (side.blueprint and repr(encode_blueprint(side.blueprint)) for side in (x, y))
            verdicts[pair] = left == right
        if not verdicts[pair]:
            yield f"{path or '(root)'}: forward differs"
