"""The ONNX form of each torch call, by family. Importing a family registers its rules."""

from roundtrip.exporters.rules import (  # noqa: F401
    activations,
    adaptive_pooling,
    attention,
    distances,
    embedding,
    linear,
    losses,
    normalization,
    packing,
    padding,
    patches,
    pooling,
    recurrent,
    resizing,
    sampling,
    vision,
)
