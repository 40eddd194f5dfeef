"""From a torch module to its Program and its tape, without running a kernel. The model is left as it was."""

from roundtrip.tracer.calls import capture_calls
from roundtrip.tracer.capture import Captured, capture
from roundtrip.tracer.patches import (  # noqa: F401 - importing registers them
    autograd_functions,
    control_flow,
    decoder_masks,
    devices,
    einx_calls,
    experts,
    fake_quantisation,
    gradients,
    layers,
    legacy_tensors,
    numpy_calls,
    onnx_op,
    opaque_op,
    python_draws,
    selected_indices,
    sizes_in_tensors,
    strides,
    torchvision_detection,
    transformer_encoder,
    vmap,
)

__all__ = ["Captured", "capture", "capture_calls"]
