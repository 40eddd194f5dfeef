"""Showing things to a person."""

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console


def printable(text: str) -> str:
    """Control characters in text from a file are shown as escapes, and not obeyed."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


@cache
def progress_console() -> "Console":
    """One for all spinners and bars, so that they stack instead of drawing over each other."""
    from rich.console import Console

    return Console(stderr=True)
