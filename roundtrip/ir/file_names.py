"""A file's own names for the tensors and nodes of the model that was loaded from it.

The calls are listed without the tree of modules, so that the list outlives fusing, and fits both modes.
A call is matched to a step of a tape by what it calls and by where its arguments came from.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from roundtrip.ir.program import ModuleSpec

# A label, the tensors that are read, and those that are made. The first has the model's inputs as results.
Listed = tuple[str, tuple[Hashable, ...], tuple[Hashable, ...]]
# What torch calls for Python's operators, with a number on either side.
_SPELLINGS = {f"r{name}": name for name in ("add", "sub", "mul", "div", "pow", "floordiv", "matmul")}
_SPELLINGS |= {"truediv": "div", "rtruediv": "div", "mod": "remainder", "rmod": "remainder"}
_SPELLINGS |= {"gt": "lt", "ge": "le"}


@dataclass(frozen=True, eq=False, slots=True)
class FileNames:
    calls: list[Listed]
    tensors: dict[str, Hashable]
    # For each node, the names of its first input that is not a constant, and of its first output.
    nodes: dict[str, tuple[str, str]]

    def __deepcopy__(self, memo: Any) -> FileNames:
        return self

    def tensors_in(self, calls: Iterable[Listed]) -> dict[str, Any]:
        """By name, the results of these calls that are the same tensors."""
        keys: dict[Any, int] = {}
        (ours, counts), (theirs, other_counts) = _identify(self.calls, keys), _identify(calls, keys)
        # Alike calls on the same tensors are told apart by their order, if there are as many.
        found = {key: item for item, key in theirs.items() if counts[key[0]] == other_counts[key[0]]}
        return {name: found[ours[item]] for name, item in self.tensors.items() if ours.get(item) in found}


def function_label(name: str) -> str:
    """The same for `F.leaky_relu`, `Tensor.leaky_relu_` and the layer `LeakyReLU`."""
    label = name.rpartition(".")[2].replace("_", "").lower()
    return _SPELLINGS.get(label, label)


def layer_labels(root: ModuleSpec) -> dict[ModuleSpec, str]:
    """Each module's path, with the lengths of the lists on it: an index means nothing once that changes."""
    labels = {root: "."}
    for _, spec in root.walk():
        for name, child in spec.children.items():
            if child is not None:
                step = f"{name}/{len(spec.children)}" if name.isdigit() else name
                labels.setdefault(child, f"{labels[spec]}{step}.")
    return labels


def is_layer_label(label: str) -> bool:
    return label.startswith(".")


def _identify(calls: Iterable[Listed], keys: dict[Any, int]) -> tuple[dict[Any, Any], Counter[int]]:
    """For each result: a number for its call, how many alike calls came before, and its position."""
    found: dict[Hashable, tuple[int, int, int]] = {}
    counts: Counter[int] = Counter()
    for label, reads, results in calls:
        # A layer is known by its path alone, so that a difference before it does not spread.
        sources = () if is_layer_label(label) else sorted(found[item] for item in reads if item in found)
        key = keys.setdefault((label, *sources), len(keys))
        for position, item in enumerate(results):
            found[item] = key, counts[key], position
        counts[key] += 1
    return found, counts
