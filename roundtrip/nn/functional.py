"""The functions that generated code calls beside torch's own. Each is saved as one call."""

from roundtrip.nn.checks import require
from roundtrip.nn.control import cond, loop, scan
from roundtrip.nn.operators import onnx_op

__all__ = ["cond", "loop", "onnx_op", "require", "scan"]
