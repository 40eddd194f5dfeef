"""`roundtrip view`."""

import logging
import re
import shutil
import tempfile
from pathlib import Path
from typing import Annotated

import typer

import roundtrip
from roundtrip.cli.options import Depth, File
from roundtrip.cli.terminal import say
from roundtrip.progress import progress

_LOOPBACK = "127.0.0.1"


def view(
    file: File,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write an .svg picture instead.")
    ] = None,
    depth: Depth = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="netron's port. Default: a free one.")] = 0,
    browser: Annotated[bool, typer.Option(help="Open netron in the browser.")] = True,
) -> None:
    """Open a file in netron, on this machine only, or write a picture of its layers.

    Example: roundtrip view model.onnx -o model.svg
    """
    if output is None:
        return _serve(file, port, browser)
    if output.suffix.lower() != ".svg":
        raise typer.BadParameter(f"pictures are SVG, so {output} should end in .svg.")
    with progress("Drawing"):
        roundtrip.picture(file, depth=depth).save(output)
    say(f"Wrote {output}.")


def _serve(file: str, port: int, browser: bool) -> None:
    from roundtrip.onnx import io

    try:
        import netron
    except ImportError as error:
        message = "netron needs `pip install 'onnx-roundtrip[view]'`. `-o model.svg` works without it."
        raise roundtrip.RoundtripError(message) from error
    with tempfile.TemporaryDirectory() as folder:
        # netron serves the model's whole folder, follows no link out of it, and puts its name in HTML.
        with io.read(file) as opened:
            if opened.path is None:
                raise typer.BadParameter("netron needs a file, and not a stream.")
            copy = shutil.copyfile(opened.path, Path(folder, re.sub(r"[^\w.-]", "_", opened.path.name)))
        logging.getLogger("netron").setLevel(logging.WARNING)
        host, port = netron.start(str(copy), (_LOOPBACK, port), browse=browser)
        say(f"netron is at http://{host}:{port}. Press Ctrl+C to stop.")
        netron.wait()
