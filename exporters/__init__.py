"""From a torch module to ONNX: `capture` records what `forward` does, and `lower` writes it as nodes."""
