"""Finding state that a model keeps between calls in plain attributes, where no file can keep it."""

from typing import Any

from roundtrip.exporters.capture.inputs import Inputs
from roundtrip.exporters.capture.outlines import outline
from roundtrip.exporters.capture.run import Run
from roundtrip.exporters.capture.tracer import Refusal
from roundtrip.exporters.capture.twin import changed
from roundtrip.exporters.tape import Value, flat_steps
from roundtrip.program.graph import leaves


def check_repeats(run: Run, inputs: Inputs, before: dict[Any, list[Any]]) -> None:
    """If a call changed attributes, make a second one, and refuse unless they were only a cache or a log."""
    between = run.twin.attributes()
    if not (touched := changed(before, between)):
        return
    first, first_inputs, guards = run.root, run.inputs, len(run.tracer.numbers.guards)
    # The second call has to start from what the first knew of the sizes.
    run.tracer.sizes.equal = {}
    second = run.trace(inputs.stand_ins)
    run.root, run.inputs = first, first_inputs
    del run.tracer.numbers.guards[guards:]
    old = {*first_inputs, *leaves([step.result for step in flat_steps(first.steps)], Value)}
    used = [(step, leaves((step.args, step.kwargs), Value)) for step in flat_steps(second.steps)]
    stale = [(step.line, value) for step, values in used for value in values if value in old]
    stale += [(second.line, value) for value in leaves(second.result, Value) if value in old]
    moving = changed(between, run.twin.attributes())
    if stale:
        kept = {getattr(item, "value", None): key for key in moving for item in between.get(key, [])}
        culprits = [
            (line, kept.get(value))
            for line, value in stale
            if value in kept or run.tracer.history.varies(value)
        ]
    else:
        culprits = (
            [(first.line, None)]
            if outline(first, run.tracer.sizes) != outline(second, run.tracer.sizes)
            else []
        )
    if culprits:
        line, key = culprits[0]
        path, name = key or (moving or touched)[0]
        error = Refusal(
            f"cannot save `{path or type(run.twin.root).__name__}`: each call depends on what "
            f"the last one left in its attribute `{name}`.\n  {line}\n"
            "Keep that state in a buffer, or pass it in and return it."
        )
        error.paths = [path]
        raise error
