"""ONNX's protobuf classes, without the half second that `import onnx` spends on numpy and ml_dtypes."""

import runpy
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

__all__ = ["ModelProto", "TensorProto"]

_package = None if "onnx" in sys.modules else find_spec("onnx")
_generated = _package and _package.origin and Path(_package.origin).with_name("onnx_ml_pb2.py")

if TYPE_CHECKING or not (_generated and _generated.is_file()):
    from onnx import ModelProto, TensorProto
else:
    # Protobuf keeps one class for each message, so a later `import onnx` gets these same ones.
    ModelProto, TensorProto = map(runpy.run_path(str(_generated)).get, __all__)
