"""`summary`: a table of a model's modules, with their output shapes and parameter counts."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from roundtrip.api.observe import observe, opened
from roundtrip.api.save import Model
from roundtrip.edit.core.folded_norms import seem_folded
from roundtrip.errors import ExportError
from roundtrip.ir.graph import leaves
from roundtrip.ir.interface import interface_of
from roundtrip.ir.program import Program, TensorSpec
from roundtrip.ir.tape import Dim, Var
from roundtrip.nn import Fused
from roundtrip.onnx.io import Source
from roundtrip.text import shape_text, table
from roundtrip.tracer import capture
from roundtrip.tracer.capture import Captured
from roundtrip.tracer.to_program.ownership import calls_in


@dataclass(frozen=True)
class Row:
    path: str
    kind: str
    # Of the results of its first call. A dynamic axis has its name, or None if it has none.
    shapes: list[tuple[int | str | None, ...]]
    # Counted over the module and all below it, each tied weight once.
    parameters: int
    trainable: int
    # Whether it is a loaded model's convolution into which a BatchNorm seems to have been folded.
    has_folded_norm: bool = False


@dataclass(frozen=True, repr=False)
class Summary:
    """A row for each module, the whole model first. It prints as a table."""

    rows: list[Row]

    def __repr__(self) -> str:
        def cells(row: Row) -> list[str]:
            shapes = " ".join(map(shape_text, row.shapes))
            trains = {0: "no", row.parameters: "yes"}.get(row.trainable, "partly") if row.parameters else ""
            kind = row.kind + " *" * row.has_folded_norm
            return [row.path or "(model)", kind, shapes, f"{row.parameters:,}", trains]

        header = ["Layer", "Type", "Output", "Parameters", "Trains"]
        whole = self.rows[0]
        totals = f"{whole.parameters:,} parameters, of which {whole.trainable:,} train"
        if count := sum(row.has_folded_norm for row in self.rows):
            totals += (
                f"\n* A BatchNorm seems to be folded into {count}. Before training, use `edit.restore_norms`."
            )
        return f"{table(header, [cells(row) for row in self.rows], right={3})}\n{totals}"


def summary(model: Model | Source, example: Any = None) -> Summary:
    """The layers, their output shapes and parameters. Shapes need an example, a file or a loaded model.

    With an example they are its sizes, apart from a dynamic batch. Otherwise a dynamic axis is a name or ?.

    >>> roundtrip.summary(nn.Sequential(nn.Linear(4, 2)), torch.randn(3, 4))
    Layer    Type        Output      Parameters  Trains
    (model)  Sequential  (batch, 2)          10  yes
    0        Linear      (batch, 2)          10  yes
    10 parameters, of which 10 train
    """
    return Summary(rows_and_program(opened(model, "meta"), example)[0])


def rows_and_program(model: nn.Module, example: Any) -> tuple[list[Row], Program | None]:
    """The rows of a summary, and the traced Program if the model can be traced."""
    shapes: dict[str, list[Any]] = {}
    folded: list[nn.Module] = []
    try:
        captured = capture(model, [] if example is None else [example], training=False)
        program, shapes = captured.program, _traced_shapes(captured, with_sizes=example is not None)
        folded = seem_folded(captured) if interface_of(model) else []
    except ExportError:
        # A model that cannot be saved can still be run.
        program = None
        if example is not None:
            shapes = {call.path: call.output_shapes for call in reversed(observe(model, example).calls)}
    rows = []
    for path, module in model.named_modules():
        weights = [weight for weight in module.parameters() if not nn.parameter.is_lazy(weight)]
        counts = sum(w.numel() for w in weights), sum(w.numel() for w in weights if w.requires_grad)
        rows.append(Row(path, _kind(module), shapes.get(path, []), *counts, module in folded))
    return rows, program


def _kind(module: nn.Module) -> str:
    name = type(module).__name__
    return f"{name}({', '.join(map(_kind, module.children()))})" if type(module) is Fused else name


def _traced_shapes(captured: Captured, with_sizes: bool) -> dict[str, list[Any]]:
    assert captured.program.interface is not None
    known: dict[Any, Any] = {}
    for value, spec in zip(captured.tape.inputs, leaves(captured.program.interface.inputs, TensorSpec)):
        known = dict(zip((value.shape or ())[: 1 if with_sizes else None], spec.shape or ())) | known

    def size(dim: Dim) -> Any:
        if type(dim) is not int and dim not in known:
            found = dim.xreplace(captured.tape.hints) if with_sizes else dim
            known[dim] = int(found) if isinstance(found, int) or found.is_Integer else None
        return dim if type(dim) is int else known[dim]

    # The calls come last first, so the first of each module's stays.
    return {
        call.path: [tuple(map(size, x.shape)) for x in leaves(call.result, Var) if x.shape is not None]
        for call in calls_in(captured.tape.root)
    }
