"""What a model's own `train` and `eval` do besides setting flags, such as merging LoRA weights."""

from dataclasses import dataclass, field, replace

from roundtrip.ir.functions import ASSIGN
from roundtrip.ir.graph import leaves
from roundtrip.ir.tape import ModuleCall, Step, Var, root_of
from roundtrip.tracer.run import Run
from roundtrip.tracer.tape_comparison import fingerprint
from roundtrip.tracer.tracer import Refusal, module_name


@dataclass
class Modes:
    # The paths of the modules that stay in eval mode after `train()`, and in train mode after `eval()`.
    kept_eval: list[str] = field(default_factory=list)
    kept_train: list[str] = field(default_factory=list)
    # The calls of an overridden `train` that change weights, with just the steps that it takes.
    switches: list[ModuleCall] = field(default_factory=list)
    # Whether train mode was not traced, since it differs only inside stock layers.
    are_alike: bool = False


def trace_switches(run: Run) -> list[ModuleCall]:
    """From each mode to each mode. The run has to be in eval mode."""
    first, *others, again = (
        [found for call in run.switch(training) if (found := _writes_alone(run, call))]
        for training in (True, True, False, False, True)
    )
    if [fingerprint(call, run.tracer.sizes) for call in first] != [
        fingerprint(c, run.tracer.sizes) for c in again
    ]:
        raise _stateful(run, (first or again)[0], "")
    return [call for calls in (first, *others) for call in calls]


def _writes_alone(run: Run, call: ModuleCall) -> ModuleCall | None:
    """Without the steps that only fill attributes."""
    needed: set[Var] = set()
    steps: list[Step | ModuleCall] = []
    for step in reversed(call.steps):
        assert isinstance(step, Step)
        written = None if step.writes is None else root_of(step.writes)
        changes_weight = step.target == ASSIGN or (written is not None and written.tensor is not None)
        if changes_weight or written in needed or not needed.isdisjoint(leaves(step.result, Var)):
            steps.append(step)
            needed.update(leaves((step.args, step.kwargs, step.borrowed), Var))
    if earlier := [value.step for value in needed if value.step and value.step not in steps]:
        raise _stateful(run, call, earlier[0].line)
    return replace(call, steps=steps[::-1]) if steps else None


def _stateful(run: Run, call: ModuleCall, line: str) -> Refusal:
    return Refusal(
        module_name(call.path, run.traced.modules[call.path]),
        "its `train` sets weights from what an earlier call of it left in a plain attribute",
        line or call.steps[0].line,
        "Keep that state in buffers.",
        [call.path],
    )
