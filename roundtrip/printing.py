"""Showing things to a person."""


def printable(text: str) -> str:
    """Control characters in text from a file are shown as escapes, and not obeyed."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
