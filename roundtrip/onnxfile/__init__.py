"""Reading and writing ONNX files. Weights go between the file and tensors, never through protobuf."""

from roundtrip.onnxfile.reading import OnnxFile, read
from roundtrip.onnxfile.sources import Source
from roundtrip.onnxfile.writing import Destination, assemble, write

__all__ = ["Destination", "OnnxFile", "Source", "assemble", "read", "write"]
