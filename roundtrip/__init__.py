"""PyTorch models to ONNX and back: identical, editable and trainable."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, Any

from roundtrip.errors import RoundtripError, RoundtripWarning
from roundtrip.providers import PROVIDERS

if TYPE_CHECKING:
    from roundtrip import edit, nn, testing
    from roundtrip.api.compare import compare
    from roundtrip.api.interface import interface
    from roundtrip.api.load import load
    from roundtrip.api.load_shards import load_shards
    from roundtrip.api.load_weights import load_weights
    from roundtrip.api.picture import picture
    from roundtrip.api.save import save, to_onnx
    from roundtrip.api.summary import summary
    from roundtrip.api.to_source import to_source
    from roundtrip.api.trace import trace
    from roundtrip.api.verify import verify
    from roundtrip.exporters.pipeline import exports
    from roundtrip.importers.binding import imports

__version__ = "0.2.0"
__all__ = [
    "RoundtripError",
    "RoundtripWarning",
    "compare",
    "edit",
    "exports",
    "imports",
    "interface",
    "load",
    "load_shards",
    "load_weights",
    "nn",
    "picture",
    "save",
    "summary",
    "testing",
    "to_onnx",
    "to_source",
    "trace",
    "verify",
]

# Names load on first use, so that the command line answers --help without importing torch.
_HOMES = {
    "exports": "exporters.pipeline",
    "imports": "importers.binding",
    "to_onnx": "api.save",
}
_SUBPACKAGES = ("edit", "nn", "testing")

PROVIDERS["bind_rule"] = "roundtrip.importers.binding:bind"
PROVIDERS["keys_if_regrouped"] = "roundtrip.codegen.describe:keys_if_regrouped"


class _CheckoutFinder:
    """In a checkout, importers/ and exporters/ stand beside this folder. Installed, they are inside it."""

    @staticmethod
    def find_spec(name: str, *_: Any) -> ModuleSpec | None:
        is_beside = name in ("roundtrip.importers", "roundtrip.exporters")
        return PathFinder.find_spec(name, [str(Path(__file__).parent.parent)]) if is_beside else None


if not (Path(__file__).parent / "importers").is_dir():
    # First, since an editable install of another checkout has a finder for the same names.
    sys.meta_path.insert(0, _CheckoutFinder)


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"roundtrip.{name}")
    if name in __all__:
        return getattr(import_module(f"roundtrip.{_HOMES.get(name, f'api.{name}')}"), name)
    raise AttributeError(f"module 'roundtrip' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
