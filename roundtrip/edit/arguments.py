"""Which of a model's named tensors a new module's parameters ask for."""

import re
from collections.abc import Iterable, Sequence

from torch import nn

from roundtrip.edit.draft import Draft, as_list
from roundtrip.edit.refusals import Refused
from roundtrip.edit.tapes import Place, tensors_of, unaliased
from roundtrip.exporters.capture.parameters import parameters_of
from roundtrip.exporters.tape import Value
from roundtrip.program.graph import Tree, leaves
from roundtrip.program.scope import TensorSpec


def required_by(module: nn.Module) -> list[str]:
    """The parameters of its `forward` that have no default. There is always a first."""
    plain = [p for p in parameters_of(module) if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return [p.name for at, p in enumerate(plain) if p.default is p.empty or not at] or ["input"]


def further_arguments(
    draft: Draft, module: nn.Module, place: Place, tape: list[Place], inputs: Sequence[str] | None
) -> tuple[tuple[Tree, ...], dict[str, Tree]]:
    """What a module that goes beside a place takes after its first argument."""
    own = dict(
        zip((s.name for s in leaves(draft.interface.inputs, TensorSpec)), tensors_of(tape[-1].step.arguments))
    )
    neighbour, wanted = draft.module_of(place), required_by(module)[1:]
    theirs = (place.step.args[1:], place.step.kwargs) if neighbour is not None else ((), {})
    if inputs == "neighbour" or (inputs is None and type(neighbour).__name__ == type(module).__name__):
        return theirs
    if inputs is not None:
        return tuple(
            own[name] if name in own else _earlier(draft, name, place, tape) for name in as_list(inputs)
        ), {}
    if all(name in own for name in wanted):
        return (), {name: own[name] for name in wanted}
    passed = set(map(unaliased, tensors_of(theirs)))
    for name in wanted:
        if (alike := namesake(name, own)) and own[alike] not in passed:
            obstacle = f"The new module's `{name}` may be the model's `{alike}`, or what its neighbour gets"
            raise Refused(obstacle, f'Say which: `inputs=["{alike}"]` or `inputs="neighbour"`.')
    return theirs


def _earlier(draft: Draft, name: str, place: Place, tape: list[Place]) -> Value:
    spot = draft.spot(name, tape)
    if spot.place and spot.place.position > place.position:
        raise Refused(f"`{name}` is computed after that place", "Name an earlier tensor.")
    for caller in spot.place.callers() if spot.place else ():
        caller.stock = False
    return spot.value


def namesake(parameter: str, names: Iterable[str]) -> str | None:
    """The parameter's own name, or else the only one with all its words: `attention_mask` for `mask`."""
    words = {name: _words(name) for name in names}
    alike = [name for name, own in words.items() if own == _words(parameter)]
    alike = alike or [name for name, own in words.items() if own > _words(parameter)]
    return alike[0] if len(alike) == 1 else None


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.lower()))
