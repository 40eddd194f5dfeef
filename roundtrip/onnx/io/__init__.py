"""Reading and writing ONNX files. Weights go between the file and tensors, never through protobuf."""

from roundtrip.onnx.io.reader import OnnxFile, read
from roundtrip.onnx.io.sources import Source
from roundtrip.onnx.io.writer import Destination, assemble, write

__all__ = ["Destination", "OnnxFile", "Source", "assemble", "read", "write"]
