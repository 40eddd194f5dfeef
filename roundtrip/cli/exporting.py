"""`roundtrip export` and `roundtrip source`."""

import ast
import inspect
import os
import pkgutil
import runpy
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import roundtrip
from roundtrip.cli.options import (
    File,
    Inputs,
    Opset,
    Shapes,
    parse_dtype,
    parse_shape,
    per_input,
    read_inputs,
)
from roundtrip.cli.terminal import say, working

if TYPE_CHECKING:
    from torch import nn


def export(
    model: Annotated[str, typer.Argument(help="package.module:name or script.py:name, which is run.")],
    output: Annotated[Path, typer.Argument(help="The ONNX file to write.")],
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
) -> None:
    """Export a torch model. The name is a module, or a class or function that makes one.

    Example: roundtrip export torchvision.models:resnet18 m.onnx --weights w.pt --shape batch,3,224,224
    """
    options = {"shapes": per_input(shapes, parse_shape), "dtypes": per_input(dtypes, parse_dtype)}
    example = read_inputs(inputs) if inputs else None
    with working("Exporting"):
        module = _make(_resolve(model), _keywords(arguments or []), model)
        if weights:
            _load_weights(module, weights)
        roundtrip.save(
            module,
            output,
            example,
            opset=opset,
            input_names=input_names,
            output_names=output_names,
            training=False if eval_only else None,
            **options,  # type: ignore[arg-type]
        )
    say(f"Wrote {output}.")


def _resolve(target: str) -> Any:
    home, _, name = target.rpartition(":")
    if not home or not all(part.isidentifier() for part in name.split(".")):
        raise typer.BadParameter(
            f"{target!r} does not say what to export. Write script.py:name or module:name."
        )
    # As `python script.py` and `python -m module` do.
    sys.path.insert(0, os.path.dirname(os.path.abspath(home)) if home.endswith(".py") else os.getcwd())
    if not home.endswith(".py"):
        return pkgutil.resolve_name(target)
    namespace = runpy.run_path(home)
    if name not in namespace:
        raise typer.BadParameter(f"{home} does not define {name!r} outside its `__main__` block.")
    return namespace[name]


def _keywords(arguments: list[str]) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    for argument in arguments:
        key, equals, keywords[key] = argument.partition("=")
        if not equals:
            raise typer.BadParameter(f"--arg {argument} has no value. Write KEY=VALUE.")
        # What is no Python literal is text.
        with suppress(ValueError, SyntaxError):
            keywords[key] = ast.literal_eval(keywords[key])
    return keywords


def _make(found: Any, keywords: dict[str, Any], target: str) -> "nn.Module":
    from torch import nn

    if callable(found) and (keywords or not isinstance(found, nn.Module)):
        try:
            inspect.signature(found).bind(**keywords)
        except TypeError as error:
            raise typer.BadParameter(f"{target}: {error}. Give its keywords with --arg KEY=VALUE.") from error
        if isinstance(found, nn.Module):
            raise typer.BadParameter(f"{target} is a module already, so it takes no --arg.")
        found = found(**keywords)
    if not isinstance(found, nn.Module):
        raise typer.BadParameter(f"{target} gives a {type(found).__name__}, and not a torch.nn.Module.")
    return found


def _load_weights(model: "nn.Module", path: Path) -> None:
    import safetensors.torch
    import torch

    try:
        if path.suffix == ".safetensors":
            # This one knows that such files hold a tied weight once.
            safetensors.torch.load_model(model, path)
            return
        state = torch.load(path, map_location="cpu", weights_only=True)
        # A training checkpoint keeps the weights beside the optimiser's state.
        names = model.state_dict().keys()
        inner = [value for value in state.values() if isinstance(value, dict) and value.keys() == names]
        model.load_state_dict(inner[0] if len(inner) == 1 else state)
    except Exception as error:
        raise roundtrip.RoundtripError(f"cannot use the weights in {path}: {error}") from error


def source(file: File, folder: Annotated[Path, typer.Argument(help="The folder to write to.")]) -> None:
    """Write a file as standalone PyTorch: model.py and weights.safetensors.

    Example: roundtrip source model.onnx my_model
    """
    with working("Writing source"):
        roundtrip.to_source(roundtrip.load(file), folder)
    say(f"Wrote {folder / 'model.py'} and its weights.")
