"""Lowers a whole tape, or says at which opset that would work."""

from dataclasses import replace
from importlib import import_module
from numbers import Integral

from roundtrip.errors import ExportError
from roundtrip.exporters.lower.builder import Builder
from roundtrip.exporters.lower.engine import Engine, Refusal
from roundtrip.exporters.lower.naming import Naming
from roundtrip.exporters.lower.schemas import NEWEST_OPSET, OLDEST_OPSET
from roundtrip.exporters.lower.serialise import Lowered, serialise
from roundtrip.exporters.lower.values import TooOld
from roundtrip.exporters.tape import Tape
from roundtrip.program.scope import TensorSpec

# The first with Gelu. Runtimes have loaded it since 2024.
DEFAULT_OPSET = 20


def lower(
    tape: Tape,
    input_specs: list[TensorSpec],
    output_specs: list[TensorSpec],
    opset: int,
    naming: Naming | None = None,
) -> Lowered:
    if not isinstance(opset, Integral) or not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise ExportError(f"cannot write opset {opset!r}. Choose one from {OLDEST_OPSET} to {NEWEST_OPSET}.")
    # The rules import this package.
    import_module("roundtrip.exporters.rules")
    refusals: list[Refusal] = []
    for version in range(opset, NEWEST_OPSET + 1):
        engine = Engine(Builder(version))
        try:
            engine.run_tape(tape, input_specs, output_specs)
        except Refusal as refusal:
            refusals.append(refusal)
            if isinstance(refusal.reason, TooOld):
                continue
            break
        if not refusals:
            lowered = serialise(
                engine.op, engine.weights, input_specs, output_specs, engine.state, naming or Naming()
            )
            return replace(lowered, traced=engine.traced)
        first, last = refusals[0], refusals[-1]
        advice = f"The lowest opset that works is {version}."
        if last.culprit != first.culprit:
            advice += f" It is {last.culprit} that needs it."
        raise ExportError(first.text(f" at opset {opset}", advice, tape.hints))
    advice = "Write it with other torch calls, or give it a rule with `roundtrip.exports`."
    raise ExportError(refusals[-1].text("", advice, tape.hints)) from refusals[-1].reason
