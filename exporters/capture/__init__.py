"""From a torch module to its Program and its tape, without running a kernel. The model is left as it was."""

from roundtrip.exporters.capture import (  # noqa: F401 - they extend the tracer
    control,
    detection,
    devices,
    gradients,
    layers,
    opaque,
    operators,
    transformer,
)
from roundtrip.exporters.capture.capturing import Captured, capture

__all__ = ["Captured", "capture"]
