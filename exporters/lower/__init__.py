"""From a tape of torch calls to an ONNX graph."""

from roundtrip.exporters.lower.model import DEFAULT_OPSET, lower
from roundtrip.exporters.lower.serialise import Lowered

__all__ = ["DEFAULT_OPSET", "Lowered", "lower"]
