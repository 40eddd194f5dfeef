"""Lowers a whole tape, or says at which opset that would work."""

from importlib import import_module

from roundtrip.errors import ExportError
from roundtrip.exporters.lower.builder import Builder
from roundtrip.exporters.lower.engine import Engine, Refusal
from roundtrip.exporters.lower.schemas import NEWEST_OPSET, OLDEST_OPSET
from roundtrip.exporters.lower.serialise import Lowered, serialise
from roundtrip.exporters.lower.values import TooOld
from roundtrip.exporters.tape import Tape
from roundtrip.program.scope import TensorSpec

# The first with Gelu. Runtimes have loaded it since 2024.
DEFAULT_OPSET = 20


def lower(tape: Tape, input_specs: list[TensorSpec], output_specs: list[TensorSpec], opset: int) -> Lowered:
    if not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise ExportError(f"cannot write opset {opset}. Choose one from {OLDEST_OPSET} to {NEWEST_OPSET}.")
    # The rules import this package.
    import_module("roundtrip.exporters.rules")

    def run(version: int) -> Engine:
        engine = Engine(Builder(version))
        engine.run_tape(tape, input_specs, output_specs)
        return engine

    try:
        engine = run(opset)
    except Refusal as first:
        refusal = first
        for newer in range(opset + 1, NEWEST_OPSET + 1):
            if not isinstance(refusal.__cause__, TooOld):
                break
            try:
                run(newer)
            except Refusal as error:
                refusal = error
            else:
                raise ExportError(
                    first.text(f" at opset {opset}", f"The lowest opset that works is {newer}.")
                ) from None
        advice = "Write it with other torch calls, or give it a rule with `roundtrip.exports`."
        raise ExportError(refusal.text("", advice)) from refusal.__cause__
    return serialise(engine.op, engine.weights, input_specs, output_specs)
