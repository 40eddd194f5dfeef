"""A picture's boxes before they are laid out, and the labels on them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from roundtrip.ir.program import ModuleSpec

Kind = Literal["module", "weighted", "layer", "operation", "value", "port"]
# Settings that say most about a layer: its widths, then others with the word that introduces each.
_WIDTHS = (
    ("in_features", "out_features"),
    ("in_channels", "out_channels"),
    ("num_embeddings", "embedding_dim"),
    ("input_size", "hidden_size"),
)
_NOTABLE = {"stride": "stride", "dilation": "dilation", "groups": "groups", "num_heads": "heads"}
_MOST_OPERATIONS = 6
_TIMES = "\N{MULTIPLICATION SIGN}"


@dataclass(eq=False)
class Box:
    """A module that is opened up, a layer with or without weights, some tensor operations, a named input or
    output, or the port through which a module's data enters or leaves."""

    kind: Kind
    name: str = ""
    title: str = ""
    detail: str = ""
    # The activation of a fused layer.
    activation: str = ""
    repeats: int = 1
    tooltip: str = ""
    # The boxes whose results this one reads. They come before it in their parent's `inside`.
    sources: list[Box] = field(default_factory=list)
    inside: list[Box] = field(default_factory=list)


def title_of(spec: ModuleSpec) -> str:
    settings = spec.settings
    words = [spec.class_name]
    words += [f"{settings[a]}→{settings[b]}" for a, b in _WIDTHS if a in settings and b in settings]
    if kernel := settings.get("kernel_size"):
        words.append(_size(kernel) if _TIMES in _size(kernel) else f"kernel {_size(kernel)}")
    for name, word in _NOTABLE.items():
        value = settings.get(name)
        if isinstance(value, tuple | list) and len(set(value)) == 1:
            value = value[0]
        if value not in (None, 1):
            words.append(f"{word} {_size(value)}")
    return " ".join(words)


def _size(value: Any) -> str:
    return _TIMES.join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def operation_name(target: str) -> str:
    """`add` for `operator.add`, `Tensor.add_`, `Tensor.__radd__` and the like."""
    name = target.rpartition(".")[2]
    bare = name.strip("_")
    if name.startswith("__") and bare[1:] in ("add", "sub", "mul", "truediv", "matmul", "pow"):
        bare = bare[1:]
    return {"truediv": "div", "scaled_dot_product_attention": "attention"}.get(bare, bare)


def operations_title(names: list[str]) -> str:
    """The last ones, which say most about the result."""
    distinct = list(dict.fromkeys(names))
    return ", ".join(["…"] * (len(distinct) > _MOST_OPERATIONS) + distinct[-_MOST_OPERATIONS:])
