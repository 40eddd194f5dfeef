"""From a torch module to its Program and its tape, without running a kernel or changing the model."""

from roundtrip.exporters.capture import control, detection, layers, operators  # noqa: F401 - they extend the tracer
from roundtrip.exporters.capture.capturing import Captured, capture

__all__ = ["Captured", "capture"]
