"""The sliding windows of Longformer and LED in transformers."""

import sys
from typing import Any

import torch

from roundtrip.tracer.run import EXTRA_PATCHES
from roundtrip.tracer.tracer import Tracer
from roundtrip.tracer.undo import override, redirect

_LAYERS = {
    "transformers.models.longformer.modeling_longformer": "LongformerSelfAttention",
    "transformers.models.led.modeling_led": "LEDEncoderSelfAttention",
}


def _overlapping_chunks(states: torch.Tensor, overlap: int, *_: Any, **__: Any) -> torch.Tensor:
    """The view that the library makes by computing with strides, which would specialise every axis."""
    return states.unfold(1, 2 * overlap, overlap).transpose(2, 3)


def _without_strides(tracer: Tracer) -> None:
    for module, name in _LAYERS.items():
        layer: Any = getattr(sys.modules.get(module), name, None)
        if hasattr(layer, "_chunk"):
            redirect(layer, "_chunk", _overlapping_chunks)
            override(layer, "_chunk", staticmethod(layer._chunk))


EXTRA_PATCHES.append(_without_strides)
