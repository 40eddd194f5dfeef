"""The record: what our files hold beside their nodes, so that the model comes back identical.

`docs/format.md` specifies it.
"""

from roundtrip.onnx.record.compression import UnusableRecord
from roundtrip.onnx.record.reader import has_record, restore
from roundtrip.onnx.record.writer import add_record

__all__ = ["UnusableRecord", "add_record", "has_record", "restore"]
