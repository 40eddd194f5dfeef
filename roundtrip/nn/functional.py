"""The functions that generated code calls beside torch's own. Each is saved as one call."""

from roundtrip.nn.checks import require

__all__ = ["require"]
