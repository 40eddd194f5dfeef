"""The words on a picture's boxes."""

from typing import Any

from roundtrip.ir.program import ModuleSpec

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


def kind_of(spec: ModuleSpec) -> str:
    return spec.class_spec.name if spec.class_spec else spec.layer


def title_of(spec: ModuleSpec) -> str:
    settings = spec.settings
    words = [kind_of(spec)]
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
