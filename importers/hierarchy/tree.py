"""The tree of modules while it is being built, and the names that it ends up with."""

from __future__ import annotations

import math
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from functools import cache

from torch import nn

from roundtrip import budget
from roundtrip.importers.frontend.node_scopes import Path
from roundtrip.ir.layers import LAYERS
from roundtrip.ir.names import is_identifier
from roundtrip.ir.program import ModuleSpec, join

_TAKEN = frozenset({*dir(nn.Module()), "_recipe"})
# A list's missing entries were folded away, or did nothing. More than this many, and it is no list.
_MOST_GAPS = 16
_INDEX = re.compile(r"0|[1-9]\d{0,6}", re.ASCII)


@dataclass(eq=False)
class Module:
    """Children and tensors go by the file's names until `settle` gives them Python's."""

    spec: ModuleSpec = field(default_factory=ModuleSpec)
    children: dict[str, Module] = field(default_factory=dict)
    # The class, if the file names it.
    kind: str = ""
    is_layer: bool = False
    has_groups: bool = False
    # The position of its first group.
    first: float = math.inf
    # These two are known once it is settled.
    is_list: bool = False
    path: str = ""

    def at(self, path: Path) -> Module:
        module = self
        for name in path:
            module = module.children.get(name) or module.children.setdefault(name, Module())
        return module

    def get(self, path: Path) -> Module | None:
        module: Module | None = self
        for name in path:
            module = module and module.children.get(name)
        return module

    def walk(self) -> Iterator[Module]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def sort(self) -> None:
        """Put the children in the order of their first use."""
        for child in self.children.values():
            child.sort()
            self.first = min(self.first, child.first)
        if len(self.children) > 1:
            self.children = dict(sorted(self.children.items(), key=lambda pair: pair[1].first))

    def _is_numbered(self) -> bool:
        if self.is_layer or not self.children or not all(map(_INDEX.fullmatch, self.children)):
            return False
        return max(map(int, self.children)) < 2 * len(self.children) + _MOST_GAPS

    def settle(self, path: str = "") -> None:
        """Name the children, and add their specs to this module's spec."""
        budget.spend(budget.MODULE_STEPS + len(path) // 8)
        self.path, spec = path, self.spec
        self.is_list = self._is_numbered()
        if self.is_list:
            spec.layer = "ModuleList"
            for index in map(str, range(1 + max(map(int, self.children)))):
                spec.children[index] = (
                    self.children[index].spec if index in self.children else ModuleSpec("Identity")
                )
            names = {name: name for name in self.children}
        elif not self.children:
            return
        else:
            taken = self.reserved()
            names = {name: name for name in self.children if _is_plain(name) and name not in taken}
            taken.update(names)
            for name, child in self.children.items():
                if name not in names:
                    taken.add(names.setdefault(name, fresh_name(name, taken)))
                spec.children[names[name]] = child.spec
        for name, child in self.children.items():
            child.settle(join(path, names[name]))

    def reserved(self) -> set[str]:
        """The names that a new child or tensor cannot have."""
        spec = self.spec
        inherited = [*dir(LAYERS[spec.layer]), *spec.settings] if spec.layer != "Module" else []
        return {*_TAKEN, *inherited, *spec.children, *spec.parameters, *spec.buffers}


def _is_plain(name: str) -> bool:
    """People number modules, and put hyphens in their names."""
    return is_identifier(name.replace("-", "_")) or (name.isascii() and name.isdigit())


def fresh_name(text: str, taken: Container[str], start: int = 1) -> str:
    """An attribute's name that is close to `text`."""
    base = text if is_identifier(text) else re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")[:60]
    if not is_identifier(base):
        base = f"{base}_" if base[:1].isalpha() else f"m{base}"
    name = base
    while name in taken:
        budget.spend(1)
        name, start = f"{base}_{start}", start + 1
    return name


@cache
def layer_name(layer: str) -> str:
    """What people call an attribute of this class: `conv` for a Conv2d, `layer_norm` for a LayerNorm."""
    words = re.sub(r"\dd$|^Adaptive", "", layer).replace("LU", "lu").replace("RMS", "Rms")
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", words).lower()


def class_name(path: str, attends: bool) -> str:
    """A class for a module that the file only gives a path."""
    *_, name = ["block", *(name for name in path.split(".") if not name.isdigit())]
    words = re.findall(r"[A-Za-z][a-z]*", name)
    if path.rpartition(".")[2].isdigit():
        last = words[-1].lower().removesuffix("s") if words else ""
        if not last.endswith(("layer", "block", "stage")):
            words = [*words * (len(name) > 1), "block"]
        else:
            # `layers.0` is a layer, but `layer1.0` is a part of one.
            words = [*words[:-1], "block" if name[-1].isdigit() else last]
    if attends and not re.search("att|layer|block", name, re.IGNORECASE):
        words.insert(len(words) - (words[-1:] == ["block"]), "attention")
    return "".join(word[0].upper() + word[1:] for word in words) or "Block"
