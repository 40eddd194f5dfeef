"""Putting a file's weights into a model of the user's own class."""

from roundtrip.transplanting.loading import load_weights

__all__ = ["load_weights"]
