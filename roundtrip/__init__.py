"""PyTorch models to ONNX and back: identical, editable and trainable."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from roundtrip.errors import RoundtripError, RoundtripWarning

if TYPE_CHECKING:
    from roundtrip import edit, nn, testing
    from roundtrip.comparing import compare
    from roundtrip.exporters.lower.registry import exports
    from roundtrip.importers.registry import imports
    from roundtrip.interfacing import interface
    from roundtrip.loading import load
    from roundtrip.pictures import picture
    from roundtrip.publishing import to_source
    from roundtrip.saving import save, to_onnx
    from roundtrip.sharding import load_shards
    from roundtrip.summarising import summary
    from roundtrip.tracing import trace
    from roundtrip.transplanting import load_weights
    from roundtrip.verifying import verify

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

# In a checkout, importers/ and exporters/ stand beside this folder; installed, they are inside it.
if not (Path(__file__).parent / "importers").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

# Names load on first use, so that the command line answers --help without importing torch.
_HOMES = {
    "compare": "comparing",
    "exports": "exporters.lower.registry",
    "imports": "importers.registry",
    "interface": "interfacing",
    "load": "loading",
    "load_shards": "sharding",
    "load_weights": "transplanting",
    "picture": "pictures",
    "save": "saving",
    "summary": "summarising",
    "to_onnx": "saving",
    "to_source": "publishing",
    "trace": "tracing",
    "verify": "verifying",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"roundtrip.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"roundtrip.{name}")
    raise AttributeError(f"module 'roundtrip' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
