"""The layers and functions that loaded models use beside torch's own."""

from roundtrip.nn.frozen import Config
from roundtrip.nn.fused import Fused
from roundtrip.nn.outputs import Output

__all__ = ["Config", "Fused", "Output"]
