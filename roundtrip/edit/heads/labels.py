"""Updating the class names and counts in a file's metadata."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from roundtrip.edit.channels.axes import NEW
from roundtrip.edit.core.draft import Draft
from roundtrip.edit.core.refusals import Refused

_NAMES = re.compile(
    r"(labels|classes|categories|tags|species|vocab|vocabulary|tokens|(^|[^a-z])names)$"
    r"|(label|class|category).?(names|map|list|dict|index|to|2)|(2|to.?)(label|class|category)"
)
_ALPHABET = re.compile(r"character|charset|alphabet|chars$")
_COUNT = re.compile(
    r"(^|[^a-z])nc$|(n|num|number)(.?of)?.?(class|label|categor|tag)|(class|label|vocab)\w*.?(count|num|size)"
)
_PER_CLASS = re.compile(r"class|label|thresh|prior|colou?rs|palette")
_OTHER = re.compile(r"input|output|feature|column|keypoint|kpt")
_VOCABULARY = re.compile(r"vocab|token")
_BLANK = re.compile(r"\W*(ctc.?)?(blank|blk|pad|eps)?\W*", re.IGNORECASE)
# A shorter list may be as long as the classes by accident, as an image's size or its mean is.
_MIN_LIST = 5


class _Stale(Exception):
    """An entry cannot be kept true."""


def class_counts(draft: Draft) -> set[int]:
    """The lengths of the metadata's lists of class names, and its counts of classes."""

    def counts(key: str, value: Any) -> Iterator[int]:
        if _COUNT.search(key) and type(value) is int:
            yield value
        elif _NAMES.search(key) and not _OTHER.search(key) and isinstance(value, list | dict):
            yield len(value)
        elif isinstance(value, dict):
            for inner, item in value.items():
                yield from counts(str(inner).lower(), item)

    entries = draft.interface.metadata.items()
    return {count for key, text in entries for count in counts(key.lower(), _parsed(key.lower(), text)[0])}


def checked_labels(labels: Any) -> list[str]:
    names = [] if isinstance(labels, str | dict | set) or not hasattr(labels, "__iter__") else list(labels)
    if not names or not all(isinstance(name, str) for name in names):
        raise Refused(f"`labels` is {labels!r:.60}", "Give a list with a name for each class.")
    return list(map(str, names))


def relabel(draft: Draft, count: int, plan: Sequence[int], labels: list[str] | None = None) -> None:
    """`count` classes have become those of the plan, which has each one's old index or NEW."""
    if labels is not None and len(labels) != len(plan):
        raise Refused(
            f"There are {len(labels)} labels for {len(plan)} classes",
            "Name every class, with those that are kept, and a blank or a background if there is one.",
        )
    specs = draft.input_specs
    takes_tokens = any(not spec.dtype.is_floating_point and len(spec.shape or ()) < 3 for spec in specs)
    change, metadata = _Relabelling(count, plan, labels, takes_tokens, draft.account.notes), {}
    for key, text in draft.interface.metadata.items():
        old, write = _parsed(key.lower(), text)
        try:
            new = change.entry(key, old)
            metadata[key] = text if new == old else write(new)
        except _Stale as why:
            draft.account.notes.append(f"metadata: `{key}` removed, since {why}")
        else:
            draft.account.notes += [f"metadata: `{key}` rewritten"] if new != old else []
    if labels is not None and not change.is_named:
        key = "labels" if "labels" not in metadata else "class_labels"
        metadata[key] = json.dumps(labels, ensure_ascii=False)
        draft.account.notes.append(f"metadata: `{key}` added")
    outputs = tuple(
        replace(spec, keys=_new_keys(spec.keys, plan, labels)) if len(spec.keys) == count else spec
        for spec in draft.interface.outputs
    )
    draft.interface = replace(draft.interface, metadata=metadata, outputs=outputs)


def _new_keys(
    old: Sequence[int | str], plan: Sequence[int], labels: list[str] | None
) -> tuple[int | str, ...]:
    """The keys of an output that is a map. Those that number the classes, or no longer fit, count from 0."""
    if labels is not None and type(old[0]) is str:
        return tuple(labels)
    is_numbered = list(old) == list(range(len(old)))
    return tuple(range(len(plan))) if is_numbered or NEW in plan else tuple(old[at] for at in plan)


