"""From a tape to ONNX. `pipeline.lower` runs the `rules` through the engine in `lower`."""
