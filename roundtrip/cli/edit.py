"""`roundtrip edit`."""

import json
import re
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

import roundtrip
from roundtrip.cli.options import (
    Calibration,
    DataName,
    ExternalData,
    File,
    Inputs,
    Json,
    Opset,
    Output,
    Precision,
    Shapes,
    Target,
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
    head: Annotated[int | None, _option("N", "A new, untrained head with N classes.")] = None,
    keep: Annotated[
        str | None, _option("0,5-9", "Old classes that keep their weights, and come first.")
    ] = None,
    labels: Annotated[
        str | None, _option("A,B,C", "The classes' names, or a .txt file with one on each line.")
    ] = None,
    classes: Annotated[
        str | None, _option("5-84", "Which entries of a prediction are the old classes, if that is unclear.")
    ] = None,
    head_at: Annotated[str | None, _option("PATH", "Which head, if there are several.")] = None,
    shapes: Shapes = None,
    decide: Annotated[
        list[str] | None, _option("[NAME=]CHOICE", "What a number means at the new --shape. Repeatable.")
    ] = None,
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
    precision: Precision = None,
    calibration: Calibration = None,
    target: Target = None,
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
    inserted, is_new_head = per_input(insert, str), (head, keep, labels) != (None, None, None)
    head_options: dict[str, Any] = {
        "head": head_at,
        "keep": None if keep is None else [at for run in keep.split(",") for at in _parse_range(run)],
        "labels": None if labels is None else _read_labels(labels),
        "classes": None if classes is None else _parse_range(classes),
    }
    for option, is_given, needed, is_there in [
        ("--head-at", head_at, "--head, with the number of outputs", is_new_head),
        ("--classes", classes, "--head, with the number of classes", is_new_head),
        ("--decide", decide, "--shape, with the new sizes", shapes),
        ("--inputs", inputs, "--prepend, whose example it is", prepend),
        ("--mean or --std", (mean, std) != ("0", "1"), "--pixels", pixels),
        ("--calibration", calibration, "--precision int8", precision == "int8"),
        ("--bind", bind, "the input's name, as in sr=16000", isinstance(values, dict)),
        ("--insert", insert, "a place, as in head=sigmoid", isinstance(inserted, dict)),
    ]:
        if is_given and not is_there:
            raise typer.BadParameter(f"{option} needs {needed}.")
    data = external_data if data_name is None else data_name
    given = (start, end, tap, insert, bind, drop, prune, head, keep, labels, shapes, prepend, append, opset)
    if data is False and not (pixels or precision or target) and all(option is None for option in given):
        raise typer.BadParameter("there is nothing to do. Give an edit, such as --head 10.")
    from roundtrip.cli import edit_modules

    edits, reports = roundtrip.edit, []
    with progress("Editing"):
        model = roundtrip.load(file, unknown="keep" if keep_unknown else "refuse")
        if start is not None or end:
            reports.append(edits.cut(model, start=start, end=end[0] if end and len(end) == 1 else end))
        if tap:
            reports.append(edits.tap(model, tap))
        for place, module in inserted.items() if isinstance(inserted, dict) else ():
            reports.append(edits.insert(model, edit_modules.stage(module), after=place))
        if isinstance(values, dict):
            reports.append(edits.bind(model, values))
        if drop:
            reports.append(edits.drop(model, drop))
        if prune is not None:
            reports.append(edits.prune(model, prune))
        if is_new_head:
            reports.append(edits.replace_head(model, head, **head_options))
        if new_shapes:
            reports.append(edits.set_shapes(model, new_shapes, decide=_decisions(decide or [])))
        if prepend is not None:
            reports.append(
                edits.prepend(model, edit_modules.stage(prepend), example=inputs and read_inputs(inputs))
            )
        if pixels:
            front, example = edit_modules.pixels(model, mean, std)
            reports.append(edits.prepend(model, front, example=example))
        reports += [edits.append(model, edit_modules.stage(module)) for module in append or ()]
        # A dry run saves too, since that is where an opset can be refused.
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, output.name) if dry_run else output
            batches = map(read_inputs, calibration) if calibration else None
            roundtrip.save(
                model,
                path,
                opset=opset,
                precision=precision,
                calibration=batches,
                target=target,
                external_data=data,
            )
    if as_json:
        made = [{"request": item.request, "changes": item.changes, "notes": item.notes} for item in reports]
        say_json({"edits": made, "output": None if dry_run else str(output)})
    else:
        say("\n".join([*map(str, reports), "Nothing was written." if dry_run else f"Wrote {output}."]))


def _parse_range(text: str) -> range:
    found = re.fullmatch(r"(\d{1,7})(?:-(\d{1,7}))?", text.strip())
    if not found or not (run := range(int(found[1]), int(found[2] or found[1]) + 1)):
        raise typer.BadParameter(f"{text!r} is no number or range. Write one such as 7 or 5-9.")
    return run


def _read_labels(text: str) -> list[str]:
    if not text.endswith(".txt"):
        return [label.strip() or label for label in text.split(",")]
    try:
        return Path(text).read_text("utf-8-sig").removesuffix("\n").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise typer.BadParameter(f"--labels cannot read {text}: {error}") from None


def _decisions(given: list[str]) -> str | dict[str, str] | None:
    named = {name: choice for name, _, choice in (text.rpartition("=") for text in given)}
    if "" in named and given[1:]:
        raise typer.BadParameter('give --decide one choice for all, or each with its name: "div 10=follow".')
    return named.get("") or named or None


def _parse_value(text: str) -> Any:
    try:
        return json.loads(text.lower())
    except ValueError:
        raise typer.BadParameter(
            f"{text!r} is not a value. Write one such as 16000, true or [1,2]."
        ) from None
