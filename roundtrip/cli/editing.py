"""`roundtrip edit`."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

import roundtrip
from roundtrip.cli.options import (
    DataName,
    ExternalData,
    File,
    Json,
    Opset,
    Output,
    Shapes,
    parse_shape,
    per_input,
)
from roundtrip.cli.terminal import say, say_json
from roundtrip.progress import progress


def edit(
    file: File,
    output: Output,
    start: Annotated[
        str | None, typer.Option(metavar="PATH", help="Cut away what is before this layer.")
    ] = None,
    end: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Cut away what is after this layer. Repeatable.")
    ] = None,
    drop: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Take out this layer or block. Repeatable.")
    ] = None,
    prune: Annotated[
        float | None, typer.Option(metavar="RATIO", help="Remove this share of the channels.")
    ] = None,
    head: Annotated[
        int | None, typer.Option(metavar="N", help="A new, untrained head with N outputs.")
    ] = None,
    head_at: Annotated[
        str | None, typer.Option(metavar="PATH", help="Which head, if there are several.")
    ] = None,
    shapes: Shapes = None,
    opset: Opset = None,
    external_data: ExternalData = False,
    data_name: DataName = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would change, and write nothing.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Cut, drop, prune, give a new head, and set shapes or opset, in that order. `inspect` lists the paths.

    Example: roundtrip edit model.onnx ten_classes.onnx --head 10 --shape 1,3,224,224 --opset 12
    """
    new_shapes = per_input(shapes, parse_shape)
    if head_at is not None and head is None:
        raise typer.BadParameter("--head-at needs --head, with the number of outputs.")
    data = external_data if data_name is None else data_name
    if data is False and all(option is None for option in (start, end, drop, prune, head, shapes, opset)):
        raise typer.BadParameter("there is nothing to do. Give an edit, such as --head 10.")
    accounts = []
    with progress("Editing"):
        model = roundtrip.load(file)
        if start is not None or end:
            accounts.append(
                roundtrip.edit.cut(model, start=start, end=end[0] if end and len(end) == 1 else end)
            )
        if drop:
            accounts.append(roundtrip.edit.drop(model, drop))
        if prune is not None:
            accounts.append(roundtrip.edit.prune(model, prune))
        if head is not None:
            accounts.append(roundtrip.edit.replace_head(model, head, head=head_at))
        if new_shapes:
            accounts.append(roundtrip.edit.set_shapes(model, new_shapes))
        # A dry run saves too, since that is where an opset can be refused.
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, output.name) if dry_run else output
            roundtrip.save(model, path, opset=opset, external_data=data)
    if as_json:
        edits = [{"request": item.request, "changes": item.changes, "notes": item.notes} for item in accounts]
        say_json({"edits": edits, "output": None if dry_run else str(output)})
    else:
        say("\n".join([*map(str, accounts), "Nothing was written." if dry_run else f"Wrote {output}."]))
