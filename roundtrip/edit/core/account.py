"""`Account`: the report of what an edit changed."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from roundtrip.edit.core.refusals import listed
from roundtrip.edit.core.snapshot import Snapshot, shapes_by_key, trainable
from roundtrip.ir.graph import Tree, leaves
from roundtrip.ir.interface import interface_of
from roundtrip.ir.layers import MODULE_STATE
from roundtrip.ir.program import Interface, TensorSpec, join

_SHOWN = 10
_DESCRIBING = {"inputs": "imgsz|size|shape|resolution|mean|std", "outputs": "label|class|names|character"}


@dataclass(repr=False)
class Account:
    """What an edit changed, or with `dry_run=True` would change. Printing it shows the first changes.

    >>> model = nn.Sequential(nn.Linear(4, 2))
    >>> account = roundtrip.edit.replace_head(model, 5, example=torch.randn(3, 4))
    >>> account.changes
    ['0: out_features 2 -> 5']
    """

    request: str
    dry_run: bool = False
    # A line for each module or tensor.
    changes: list[str] = field(default_factory=list)
    # Lines on the whole model: its inputs, outputs and size.
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        more = [f"... and {len(self.changes) - _SHOWN} more"] if len(self.changes) > _SHOWN else []
        lines = [*self.changes[:_SHOWN], *more, *self.notes] or ["nothing to change"]
        return "\n  ".join([f"{self.request}{' (dry run)' if self.dry_run else ''}:", *lines])

    def fill(self, before: Snapshot, model: nn.Module) -> None:
        paths = {module: path for path, module in model.named_modules()}
        self.changes += _changes(before, paths)
        if before.interface and (now := interface_of(model)):
            self.notes += _signature(before.interface, now)
        trains = trainable(paths)
        sizes = [sum(parameter.numel() for parameter in side) for side in (before.trains, trains)]
        trained = [sum(p.numel() for p, flag in side.items() if flag) for side in (before.trains, trains)]
        if sizes[0] != sizes[1]:
            self.notes.append("parameters: {:,} -> {:,}".format(*sizes))
        if trained != sizes and trained[0] != trained[1]:
            self.notes.append("trainable: {:,} -> {:,}".format(*trained))
        optimiser = ["an optimiser's parameters"] if before.trains.keys() != trains.keys() else []
        if stale := [*optimiser, *_stale(before, model, paths)]:
            self.notes.append(f"stale: {'; '.join(stale)}")


def _stale(before: Snapshot, model: nn.Module, kept: Container[nn.Module]) -> Iterator[str]:
    """What was made for the old model, and no longer fits."""
    if before.shapes != shapes_by_key(model):
        yield "an earlier state_dict"
    if before.interface and (now := interface_of(model)) and (keys := _stale_keys(before.interface, now)):
        yield f"perhaps the metadata under {listed(keys)}"
    if hooked := [path for m, path in before.paths.items() if m not in kept and m._forward_hooks]:
        yield f"the hooks on {listed(hooked)}"


def _stale_keys(before: Interface, now: Interface) -> list[str]:
    """Unchanged metadata keys that seem to describe an input or output that has changed."""

    def tensors(side: Tree) -> set[Any]:
        return {(spec.dtype, *_fixed_sizes(spec)[1:]) for spec in leaves(side, TensorSpec)}

    changed = [
        words
        for kind, words in _DESCRIBING.items()
        if tensors(getattr(before, kind)) - tensors(getattr(now, kind))
    ]
    same = [key for key, text in now.metadata.items() if before.metadata.get(key) == text]
    return [key for key in same if any(re.search(words, key.lower()) for words in changed)]


def _changes(before: Snapshot, now: dict[nn.Module, str]) -> Iterator[str]:
    for verb, paths, others in (("removed", before.paths, now), ("added", now, before.paths)):
        gone = {path: module for module, path in paths.items() if module not in others}
        for path, module in gone.items():
            if path.rpartition(".")[0] not in gone:
                yield f"{path}: {verb} {type(module).__name__}({module.extra_repr()})"
    for module, path in now.items():
        if (state := before.states.get(module)) is None:
            continue
        found = [
            f"{name} {old} -> {new}"
            for name, old in state.attributes.items()
            if (new := vars(module).get(name)) is not old
            and type(old) in (int, bool, tuple)
            and name not in MODULE_STATE
            and not name.startswith("_")
            and new != old
        ]
        tensors = state.contents["_parameters"] | state.contents["_buffers"]
        for name, old in () if found else tensors.items():
            if (tensor := getattr(module, name, None)) is not old:
                yield f"{join(path, name)}: {_tensor_change(old, tensor)}"
        found += ["forward rewritten"] if type(module) is not state.cls else []
        if found:
            yield f"{path or '(root)'}: {', '.join(found)}"


def _tensor_change(old: Any, new: Any) -> str:
    if old is None or new is None:
        return "added" if old is None else "removed"
    return "replaced" if old.shape == new.shape else f"{tuple(old.shape)} -> {tuple(new.shape)}"


def _signature(before: Interface, now: Interface) -> Iterator[str]:
    for kind in ("inputs", "outputs"):
        old, new = (leaves(getattr(side, kind), TensorSpec) for side in (before, now))
        if len(old) != len(new) or any(map(_differs, old, new)):
            yield f"{kind}: {', '.join(f'{spec.name} {spec.shape}' for spec in new)}"


def _differs(old: TensorSpec, new: TensorSpec) -> bool:
    return old.name != new.name or _fixed_sizes(old) != _fixed_sizes(new)


def _fixed_sizes(spec: TensorSpec) -> list[int | None]:
    return [dim if type(dim) is int else None for dim in spec.shape or ()]
