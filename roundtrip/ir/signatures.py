"""What the arguments of a call mean in format 1, and how to pass them to the installed torch.

`signatures.txt` is the closed table. A line has a name, then the parameters of each of its overloads in
brackets, or none for a property. Lines are added, and never changed.
"""

import ast
import inspect
import re
from collections.abc import Callable
from functools import cache, lru_cache
from importlib.resources import files
from types import FunctionType
from typing import Any

import torch

from roundtrip import _torch
from roundtrip.errors import UnsupportedError
from roundtrip.ir.graph import LITERAL_TYPES, Tree

# The parameters of one overload, as in "input, dim=-1, *, keepdim=False".
Signature = str
Keywords = dict[str, Tree]

TABLE = {
    name: overloads
    for line in files(__package__).joinpath("signatures.txt").read_text("ascii").splitlines()
    for name, _, overloads in [line.partition(" ")]
}
# The native operators of this release are known to have the table's signatures.
TABLE_TORCH = "2.14."
_LITERAL = r"None|True|False|'.*'|[-+\de.,\[\]]+(?<!\.\.\.)"
# torch's argument parser takes these beside the names in an operator's schema.
PARSER_KEYWORDS = frozenset(
    {"out", "dtype", "layout", "device", "requires_grad", "pin_memory", "generator", "memory_format", "names"}
    | {"axis", "keepdims", "x", "a", "x1", "x2", "self", "input", "other", "tensor", "data", "obj", "size"}
    | {"as_tuple", "copy", "non_blocking"}
)


class SignatureMismatch(UnsupportedError, ValueError):
    """A call cannot mean the same in the format and in the installed torch."""


def check_keywords(name: str, keywords: Keywords) -> None:
    for key in keywords:
        if not _takes(name, key):
            raise SignatureMismatch(f"`{name}` has no argument {key!r:.60} in this version of roundtrip")


def for_torch(name: str, function: Any, count: int, keywords: Keywords) -> Keywords:
    """The keywords with which `function` does what a record means. `count` arguments go by position."""
    return _translated(name, overloads(name), installed(name, function), count, keywords)


def for_format(name: str, function: Any, count: int, keywords: Keywords) -> Keywords:
    """The keywords with which a record means what a call of `function` does."""
    return _translated(name, installed(name, function), overloads(name), count, keywords)


def without_defaults(name: str, function: Any, keywords: Keywords) -> Keywords:
    """Traced, torch's Python functions pass on all their keywords, given or not."""
    if not keywords or type(function) is not FunctionType or not (found := installed(name, function)):
        return keywords
    usual = _shared_defaults(overloads(name), found)
    return {key: item for key, item in keywords.items() if key not in usual or spelt(item) != usual[key]}


@cache
def overloads(name: str) -> tuple[Signature, ...]:
    return tuple(TABLE[name][1:-1].split(") (")) if TABLE.get(name) else ()


def installed(name: str, function: Any) -> tuple[Signature, ...]:
    """The overloads that this torch has. None are given where they are known to match the table."""
    if type(function) is FunctionType:
        function = _unwrapped(function)
        # The defaults are part of the key, since a program can change them.
        return _python_signature(function, repr((function.__defaults__, function.__kwdefaults__)))
    return () if torch.__version__.startswith(TABLE_TORCH) else native_signatures(name)


@cache
def parameters(signature: Signature) -> dict[str, str | None]:
    """Each parameter's name, and its default as text. Stars are part of the name."""
    parts = (part.partition("=") for part in signature.split(", ") if part)
    return {name: default or None for name, _, default in parts}


def spelt(value: Any) -> str:
    """A default as the table spells it. One that is not a literal is `...`."""
    if type(value) in (tuple, list):
        return f"[{','.join(map(spelt, value))}]"
    return repr(value) if type(value) in LITERAL_TYPES else "..."


@cache
def native_signatures(name: str) -> tuple[Signature, ...]:
    home, _, member = name.rpartition(".")
    prefix = f"{home.removeprefix('torch.')}_" if home.count(".") == 1 else ""
    found = []
    is_torch = home.startswith(("torch", "F", "Tensor"))
    for schema in _torch.operator_schemas(prefix + member) if is_torch else ():
        parts = []
        for argument in schema.arguments:
            parts += ["*"] if argument.kwarg_only and "*" not in parts else []
            default = f"={spelt(argument.default_value)}" if argument.has_default_value() else ""
            parts.append(("input" if argument.name == "self" else argument.name) + default)
        if not any(argument.is_out for argument in schema.arguments):
            found.append(", ".join(parts))
    return tuple(dict.fromkeys(found))


