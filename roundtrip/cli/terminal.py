"""What the commands print. Text from a file is never read as markup or control codes."""

import json
import math
import sys
import warnings
from typing import Any

import typer
from typer.core import TyperGroup

from roundtrip.errors import RoundtripError, RoundtripWarning
from roundtrip.text import printable

DIFFERENT, FAILED = 1, 2


def say(text: object, *, error: bool = False) -> None:
    stream = sys.stderr if error else sys.stdout
    shown = "\n".join(map(printable, str(text).expandtabs(2).split("\n")))
    # A pipe on Windows has no room for most of the world's letters.
    encoding = stream.encoding or "utf-8"
    print(shown.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def say_json(data: Any) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))


def finite(number: float) -> float | None:
    """JSON has no infinity."""
    return number if math.isfinite(number) else None


class PlainErrors(TyperGroup):
    """Errors and warnings are sentences on standard error, without a traceback or a source line."""

    def invoke(self, ctx: Any) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("default", RoundtripWarning)
            warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}", error=True)
            try:
                return super().invoke(ctx)
            except Exception as error:
                is_typers = type(error).__module__.partition(".")[0] in ("typer", "click")
                if is_typers or isinstance(error, BrokenPipeError) or ctx.params["debug"]:
                    raise
                if isinstance(error, RoundtripError | OSError):
                    say(f"Error: {error}", error=True)
                else:
                    hint = "`roundtrip --debug ...` shows where this came from."
                    say(f"Error: {type(error).__name__}: {error}\n{hint}", error=True)
                raise typer.Exit(FAILED) from error
