"""Reading and writing ONNX files. Weights go between the file and tensors, never through protobuf."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from roundtrip.onnx.io.sources import Source

if TYPE_CHECKING:
    from roundtrip.onnx.io.reader import OnnxFile, read
    from roundtrip.onnx.io.writer import Destination, assemble, write

__all__ = ["Destination", "OnnxFile", "Source", "assemble", "read", "write"]


def __getattr__(name: str) -> Any:
    """These names load on first use, so that `skeleton` can be imported without torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(
        import_module(f"{__name__}.{'reader' if name in ('OnnxFile', 'read') else 'writer'}"), name
    )
