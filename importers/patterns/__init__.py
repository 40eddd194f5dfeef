"""Patterns that turn an operator, or a formula spelt out in several, into a stock layer or one torch call."""

from roundtrip.importers.patterns import (
    activations,
    attention,
    convolutions,
    keras_norms,
    linear,
    norms,
    pooling,
    recurrent,
)
from roundtrip.importers.patterns.registry import PATTERNS

__all__ = [
    "PATTERNS",
    "activations",
    "attention",
    "convolutions",
    "keras_norms",
    "linear",
    "norms",
    "pooling",
    "recurrent",
]
