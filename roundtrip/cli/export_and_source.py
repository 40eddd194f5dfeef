"""`roundtrip export` and `roundtrip source`."""

from pathlib import Path
from typing import Annotated

import typer

import roundtrip
from roundtrip.cli.model_factory import load_checkpoint, make_model
from roundtrip.cli.options import (
    Calibration,
    DataName,
    ExternalData,
    File,
    Inputs,
    Opset,
    Output,
    Precision,
    Shapes,
    Target,
    parse_dtype,
    parse_shape,
    per_input,
    read_inputs,
)
from roundtrip.cli.terminal import say
from roundtrip.progress import progress


def export(
    model: Annotated[str, typer.Argument(help="package.module:name or script.py:name, which is run.")],
    output: Output,
    arguments: Annotated[
        list[str] | None,
        typer.Option("--arg", metavar="KEY=VALUE", help="A keyword for the class or factory."),
    ] = None,
    weights: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="A .safetensors file or a torch checkpoint."),
    ] = None,
    shapes: Shapes = None,
    dtypes: Annotated[
        list[str] | None,
        typer.Option("--dtype", metavar="[NAME=]TYPE", help="Once for each input, such as int64."),
    ] = None,
    inputs: Inputs = None,
    opset: Opset = None,
    input_names: Annotated[
        list[str] | None, typer.Option("--input-name", help="Once for each input.")
    ] = None,
    output_names: Annotated[
        list[str] | None, typer.Option("--output-name", help="Once for each output.")
    ] = None,
    eval_only: Annotated[
        bool, typer.Option("--eval-only", help="Allow a train mode that cannot be kept.")
    ] = False,
    check: Annotated[
        bool, typer.Option(help="Run the model, to confirm that the file does the same.")
    ] = True,
    precision: Precision = None,
    calibration: Calibration = None,
    target: Target = None,
    external_data: ExternalData = False,
    data_name: DataName = None,
) -> None:
    """Export a torch model. The name is a module, or a class or function that makes one.

    Example: roundtrip export torchvision.models:resnet18 m.onnx --weights w.pt --shape batch,3,224,224
    """
    if not (shapes or inputs):
        raise typer.BadParameter("give the inputs' sizes, such as --shape batch,3,224,224, or --inputs.")
    if calibration and precision != "int8":
        raise typer.BadParameter("--calibration needs --precision int8.")
    options = {"shapes": per_input(shapes, parse_shape), "dtypes": per_input(dtypes, parse_dtype)}
    example = read_inputs(inputs) if inputs else None
    with progress("Exporting"):
        module = make_model(model, arguments or [])
        if weights:
            load_checkpoint(module, weights)
        roundtrip.save(
            module,
            output,
            example,
            opset=opset,
            input_names=input_names,
            output_names=output_names,
            training=False if eval_only else None,
            check=check,
            precision=precision,
            calibration=map(read_inputs, calibration) if calibration else None,
            target=target,
            external_data=external_data if data_name is None else data_name,
            **options,  # type: ignore[arg-type]
        )
    say(f"Wrote {output}.")


def source(
    file: File,
    folder: Annotated[Path, typer.Argument(help="The folder to write to.")],
    force: Annotated[bool, typer.Option("--force", help="Replace a model.py that is there.")] = False,
) -> None:
    """Write a file as standalone PyTorch: model.py and weights.safetensors.

    Example: roundtrip source model.onnx my_model
    """
    if (folder / "model.py").exists() and not force:
        raise typer.BadParameter(f"{folder / 'model.py'} exists. Choose another folder, or pass --force.")
    with progress("Writing source"):
        roundtrip.to_source(roundtrip.load(file), folder)
    say(f"Wrote {folder / 'model.py'} and its weights.")
