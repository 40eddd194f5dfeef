"""What a file is, when it is not an ONNX model."""

import re

from roundtrip import limits
from roundtrip.onnx.io.wire_format import FIRST_BYTE, Truncated

HEAD_BYTES = 512
TOO_DEEP = f"its graphs or functions are nested more than {limits.MAX_NESTING} deep, which is the limit."

_TORCH = "Build the model in torch, load these weights into it, and pass it to roundtrip.save."
_ORIGINAL = "Use the .onnx file that it was made from, or convert it to ONNX."
_SIGNATURES = {
    rb"version https://git-lfs": "a Git LFS pointer, not the model itself. Run `git lfs pull`.",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)": (
        "an HTML or XML page, probably from a download that went wrong. Download the raw file."
    ),
    rb"PK\x03\x04.*(data\.pkl|/data/|\.pt2|archive_format)|\x80\x02\x8a\nl\xfc\x9cF": (
        f"a torch checkpoint, not ONNX. {_TORCH}"
    ),
    rb"\x80[\x02-\x05]": "a Python pickle, not ONNX. Pickles are never opened.",
    rb'.{4}\0{4}\{\s*"': f"a safetensors file, which has weights but no graph. {_TORCH}",
    rb"PK\x03\x04|\x1f\x8b|\xfd7zXZ|BZh\d|\x28\xb5\x2f\xfd|.{257}ustar": "an archive. Unpack it first.",
    rb".{4}ORTM": f"in onnxruntime's own .ort format. {_ORIGINAL}",
    rb".{4}TFL3": f"a TensorFlow Lite model. {_ORIGINAL}",
    rb"GGUF": f"a GGUF model. {_ORIGINAL}",
    rb"\x89HDF": f"an HDF5 file, such as a Keras model. {_ORIGINAL}",
    rb"\x93NUMPY": "a NumPy array, not a model.",
    rb"[\t\n\r -~]{8,}\Z": (
        "text, not a binary ONNX model. If it is ONNX as text or JSON, pass what onnx.load makes of it."
    ),
}


def diagnose(head: bytes, error: Exception | None) -> str:
    """Why a file that starts with `head` did not parse, or has no graph."""
    for signature, kind in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return f"it is {kind}"
    if not head.startswith(FIRST_BYTE):
        return "it is not an ONNX model."
    if error is None:
        return "it has no graph. It is truncated, or is not an ONNX model."
    state = "truncated" if isinstance(error, Truncated) else "damaged, or is not an ONNX model"
    reason = str(error).rpartition("ModelProto': ")[2]
    return f"it is {state} ({reason}). Download or copy it again."