@lru_cache(maxsize=4096)
def _unwrapped(function: Any) -> Any:
    # Pooling and `unique` pick between two functions at run time, and have their signature only there.
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    inner = cells["if_false"].cell_contents if "if_false" in cells else vars(function).get("__wrapped__")
    return _unwrapped(inner) if type(inner) is FunctionType else function


@lru_cache(maxsize=4096)
def _python_signature(function: Callable[..., Any], defaults: str) -> tuple[Signature, ...]:
    parts: list[str] = []
    for name, item in inspect.signature(function, follow_wrapped=False).parameters.items():
        if item.kind is item.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        stars = "*" if item.kind is item.VAR_POSITIONAL else "**" if item.kind is item.VAR_KEYWORD else ""
        parts.append(stars + name + ("" if item.default is item.empty else f"={spelt(item.default)}"))
    return (", ".join(parts),)


@lru_cache(maxsize=4096)
def _takes(name: str, key: str) -> bool:
    known = PARSER_KEYWORDS.union(*map(parameters, overloads(name)))
    return (key in known and "*" not in key) or any("**" in item for item in known)


@cache
def _shared_defaults(table: tuple[Signature, ...], found: tuple[Signature, ...]) -> dict[str, str]:
    """The defaults on which the table and torch agree. A parameter that the table lacks has torch's."""
    fixed = {name: default for signature in table for name, default in parameters(signature).items()}
    return {
        name: default
        for name, default in parameters(found[0]).items()
        if default and "..." not in default and fixed.get(name, default) == default
    }


def _translated(
    name: str, source: tuple[Signature, ...], target: tuple[Signature, ...], count: int, keywords: Keywords
) -> Keywords:
    if source == target or not source or not target:
        return keywords
    given = tuple((key, spelt(item)) for key, item in keywords.items())
    if (change := _change(source, target, count, given)) is None:
        raise SignatureMismatch(
            f"this call of `{name}` does not mean the same in torch {torch.__version__} as in the format: "
            f"({') or ('.join(source)}) against ({') or ('.join(target)})"
        )
    dropped, added = change
    return {key: item for key, item in keywords.items() if key not in dropped} | {
        key: ast.literal_eval(default) for key, default in added
    }


# The keywords to leave out, and the defaults to spell out.
Change = tuple[tuple[str, ...], tuple[tuple[str, str], ...]]


@lru_cache(maxsize=4096)
def _change(
    source: tuple[Signature, ...],
    target: tuple[Signature, ...],
    count: int,
    given: tuple[tuple[str, str], ...],
) -> Change | None:
    """Types are not known here, so all the overloads that the call may be of have to agree."""
    declared = {name for signature in source for name in parameters(signature)}
    keys = {key for key, _ in given if key in declared}
    changed = [signature for signature in target if signature not in source]
    changes: set[Change | None] = set()
    for signature in [one for one in source if keys <= parameters(one).keys()] or source:
        names = parameters(signature).keys()
        if signature in target:
            changes.add(((), ()))
        elif changed or len(source) == 1:
            nearest = min(changed or target, key=lambda other: len(names ^ parameters(other).keys()))
            changes.add(_between(parameters(signature), parameters(nearest), count, dict(given)))
    changes.discard(None)
    return changes.pop() if len(changes) == 1 else None


def _between(
    old: dict[str, str | None], new: dict[str, str | None], count: int, given: dict[str, str]
) -> Change | None:
    places, new_places = _positional(old), _positional(new)
    renamed = {a: b for a, b in zip(places, new_places) if a not in new and b not in old}
    if len(places[:count]) > len(new_places) and not any(re.match(r"\*\w", name) for name in new):
        return None
    if any(renamed.get(a, a) != b for a, b in zip(places[:count], new_places)):
        return None
    passed, dropped, added = {*given, *places[:count]}, [], []
    for name, default in old.items():
        if name in given and name not in new and not any("**" in other for other in new):
            if given[name] != default or name in renamed:
                return None
            dropped.append(name)
        elif name not in passed and default not in (None, new.get(renamed.get(name, name), default)):
            if name in renamed or not re.fullmatch(_LITERAL, default):
                return None
            added.append((name, default))
    supplied = {*new_places[:count], *old, *given}
    needs_more = any(
        default is None and name[0] != "*" and name not in supplied for name, default in new.items()
    )
    return None if needs_more else (tuple(dropped), tuple(added))


def _positional(names: dict[str, str | None]) -> list[str]:
    listed = [*names, "*"]
    return listed[: next(at for at, name in enumerate(listed) if name.startswith("*"))]
