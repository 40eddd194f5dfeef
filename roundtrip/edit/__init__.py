"""Changes to a model's structure, each in one call.

Every edit names modules by their dotted paths, changes the model in place and returns an `Account`.
It happens in full or not at all: a refusal is an `EditError`, and leaves the model as it was. With
`dry_run=True`, so does success. A model that was not loaded needs `example=` for its first edit.
"""

from roundtrip.edit.account import Account
from roundtrip.edit.binding import bind
from roundtrip.edit.blocks import insert, replace
from roundtrip.edit.cutting import cut, tap
from roundtrip.edit.dropping import drop
from roundtrip.edit.ends import append, prepend
from roundtrip.edit.freezing import freeze, unfreeze
from roundtrip.edit.fusing import fuse, unfuse
from roundtrip.edit.heads import replace_head
from roundtrip.edit.resizing import prune, resize
from roundtrip.edit.shapes import set_shapes

__all__ = [
    "Account",
    "append",
    "bind",
    "cut",
    "drop",
    "freeze",
    "fuse",
    "insert",
    "prepend",
    "prune",
    "replace",
    "replace_head",
    "resize",
    "set_shapes",
    "tap",
    "unfreeze",
    "unfuse",
]
