"""From any ONNX graph to a Program: prepare, recognise, translate, nest, fuse."""
