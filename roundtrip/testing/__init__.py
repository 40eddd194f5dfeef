"""Checks that a model or a file survives the round trip, and Hypothesis strategies that make both.

Both need onnxruntime. The strategies also need `pip install onnx-roundtrip[testing]`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from roundtrip.testing.assertions import assert_imports, assert_roundtrip
from roundtrip.testing.cases import Case, GraphCase, Layer

if TYPE_CHECKING:
    from roundtrip.testing.graph_strategies import graphs
    from roundtrip.testing.model_strategies import models, opsets

__all__ = ["Case", "GraphCase", "Layer", "assert_imports", "assert_roundtrip", "graphs", "models", "opsets"]

_STRATEGIES = {"graphs": "graph_strategies", "models": "model_strategies", "opsets": "model_strategies"}


def __getattr__(name: str) -> Any:
    if name not in _STRATEGIES:
        raise AttributeError(f"module 'roundtrip.testing' has no attribute {name!r}")
    return getattr(import_module(f"roundtrip.testing.{_STRATEGIES[name]}"), name)
