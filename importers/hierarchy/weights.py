"""Where layers and tensors go in the module tree, and which weights are tied."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from roundtrip import budget
from roundtrip.importers.frontend.node_scopes import Path, split_path
from roundtrip.importers.hierarchy.node_groups import NodeGroup
from roundtrip.importers.hierarchy.tree import Module, fresh_name, layer_name
from roundtrip.importers.hierarchy.weight_identity import identity, is_numbered, is_uniform, memory
from roundtrip.importers.translate.flat import Flat
from roundtrip.ir.program import join

_SMALL = 16


def add_layers(
    root: Module, groups: list[NodeGroup], addresses: dict[str, Path], flat: Flat
) -> dict[str, Module]:
    """Put each layer in the tree, once for all its calls. The result is by the flat root's names."""
    placed: dict[str, Module] = {}
    known: dict[Any, Module] = {}
    numbers: Counter[Any] = Counter()
    calls = [(group, name, spec) for group in groups for name, spec in group.layers.items()]
    for group, name, spec in calls:
        if name in placed:
            continue
        own = addresses.get(name)
        wanted = own or (*(group.path or ()), _suggested_name(name, flat))
        if (key := (wanted, identity(spec))) not in known:
            parent = root.at(wanted[:-1])
            # A made-up name gives way to any that the file has.
            while (
                label := f"{wanted[-1]}_{numbers[wanted]}" if numbers[wanted] else wanted[-1]
            ) in parent.children:
                if own and label == own[-1] and not parent.children[label].is_layer:
                    break
                numbers[wanted] += 1
            known[key] = module = parent.at((label,))
            module.spec, module.is_layer, module.first = spec, True, group.position
        placed[name] = known[key]
    return placed


def _suggested_name(name: str, flat: Flat) -> str:
    spec = flat.program.root.children[name]
    for text in flat.layers[name].file_names.values() if name in flat.layers else ():
        if found := re.fullmatch(r".*\.([A-Za-z_]+)_(weight|bias)", text):
            return found[1]
    assert spec is not None
    return layer_name(spec.class_spec.name if spec.class_spec else spec.layer)


def tie_and_untie(groups: list[NodeGroup], placed: dict[str, Module], flat: Flat) -> None:
    """Exporters store equal weights once. Only those that were one parameter stay one tensor."""
    users: defaultdict[Any, list[tuple[NodeGroup, str, Any, Any]]] = defaultdict(list)
    for group, name, module in _each_layer(groups, placed):
        names = flat.layers[name].file_names if name in flat.layers else {}
        weights = [memory(item) for item in list(module.spec.parameters.values())[:1] if item is not None]
        for held in (module.spec.parameters, module.spec.buffers):
            for role, tensor in held.items():
                if tensor is None:
                    continue
                others = users[memory(tensor)]
                for other, text, shared, other_weights in others[:1] + others[-1:]:
                    if group.sources and other.sources:
                        tied = not group.sources.isdisjoint(other.sources)
                    else:
                        tied = text == names.get(role) and not is_uniform(tensor)
                    if tied and weights == other_weights:
                        held[role] = shared
                        break
                else:
                    held[role] = budget.copy(tensor) if others else tensor
                    others.append((group, names.get(role, ""), held[role], weights))
    _tie_transposed_tables(groups, placed, flat)


def _each_layer(
    groups: list[NodeGroup], placed: dict[str, Module]
) -> Iterator[tuple[NodeGroup, str, Module]]:
    first = {placed[name]: (group, name) for group in reversed(groups) for name in group.layers}
    return ((group, name, module) for module, (group, name) in reversed(first.items()))


