"""ONNX for both directions: files, the graph with its schemas and inference, and the record."""