@dataclass
class _Relabelling:
    count: int
    plan: Sequence[int]
    labels: list[str] | None
    # If the model takes tokens, a vocabulary describes the input, which stays as it is.
    takes_tokens: bool
    notes: list[str]
    # Whether an entry has taken the labels.
    is_named: bool = False

    def entry(self, name: str, value: Any) -> Any:
        key = name.lower()
        if _OTHER.search(key) and not re.search("class|label", key):
            return value
        if self.takes_tokens and _VOCABULARY.search(key):
            return value
        if type(value) is int:
            return len(self.plan) if value == self.count and _COUNT.search(key) else value
        if isinstance(value, dict):
            return self._map(name, value)
        return self._list(name, list(value)) if isinstance(value, list) else value

    def _map(self, name: str, old: dict[Any, Any]) -> dict[Any, Any]:
        indices = list(map(str, range(self.count)))
        if sorted(map(str, old)) == sorted(indices):
            items, kind = {str(at): item for at, item in old.items()}, type(next(iter(old)))
            return {kind(at): item for at, item in enumerate(self._each([items[at] for at in indices]))}
        if all(type(at) is int for at in old.values()) and sorted(old.values()) == list(range(self.count)):
            new = {label: at for at, label in enumerate(self._each(sorted(old, key=old.__getitem__)))}
            if len(new) < len(self.plan):
                raise _Stale("two classes have one name")
            return new
        if len(old) == self.count and _PER_CLASS.search(name.lower()):
            raise _Stale("it does not say which class each of its entries is for")
        found = {}
        for key, item in old.items():
            try:
                found[key] = self.entry(str(key), item)
            except _Stale as why:
                self.notes.append(f"metadata: `{key}` removed from `{name}`, since {why}")
        return found

    def _list(self, name: str, old: list[Any]) -> list[Any]:
        key, missing = name.lower(), self.count - len(old)
        is_text = all(isinstance(item, str) for item in old)
        is_about_classes = bool(_NAMES.search(key) or _ALPHABET.search(key))
        if not missing and (
            is_about_classes or _PER_CLASS.search(key) or (is_text and len(old) >= _MIN_LIST)
        ):
            return self._each(old)
        if is_text and _ALPHABET.search(key) and missing in (1, 2):
            return self._alphabet(name, old, has_space=missing == 2)
        if is_text and is_about_classes and missing in (1, 2) and old[1:]:
            raise _Stale(f"it names {len(old)} of {self.count} classes, and does not say which")
        if (is_text and is_about_classes) or (not missing and len(old) >= _MIN_LIST):
            self.notes.append(f"metadata: `{name}` stays as it is, with {len(old)} entries")
        return old

    def _each(self, old: list[Any]) -> list[Any]:
        is_text = all(isinstance(item, str) for item in old)
        if is_text and self.labels is not None:
            self.is_named = True
            return self.labels
        if NEW in self.plan:
            raise _Stale(
                "new classes have no names: give `labels=`" if is_text else "new classes have no value"
            )
        return [old[at] for at in self.plan]

    def _alphabet(self, name: str, old: list[str], has_space: bool) -> list[str]:
        """PaddleOCR's decoders put CTC's blank before the alphabet, and a space after it."""
        if self.plan[0] not in (0, NEW) or 0 in self.plan[1:]:
            raise Refused(f"The alphabet `{name}` has CTC's blank as class 0", "Begin `keep` with 0.")
        if self.labels is not None and not _BLANK.fullmatch(self.labels[0]):
            raise Refused(f"The alphabet `{name}` has CTC's blank as class 0", 'Begin `labels` with "blank".')
        new = self._each(["blank", *old, *[" "] * has_space])[1:]
        return new[:-1] if new[-1:] == [" "] and new[1:] else new


def _parsed(key: str, text: str) -> tuple[Any, Callable[[Any], str]]:
    """An entry as data, and how to write other data in the same notation."""
    is_alphabet = bool(_ALPHABET.search(key))
    notations: list[tuple[Callable[[str], Any], Callable[[Any], str]]] = [
        (json.loads, lambda value: json.dumps(value, ensure_ascii=text.isascii() and "\\u" in text)),
        (ast.literal_eval, repr),
    ]
    for read, write in notations if re.match(r"\s*(\d+\s*$|[\[{])", text) else ():
        try:
            value = read(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(value, list | dict) or not is_alphabet or _COUNT.search(key):
            return value, write
    if not (is_alphabet or _NAMES.search(key)):
        return text, str
    if "\n" in text:
        separator = "\r\n" if "\r\n" in text else "\n"
    elif is_alphabet and len(set(text)) == len(text) and not re.fullmatch(r".[,;| ].", text):
        separator = ""
    else:
        separator = next((mark for mark in (", ", ",", ";", "|", "\t", " ") if mark in text), ",")
    ending = separator if text.endswith(separator) else ""

    def joined(names: list[str]) -> str:
        if any(separator in name if separator else len(name) != 1 for name in names):
            raise _Stale("its notation cannot hold these labels")
        return separator.join(names) + ending

    return (text.removesuffix(ending).split(separator) if separator else list(text)), joined