def _tie_transposed_tables(groups: list[NodeGroup], placed: dict[str, Module], flat: Flat) -> None:
    """An output layer tied to the embedding is written as a transposed copy with no name of its own."""
    layers = [(name, module.spec) for _, name, module in _each_layer(groups, placed)]
    texts = Counter(flat.layers[name].file_names.get("weight") for name, _ in layers if name in flat.layers)
    tables = {
        t.shape: t for _, spec in layers[::-1] if spec.layer == "Embedding" for t in spec.tensors().values()
    }
    for name, spec in layers:
        weight = spec.parameters.get("weight") if spec.class_name == "Linear" else None
        if weight is None or (table := tables.get(weight.shape)) is None or table is weight or table.is_meta:
            continue
        text = flat.layers[name].file_names["weight"]
        if (
            (is_numbered(text) or texts[text] > 1)
            and weight[0].equal(table[0])
            and weight.equal(table)
            and not is_uniform(table)
        ):
            spec.parameters["weight"] = table


class Tensors:
    """Puts the flat root's own tensors in the modules that they belong to."""

    def __init__(self, root: Module, flat: Flat, groups: list[NodeGroup], named: bool) -> None:
        self._added = {name for group in groups if group.operator == "Add" for name in group.tensors}
        self._root, self._flat, self._named = root, flat, named
        self._all = flat.program.root.tensors()
        self._homes: dict[tuple[str, Module], str] = {}
        self._taken: dict[Module, set[str]] = {}
        self._numbers: Counter[Any] = Counter()
        self._equal: dict[Any, str] = {}
        self._first: dict[Any, str] = {}
        self._of_layers = {
            memory(tensor): (module, role)
            for module in root.walk()
            for role, tensor in module.spec.parameters.items()
            if tensor is not None
        }

    def home(self, name: str) -> Path | None:
        """The module that a tensor's name puts it in."""
        text = self._flat.file_names.get(name, "")
        path = split_path(text)[:-1]
        known = self._named and path and path[0] in self._root.children
        return path if known and "." in text and not is_numbered(text) else None

    def path(self, name: str, reader: Path) -> str:
        """The dotted path by which a module reads a tensor. The tree's names have to be settled."""
        tensor, home = self._all[name], self.home(name)
        learnt = name in self._flat.program.root.parameters
        if (owner := self._of_layers.get(memory(tensor))) and not is_uniform(tensor):
            return join(owner[0].path, owner[1])
        related = home is not None and all(a == b for a, b in zip(home, reader))
        module = self._root.at(reader if home is None or (not related and is_uniform(tensor)) else home)
        if not learnt and home is None and tensor.numel() <= _SMALL and not tensor.is_meta:
            # Each reader was given a copy. One for each module will do.
            text = self._flat.file_names.get(name, "")
            label = "" if is_numbered(text) else text
            key = module, label, tensor.dtype, tensor.shape, str(tensor.tolist())
            name = self._equal.setdefault(key, name)
        if (name, module) not in self._homes:
            again = memory(tensor) in self._first or memory(tensor) in self._of_layers
            has_other_name = self._first.setdefault(memory(tensor), name) != name
            needs_copy = learnt and again and (has_other_name or is_uniform(tensor))
            self._homes[name, module] = self._add(
                module, name, budget.copy(tensor) if needs_copy else tensor, learnt
            )
        return self._homes[name, module]

    def _role(self, name: str, tensor: torch.Tensor, learnt: bool) -> str:
        if learnt:
            return "bias" if name in self._added else "weight"
        # An empty one is there for its dtype and device, which follow `model.to()`.
        return "constant" if tensor.numel() else "template"

    def _add(self, module: Module, name: str, tensor: torch.Tensor, learnt: bool) -> str:
        text = self._flat.file_names.get(name, "")
        plain = self.home(name) is not None or (text.isidentifier() and not is_numbered(text))
        wanted = split_path(text)[-1] if plain else self._role(name, tensor, learnt)
        taken = self._taken.get(module) or self._taken.setdefault(module, module.reserved())
        taken.add(label := fresh_name(wanted, taken, max(self._numbers[module, wanted], 1)))
        self._numbers[module, wanted] += 1
        source = self._flat.program.root
        if learnt:
            module.spec.parameters[label] = tensor
            return join(module.path, label)
        module.spec.buffers[label] = tensor
        # What the exporter computed was never in the model's `state_dict`.
        if name in source.non_persistent or name in source.constants or re.fullmatch(r"val_\d+", text):
            module.spec.non_persistent.add(label)
        return join(module.path, label)
