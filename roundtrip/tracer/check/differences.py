"""How the outcome of the loaded model, or of the tape, differs from the model's own."""

from dataclasses import dataclass

import torch
from torch import nn

from roundtrip import closeness
from roundtrip.tracer.check.call_log import STOP, CallLog, Entry, call_text
from roundtrip.tracer.check.runner import Outcome, Runner, WrongShape


@dataclass
class Difference:
    text: str
    line: str = ""


def makes_same_calls(real: Outcome, replay: Outcome) -> bool:
    if replay.error or real.log.was_seeded:
        return False
    # The tape has no weights of its own to change.
    terms = {name: real.terms.get(name) for name in replay.terms} if replay.side == "tape" else real.terms
    ours, theirs = ((side.structure, side.log.draws.count, _hooks(side.log)) for side in (real, replay))
    return terms == replay.terms and ours == theirs


def difference(runner: Runner, real: Outcome, ours: Outcome) -> Difference | None:
    """Compare runs whose calls differ. They still agree if their results and effects on gradients do."""
    if isinstance(ours.error, WrongShape):
        return Difference(*ours.error.args)
    live = real.live_terms()
    first = next(
        (e for term, e in real.log.entries.items() if term in live and term not in ours.log.entries), None
    )
    if text := in_results(runner, real, ours):
        return (
            Difference(text + _contrast(first, real.log, ours.log), first.line) if first else Difference(text)
        )
    if real.log.was_seeded:
        draw = next(entry for entry in real.log.entries.values() if entry.draws)
        return Difference("the model sets the seed of torch's generator", draw.line)
    if ours.side == "tape":
        return None
    kept = ours.live_terms()
    # A table that was cached from the weights is right until they are trained.
    for term, name in () if runner.captured.switches_weights else real.log.roots.items():
        if term in live and term not in kept and isinstance(runner.weights.get(f"`{name}`"), nn.Parameter):
            text = f"its result depends on `{name}`, and the saved model's does not"
            return Difference(text, first.line if first else "")
    sides = [(real, ours, live, "the model"), (ours, real, kept, "the saved model")]
    for one, other, terms, who in sides[: 1 if real.log.has_unseen_calls else 2]:
        if extra := _effects(one.log, terms) - _effects(other.log, set(other.log.entries)):
            effect = min(extra)[0]
            line = next((e.line for e in real.log.entries.values() if effect in e.effects), "")
            return Difference(f"only {who} has a call that {effect}", line)
    return None


def in_results(runner: Runner, real: Outcome, ours: Outcome) -> str | None:
    if ours.error:
        reason = str(ours.error).partition("\n")[0].rstrip(".")
        return f"the saved model fails there ({reason})"
    if real.structure != ours.structure:
        return f"it returns {real.structure:.120}, and the saved model {ours.structure:.120}"
    tolerance = closeness.default_tolerance(real.log.dtypes)
    for name in ours.tensors if ours.side == "tape" else real.tensors | ours.tensors:
        # A weight that one side has left alone still has the model's values.
        a, b = (side.tensors.get(name, runner.weights.get(name)) for side in (real, ours))
        if a is None or b is None or not _is_close(a, b, tolerance):
            return f"{name} has other values"
    return None


def _is_close(a: torch.Tensor, b: torch.Tensor, tolerance: float) -> bool:
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    if (is_equal := torch.equal(a, b)) or not closeness.is_inexact(a):
        return is_equal
    return closeness.error_by_value(a, b) <= tolerance or closeness.error_of_largest(a, b) <= tolerance / 10


def _hooks(log: CallLog) -> int:
    return sum("hook" in entry.name for entry in log.entries.values()) if log.trains else 0


def _effects(log: CallLog, terms: set[int]) -> set[tuple[str, str]]:
    """What these calls, and any hooks, do to gradients. A stop is given with each weight before it."""
    found = {
        (x, term) for term, e in log.entries.items() if term in terms or "hook" in e.name for x in e.effects
    }
    stopped = log.ancestors(term for effect, term in found if effect == STOP) & log.roots.keys()
    return {(effect, "") for effect, _ in found} | {
        (STOP, log.roots[term]) for term in stopped if log.roots[term] in log.trained
    }


def _contrast(entry: Entry, real: CallLog, ours: CallLog) -> str:
    other = next(
        (call_text(e) for term, e in ours.entries.items() if term not in real.entries), call_text(entry)
    )
    instead = "does not make it on the same tensors" if other == call_text(entry) else f"makes {other}"
    return f". The first call that differs is {call_text(entry)}, where the saved model {instead}"
