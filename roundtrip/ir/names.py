"""Names that are safe in generated code."""

import keyword
import re
import unicodedata
from collections.abc import Container

from roundtrip import budget
from roundtrip.nn import functional

# What generated code refers to, and so must not bind.
RESERVED = frozenset(
    {"self", "torch", "nn", "F", "math", "operator", "Output", "named_tuple", "matches", "autocast"}
    | {"fields_of", "has_kinds"}
    | {"require_length", "unsaved_call", "getattr", "setattr", "super", "zip", "slice", "complex"}
    | {"int", "float", "bool", "abs", "min", "max", "round", "len", "list", "tuple", "sum"}
    | set(functional.__all__)
)


def is_identifier(name: object) -> bool:
    # Python reads look-alike letters as the usual ones, and mangles two leading underscores inside a class.
    return (
        isinstance(name, str)
        and name.isidentifier()
        and unicodedata.is_normalized("NFKC", name)
        and not keyword.iskeyword(name)
        and not name.startswith("__")
    )


def checked(name: str) -> str:
    if not is_identifier(name):
        raise ValueError(f"{name!r} cannot be a name in Python")
    return name


def identifier(text: str, taken: Container[str] = (), start: int = 1) -> str:
    """A variable's name that is close to `text`, and is neither taken nor reserved.

    If it needs a number, that is at least `start`.
    """
    base = text if is_identifier(text) else re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")
    if not base or base[0].isdigit():
        base = f"x{base}"
    if keyword.iskeyword(base) or base in RESERVED:
        base += "_"
    name, count = base, max(start - 1, 1)
    while name in taken:
        budget.spend(1)
        count += 1
        name = f"{base}{count}" if base[-1].isalpha() else f"{base.rstrip('_')}_{count}"
    return name
