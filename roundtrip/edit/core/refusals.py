"""The exception with which an edit is refused, and helpers for its message."""

from collections.abc import Iterable

from roundtrip.errors import ExportError

_MOST_LISTED = 8


class Refused(Exception):
    """Why an edit cannot be made, the layers that lead to the obstacle, and the way forward."""

    def __init__(self, obstacle: str, advice: str, chain: str = "") -> None:
        self.obstacle, self.advice, self.chain = obstacle, advice, chain


def cause_of(error: ExportError) -> str:
    """The first line of a tracing error, without its mention of saving."""
    return str(error).splitlines()[0].removeprefix("cannot save ").rstrip(".")


def listed(names: Iterable[str], word: str = "and") -> str:
    *most, last = [f"`{name}`" for name in names] or ["nothing"]
    if len(most) > _MOST_LISTED:
        most, last = most[:_MOST_LISTED], f"{len(most) + 1 - _MOST_LISTED} more"
    return f"{', '.join(most)} {word} {last}" if most else last
