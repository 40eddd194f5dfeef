"""Text for a person to read: escapes, shapes and tables."""

from collections.abc import Container, Sequence


def table(header: list[str], rows: list[list[str]], right: Container[int] = ()) -> str:
    """Columns in `right` are aligned right. Control characters in names from a file are shown, not obeyed."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join(
        "  ".join(
            cell.rjust(widths[at]) if at in right else cell.ljust(widths[at]) for at, cell in enumerate(line)
        ).rstrip()
        for line in lines
    )


def shape_text(shape: Sequence[int | str | None]) -> str:
    return f"({', '.join('?' if dim is None else str(dim) for dim in shape)})"


def printable(text: str) -> str:
    """Control characters in text from a file are shown as escapes, and not obeyed."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
