"""Plain attributes as trees of literals, and back. Files get shared, so paths and secrets stay out."""

import argparse
import dataclasses
import re
from collections.abc import Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from roundtrip.ir.graph import Struct, Tree
from roundtrip.nn.frozen import Config, FrozenDict, FrozenList
from roundtrip.nn.outputs import named_tuple

# Roughly in bytes of JSON: for one attribute, and for all of a model's.
_LARGEST = 2 << 20
_LARGEST_TOTAL = 8 << 20
_PER_ITEM = 8
_DEEPEST = 8

_CONFIG_NAME = re.compile(r"(config\w*|cfg|args|arguments|opts?|options|params|settings)$", re.IGNORECASE)
_PRIVATE_NAME = re.compile(
    r"secret|passw|credential|(api|access|private|license|wandb)_?key|(^|_)(auth\w*(?<!author)|pwd|cookies?)(_|$)"
    r"|token$|(^|_)(paths?|dirs?|directory|folder|root|files?|filename)$|(data|file|log|save)(root|path|dir)$",
    re.IGNORECASE,
)
_PRIVATE_TEXT = re.compile(
    # Absolute paths, also inside a sentence; relative ones to a file; and addresses with a login or a query.
    r"(^|[\s=:,'\"(])(~\w*/|\.\.?/|/[\w.@-]+/|[A-Za-z]:[\\/]|\\\\)[\w.]|^/[\w-]+\.\w|^[\w.-]+[\\/]\S*\w\.[a-z]\w*$"
    r"|file://|://[^/\s]*@|://\S*\?"
    # The usual forms of access tokens and keys.
    r"|\b(hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AKIA|AIza|eyJ)(?=[\w-]*[A-Z0-9])[\w-]{16}"
    r"|PRIVATE KEY-|^(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9]{32,}$"
)
# Such as `pad_token = "<pad>"`.
_SPECIAL_TOKEN = re.compile(r"<\S{1,30}>|\[\S{1,30}\]")
_ABSENT: Any = object()


class _NotKept(Exception):
    pass


class _TooLarge(Exception):
    pass


class PlainData:
    """Converts the attributes of one model. An object that several modules hold becomes one tree."""

    def __init__(self) -> None:
        self._trees: dict[tuple[int, bool], tuple[Any, Tree]] = {}
        self._left, self._room = _LARGEST_TOTAL, 0

    def of(self, attributes: Mapping[str, Any]) -> dict[str, Tree]:
        """Those that can be kept."""
        found = {}
        for name, item in attributes.items():
            if (key := (id(item), _is_private(name))) not in self._trees:
                tree, self._room = _ABSENT, min(self._left, _LARGEST)
                before = self._room
                with suppress(_NotKept, _TooLarge):
                    tree = self._tree(item, name, _DEEPEST)
                    self._left -= before - self._room
                self._trees[key] = item, tree
            if (tree := self._trees[key][1]) is not _ABSENT:
                found[name] = tree
        return found

    def _tree(self, item: Any, name: Any, depth: int) -> Tree:
        # Mocks and proxies can claim any class.
        kind = type(item)
        self._room -= _PER_ITEM + (len(item) if issubclass(kind, str) else 0)
        if self._room < 0:
            raise _TooLarge
        if item is None or kind in (bool, float, torch.dtype):
            return item
        if issubclass(kind, str):
            return _public(str.__str__(item), name)
        if issubclass(kind, int) and item.bit_length() <= 256:
            return int(item)
        if issubclass(kind, np.bool_ | np.integer | np.floating) and item.itemsize <= 8:
            return item.item()
        if not depth or issubclass(kind, nn.Module | torch.Tensor | type):
            raise _NotKept
        if issubclass(kind, tuple | list):
            items = [self._tree(part, name, depth - 1) for part in item]
            if fields := getattr(kind, "_fields", None):
                return Struct("namedtuple", kind.__name__, dict(zip(fields, items)))
            return tuple(items) if issubclass(kind, tuple) else items
        if (fields := _fields_of(item, name)) is None:
            raise _NotKept
        is_config = not issubclass(kind, Mapping) or (
            (hasattr(kind, "__getattr__") or bool(getattr(item, "__dict__", None)))
            and all(type(key) is str for key in fields)
        )
        found = {}
        for key, part in fields.items():
            if not (is_config and str(key).startswith("_")):
                with suppress(_NotKept):
                    inner = name if _is_private(name) else key
                    found[self._key(key)] = self._tree(part, inner, depth - 1)
        # A table of tensors or functions is no data.
        if not found and (fields or is_config):
            raise _NotKept
        return Struct("output", "Config", found) if is_config else found

    def _key(self, key: Any) -> Tree:
        if not isinstance(key, str | int | float | np.generic | tuple | None) or hasattr(key, "_fields"):
            raise _NotKept
        return self._tree(key, "", 1)


def _is_private(name: Any) -> bool:
    return type(name) is str and _PRIVATE_NAME.search(name[-100:]) is not None


def _public(text: str, name: Any) -> str:
    if _PRIVATE_TEXT.search(text) or (_is_private(name) and not _SPECIAL_TOKEN.fullmatch(text)):
        raise _NotKept
    return text


def _fields_of(item: Any, name: Any) -> dict[Any, Any] | None:
    """The fields of a mapping or a config. Other objects have none."""
    kind = type(item)
    # Its own code may fail in any way, which is no reason to refuse the model.
    with suppress(Exception):
        if issubclass(kind, Mapping):
            return dict(item) if len(item) < _LARGEST // _PER_ITEM else None
        is_record = dataclasses.is_dataclass(kind) or issubclass(kind, argparse.Namespace | SimpleNamespace)
        if is_record or (
            not callable(item) and any(_CONFIG_NAME.search(str(x)) for x in (kind.__name__, name))
        ):
            names = [*getattr(item, "__dict__", ()), *getattr(kind, "__slots__", ())]
            for base in kind.__mro__:
                names += [key for key, part in vars(base).items() if type(part) in (int, float, str, bool)]
            # transformers computes these from the others.
            names += [*getattr(kind, "attribute_map", ()), "num_labels"]
            own = getattr(item, "__dict__", {})
            found = {key: own[key] if key in own else getattr(item, key, _ABSENT) for key in names}
            return {key: part for key, part in found.items() if part is not _ABSENT}
    return None


def as_object(tree: Tree, frozen: bool) -> Any:
    """What a loaded module holds for a tree. A config is always read-only."""
    if type(tree) is Struct:
        is_config = tree.kind == "output"
        fields = as_object(tree.fields, frozen or is_config)
        return Config(fields) if is_config else named_tuple(tree.name, fields)
    if type(tree) is dict:
        return (FrozenDict if frozen else dict)({key: as_object(x, frozen) for key, x in tree.items()})
    if type(tree) in (tuple, list):
        kind = FrozenList if frozen and type(tree) is list else type(tree)
        return kind([as_object(item, frozen) for item in tree])
    return tree
