"""The record: what our files hold beside their nodes, so that the model comes back identical.

`docs/format.md` specifies it.
"""

from roundtrip.record.packing import UnusableRecord
from roundtrip.record.reading import has_record, restore, user_metadata
from roundtrip.record.writing import add_record

__all__ = ["UnusableRecord", "add_record", "has_record", "restore", "user_metadata"]
