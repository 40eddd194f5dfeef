"""Lowers a whole tape, or says at which opset that would work."""

from dataclasses import replace
from numbers import Integral

import torch

import roundtrip.exporters.rules  # noqa: F401 - fills the table of rules
from roundtrip.errors import ExportError
from roundtrip.exporters.lower.builder import END, Builder
from roundtrip.exporters.lower.constant_outputs import with_constant_outputs
from roundtrip.exporters.lower.engine import Engine, Unexportable
from roundtrip.exporters.lower.registry import exports
from roundtrip.exporters.lower.serialise import Lowered, serialise
from roundtrip.exporters.lower.weight_names import Naming
from roundtrip.exporters.target.group_query_attention import fuse_attention
from roundtrip.ir.program import TensorSpec
from roundtrip.ir.tape import Tape
from roundtrip.onnx.protos import tensor_proto
from roundtrip.onnx.schemas import NEWEST_OPSET, OLDEST_OPSET, TooOld

# Users get `exports` from here, so that their rules come after the built-in ones and replace them.
__all__ = ["DEFAULT_OPSET", "exports", "lower"]

# The first with Gelu. Runtimes have loaded it since 2024.
DEFAULT_OPSET = 20


def lower(
    tape: Tape,
    input_specs: list[TensorSpec],
    output_specs: list[TensorSpec],
    opset: int,
    naming: Naming | None = None,
    with_vars: bool = True,
    target: str = "onnx",
) -> Lowered:
    """`with_vars` fills `Lowered.traced`, through which edits find tensors by their names in the file."""
    if not isinstance(opset, Integral) or not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise ExportError(f"cannot write opset {opset!r}. Choose one from {OLDEST_OPSET} to {NEWEST_OPSET}.")
    tape, output_specs = with_constant_outputs(tape, input_specs, output_specs)
    refusals: list[Unexportable] = []
    for version in range(opset, NEWEST_OPSET + 1):
        engine = Engine(Builder(version), with_vars)
        try:
            engine.run_tape(tape, input_specs, output_specs)
        except Unexportable as refusal:
            refusals.append(refusal)
            if isinstance(refusal.reason, TooOld):
                continue
            break
        if not refusals:
            return _written(engine, input_specs, output_specs, naming or Naming(), target)
        first, last = refusals[0], refusals[-1]
        advice = f"The lowest opset that works is {version}."
        if last.culprit != first.culprit:
            advice += f" It is {last.culprit} that needs it."
        raise ExportError(first.text(f" at opset {opset}", advice, tape.hints))
    advice = "Write it with other torch calls, or give it a rule with `roundtrip.exports`."
    raise ExportError(refusals[-1].text("", advice, tape.hints)) from refusals[-1].reason


def _written(
    engine: Engine, inputs: list[TensorSpec], outputs: list[TensorSpec], naming: Naming, target: str
) -> Lowered:
    has_length = target == "onnxruntime" and fuse_attention(engine.op)
    if has_length:
        taken = {spec.name for spec in inputs + outputs} | set(map(naming.of, engine.weights))
        name = "past_length"
        while name in taken:
            name += "_input"
        inputs = [*inputs, TensorSpec(name, torch.int64, ())]
    lowered = serialise(engine.op, engine.weights, inputs, outputs, engine.state, naming)
    if has_length:
        lowered.proto.graph.initializer.append(tensor_proto(torch.tensor(END, device="cpu"), name))
    return replace(lowered, traced=engine.traced)
