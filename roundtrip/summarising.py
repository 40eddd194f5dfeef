"""`summary`."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from roundtrip.errors import ExportError
from roundtrip.exporters.capture import capture
from roundtrip.exporters.capture.scoping import calls_in
from roundtrip.exporters.tape import Value
from roundtrip.program.graph import leaves
from roundtrip.program.scope import TensorSpec
from roundtrip.tables import shape_text, table


@dataclass(frozen=True)
class Row:
    path: str
    kind: str
    # Of the results of its first call. A free axis has its name, or None if it has none.
    shapes: list[tuple[int | str | None, ...]]
    # Counted over the module and all below it, each tied weight once.
    parameters: int
    trainable: int


@dataclass(frozen=True, repr=False)
class Summary:
    """A row for each module, the whole model first. It prints as a table."""

    rows: list[Row]

    def __repr__(self) -> str:
        def trains(row: Row) -> str:
            return "" if not row.parameters else {0: "no", row.parameters: "yes"}.get(row.trainable, "partly")

        cells = [
            [
                row.path or "(model)",
                row.kind,
                " ".join(map(shape_text, row.shapes)),
                f"{row.parameters:,}",
                trains(row),
            ]
            for row in self.rows
        ]
        whole = self.rows[0]
        totals = f"{whole.parameters:,} parameters, of which {whole.trainable:,} train"
        return f"{table(['Layer', 'Type', 'Output', 'Parameters', 'Trains'], cells, right={3})}\n{totals}"


def summary(model: nn.Module, example: Any = None) -> Summary:
    """The layers with their output shapes and parameters. Shapes need an example or a loaded model.

    >>> roundtrip.summary(nn.Sequential(nn.Linear(4, 2)), torch.randn(3, 4))
    Layer    Type        Output      Parameters  Trains
    (model)  Sequential  (batch, 2)          10  yes
    0        Linear      (batch, 2)          10  yes
    10 parameters, of which 10 train
    """
    shapes = _shapes(model, example)
    rows = []
    for path, module in model.named_modules():
        weights = list(module.parameters())
        counts = sum(w.numel() for w in weights), sum(w.numel() for w in weights if w.requires_grad)
        rows.append(Row(path, type(module).__name__, shapes.get(path, []), *counts))
    return Summary(rows)


def _shapes(model: nn.Module, example: Any) -> dict[str, list[Any]]:
    try:
        captured = capture(model, [] if example is None else [example], training=False)
    except ExportError:
        # Its signature alone does not say which sizes it runs at.
        if example is None:
            return {}
        raise
    assert captured.program.interface is not None
    names: dict[Any, Any] = {}
    for value, spec in zip(captured.tape.inputs, leaves(captured.program.interface.inputs, TensorSpec)):
        names = dict(zip(value.shape or (), spec.shape or ())) | names
    # The calls come last first, so the first of each module's stays.
    return {
        call.path: [
            tuple(dim if type(dim) is int else names.get(dim) for dim in value.shape)
            for value in leaves(call.result, Value)
            if value.shape is not None
        ]
        for call in calls_in(captured.tape.root)
    }
