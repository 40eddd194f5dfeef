"""The `roundtrip` command. Each subcommand imports the library when it runs, so that --help is quick."""

from typing import Annotated

import typer

import roundtrip
from roundtrip.cli.check_and_diff import check, diff
from roundtrip.cli.edit import edit
from roundtrip.cli.export_and_source import export, source
from roundtrip.cli.inspect import inspect
from roundtrip.cli.terminal import PlainErrors
from roundtrip.cli.view import view

app = typer.Typer(cls=PlainErrors, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (inspect, check, export, edit, source, diff, view):
    app.command(no_args_is_help=True)(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(roundtrip.__version__)
        raise typer.Exit


@app.callback()
def main(
    debug: Annotated[bool, typer.Option("--debug", help="Show a traceback when something fails.")] = False,
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """PyTorch models to ONNX and back: identical, editable and trainable.

    Exit status: 0 for success, 1 if `check` or `diff` finds a difference, 2 for an error.

    Example: roundtrip inspect model.onnx
    """
