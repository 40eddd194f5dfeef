"""The functions that generated code calls beside torch's own. Each is saved as one call."""

from roundtrip.nn.checks import require
from roundtrip.nn.control import cond, loop, scan
from roundtrip.nn.opaque import opaque_op
from roundtrip.nn.operators import onnx_op
from roundtrip.nn.packed import as_packed
from roundtrip.nn.softmax import precise_log_softmax

__all__ = ["as_packed", "cond", "loop", "onnx_op", "opaque_op", "precise_log_softmax", "require", "scan"]
