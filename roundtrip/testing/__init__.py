"""Hypothesis strategies for models and ONNX graphs, and the checks that they have to pass."""

from roundtrip.testing.assertions import assert_roundtrip

__all__ = ["assert_roundtrip"]
