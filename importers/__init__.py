"""From any ONNX graph to a Program: prepare it, recognise layers, translate, build the hierarchy, fuse."""
