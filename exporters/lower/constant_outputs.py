"""Makes outputs of the constant numbers in a result, so that the other outputs keep their places."""

from dataclasses import replace

from roundtrip.ir.graph import Struct
from roundtrip.ir.program import TensorSpec
from roundtrip.ir.tape import Step, Tape, Var
from roundtrip.tracer.inputs import named_leaves
from roundtrip.tracer.symbolic_numbers import DTYPES


def with_constant_outputs(
    tape: Tape, inputs: list[TensorSpec], outputs: list[TensorSpec]
) -> tuple[Tape, list[TensorSpec]]:
    """`outputs` are those of the result's traced values, as the Program's interface has them."""
    root, taken = tape.root, {spec.name for spec in inputs + outputs}
    steps, traced, pairs = list(root.steps), zip(tape.outputs, outputs, strict=True), []
    prefix = "" if isinstance(root.result, dict | Struct) else "output"
    for name, leaf in named_leaves(root.result, prefix, object, "present"):
        if isinstance(leaf, Var):
            pairs.append(next(traced))
        elif type(leaf) in DTYPES:
            while name in taken:
                name += "_output"
            taken.add(name)
            value = Var(DTYPES[type(leaf)], ())
            value.step = Step("torch.tensor", (leaf,), {"dtype": value.dtype}, value, None, root.state)
            steps.append(value.step)
            pairs.append((value, TensorSpec(name, value.dtype, ())))
    tape = replace(tape, root=replace(root, steps=steps), outputs=[value for value, _ in pairs])
    return tape, [spec for _, spec in pairs]
