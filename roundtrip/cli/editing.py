"""`roundtrip edit`."""

import json
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

import roundtrip
from roundtrip.cli.options import (
    DataName,
    ExternalData,
    File,
    Inputs,
    Json,
    Opset,
    Output,
    Shapes,
    parse_shape,
    per_input,
    read_inputs,
)
from roundtrip.cli.terminal import say, say_json
from roundtrip.progress import progress


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


_MODULE = "softmax, sigmoid, mean-pooling, an ONNX file, or script.py:name"


def edit(
    file: File,
    output: Output,
    start: Annotated[
        str | None, _option("PLACE", "Cut away what is before this layer, tensor or node.")
    ] = None,
    end: Annotated[list[str] | None, _option("PLACE", "Cut away what is after it. Repeatable.")] = None,
    tap: Annotated[list[str] | None, _option("PLACE", "Make it a further output. Repeatable.")] = None,
    insert: Annotated[
        list[str] | None, _option("PLACE=MODULE", "Pass its result through a module. Repeatable.")
    ] = None,
    bind: Annotated[list[str] | None, _option("NAME=VALUE", "Fix an input to a value. Repeatable.")] = None,
    drop: Annotated[list[str] | None, _option("PATH", "Take out this layer or block. Repeatable.")] = None,
    prune: Annotated[float | None, _option("RATIO", "Remove this share of the channels.")] = None,
    head: Annotated[int | None, _option("N", "A new, untrained head with N outputs.")] = None,
    head_at: Annotated[str | None, _option("PATH", "Which head, if there are several.")] = None,
    shapes: Shapes = None,
    prepend: Annotated[str | None, _option("MODULE", f"Put this in front: {_MODULE}.")] = None,
    inputs: Inputs = None,
    pixels: Annotated[
        bool, typer.Option("--pixels", help="Take uint8 pictures, with channels last.")
    ] = False,
    mean: Annotated[str, _option("R,G,B", "What --pixels takes off, after it has divided by 255.")] = "0",
    std: Annotated[str, _option("R,G,B", "What it then divides by.")] = "1",
    append: Annotated[list[str] | None, _option("MODULE", "Put this at the end. Repeatable.")] = None,
    keep_unknown: Annotated[
        bool, typer.Option("--keep-unknown", help="Keep nodes that have no rule, to cut off or save again.")
    ] = False,
    opset: Opset = None,
    external_data: ExternalData = False,
    data_name: DataName = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would change, and write nothing.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Edit a file, in the order in which the options are listed here. `inspect` lists the paths.

    Example: roundtrip edit model.onnx ten_classes.onnx --head 10 --shape 1,3,224,224 --opset 12
    """
    new_shapes, values = per_input(shapes, parse_shape), per_input(bind, _parse_value)
    inserted = per_input(insert, str)
    for option, is_given, needed, is_there in [
        ("--head-at", head_at, "--head, with the number of outputs", head is not None),
        ("--inputs", inputs, "--prepend, whose example it is", prepend),
        ("--mean or --std", (mean, std) != ("0", "1"), "--pixels", pixels),
        ("--bind", bind, "the input's name, as in sr=16000", isinstance(values, dict)),
        ("--insert", insert, "a place, as in head=sigmoid", isinstance(inserted, dict)),
    ]:
        if is_given and not is_there:
            raise typer.BadParameter(f"{option} needs {needed}.")
    data = external_data if data_name is None else data_name
    given = (start, end, tap, insert, bind, drop, prune, head, shapes, prepend, append, opset)
    if data is False and not pixels and all(option is None for option in given):
        raise typer.BadParameter("there is nothing to do. Give an edit, such as --head 10.")
    from roundtrip.cli import stages

    edits, accounts = roundtrip.edit, []
    with progress("Editing"):
        model = roundtrip.load(file, unknown="keep" if keep_unknown else "refuse")
        if start is not None or end:
            accounts.append(edits.cut(model, start=start, end=end[0] if end and len(end) == 1 else end))
        if tap:
            accounts.append(edits.tap(model, tap))
        for place, module in inserted.items() if isinstance(inserted, dict) else ():
            accounts.append(edits.insert(model, stages.stage(module), after=place))
        if isinstance(values, dict):
            accounts.append(edits.bind(model, values))
        if drop:
            accounts.append(edits.drop(model, drop))
        if prune is not None:
            accounts.append(edits.prune(model, prune))
        if head is not None:
            accounts.append(edits.replace_head(model, head, head=head_at))
        if new_shapes:
            accounts.append(edits.set_shapes(model, new_shapes))
        if prepend is not None:
            accounts.append(
                edits.prepend(model, stages.stage(prepend), example=inputs and read_inputs(inputs))
            )
        if pixels:
            front, example = stages.pixels(model, mean, std)
            accounts.append(edits.prepend(model, front, example=example))
        accounts += [edits.append(model, stages.stage(module)) for module in append or ()]
        # A dry run saves too, since that is where an opset can be refused.
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, output.name) if dry_run else output
            roundtrip.save(model, path, opset=opset, external_data=data)
    if as_json:
        made = [{"request": item.request, "changes": item.changes, "notes": item.notes} for item in accounts]
        say_json({"edits": made, "output": None if dry_run else str(output)})
    else:
        say("\n".join([*map(str, accounts), "Nothing was written." if dry_run else f"Wrote {output}."]))


def _parse_value(text: str) -> Any:
    try:
        return json.loads(text.lower())
    except ValueError:
        raise typer.BadParameter(
            f"{text!r} is not a value. Write one such as 16000, true or [1,2]."
        ) from None
