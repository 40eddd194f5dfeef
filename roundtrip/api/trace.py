"""`trace`: the shapes that each module sees, and whether it exports."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from roundtrip.api.observe import ObservedCall, observe
from roundtrip.api.save import Model
from roundtrip.errors import RoundtripError
from roundtrip.exporters.pipeline import DEFAULT_OPSET, lower
from roundtrip.gc_pause import paused_collection
from roundtrip.ir.graph import leaves
from roundtrip.ir.program import TensorSpec
from roundtrip.text import shape_text, table
from roundtrip.tracer import capture
from roundtrip.tracer.containers import tensors_in
from roundtrip.tracer.traced_model import as_module

Shapes = list[tuple[int, ...]]


@dataclass(frozen=True)
class Traced:
    """What the examples showed of one module."""

    kind: str
    # For each distinct call: the shapes of its input tensors, and of its output tensors.
    inputs: list[Shapes]
    outputs: list[Shapes]
    # For each input tensor, the axes whose size differs among the calls.
    dynamic_axes: list[list[int]]
    # Why it does not export, if it does not.
    error: str | None

    @property
    def exports(self) -> bool:
        return self.error is None


class Trace(dict[str, Traced]):
    """By path, for each module that ran. It prints as a table."""

    @property
    def culprits(self) -> list[str]:
        """The innermost modules that do not export."""
        failing = [path for path, found in self.items() if not found.exports]
        outer = {above for path in failing for above in _above(path)}
        return [path for path in failing if path not in outer]

    def __repr__(self) -> str:
        cells = [
            [
                path or "(model)",
                found.kind,
                _merged(found.inputs),
                _merged(found.outputs),
                "yes" if found.exports else "NO",
            ]
            for path, found in self.items()
        ]
        reasons = [f"\n{path or '(model)'}: {self[path].error}" for path in self.culprits]
        return "\n".join([table(["Module", "Type", "Inputs", "Outputs", "Exports"], cells), *reasons])


def trace(model: Model, examples: Any, *, opset: int = DEFAULT_OPSET) -> Trace:
    """Run a model on a list of examples, or on one, to see each module's shapes and whether it exports.

    >>> found = roundtrip.trace(nn.Sequential(nn.Linear(6, 2)), [torch.ones(5, 6), torch.ones(6, 6)])
    >>> found["0"].dynamic_axes, found["0"].exports
    ([[0]], True)
    """
    module = as_module(model)
    calls: dict[str, list[ObservedCall]] = defaultdict(list)
    for example in examples if isinstance(examples, list) else [examples]:
        for call in observe(module, example).calls:
            calls[call.path].append(call)
    found = Trace()
    exported: set[str] = set()
    for path, seen in calls.items():
        # What is inside a module that exports needs no try of its own.
        error = None
        if exported.isdisjoint(_above(path)) and not (error := _failure(seen[0], opset)):
            exported.add(path)
        pairs = {
            (tuple(tuple(x.shape) for x in tensors_in(c.arguments)), tuple(c.output_shapes)): None
            for c in seen
        }
        inputs, outputs = ([list(shapes) for shapes in side] for side in zip(*pairs))
        axes = [[axis for axis, dim in enumerate(shape) if dim is None] for shape in _common(inputs)]
        found[path] = Traced(type(seen[0].module).__name__, inputs, outputs, axes, error)
    return found


@paused_collection()
def _failure(call: ObservedCall, opset: int) -> str | None:
    try:
        captured = capture(call.module, [call.arguments])
        interface = captured.program.interface
        assert interface is not None
        lower(captured.tape, leaves(interface.inputs, TensorSpec), list(interface.outputs), opset)
    except RoundtripError as error:
        return str(error)
    except Exception as error:
        return f"roundtrip has failed on it ({type(error).__name__}: {error})."
    return None


def _above(path: str) -> list[str]:
    names = path.split(".") if path else []
    return [".".join(names[:depth]) for depth in range(len(names))]


def _common(calls: Sequence[Shapes]) -> list[list[int | None]]:
    return [[sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes)] for shapes in zip(*calls)]


def _merged(calls: Sequence[Shapes]) -> str:
    return " ".join(map(shape_text, _common(calls)))
