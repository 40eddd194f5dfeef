"""Changes to a model's structure, each in one call.

Every edit names modules by their dotted paths, changes the model in place and returns an `Account`.
It happens in full or not at all: a refusal is an `EditError`, and leaves the model as it was. With
`dry_run=True`, so does success. A model that was not loaded needs `example=` for its first edit.
"""

from roundtrip.edit.bind import bind
from roundtrip.edit.core.account import Account
from roundtrip.edit.cut_and_tap import cut, tap
from roundtrip.edit.drop import drop
from roundtrip.edit.freeze import freeze, unfreeze
from roundtrip.edit.fuse import fuse, unfuse
from roundtrip.edit.insert_and_replace import insert, replace
from roundtrip.edit.norms import fold_norms, restore_norms
from roundtrip.edit.prepend_and_append import append, prepend
from roundtrip.edit.replace_head import replace_head
from roundtrip.edit.resize_and_prune import prune, resize
from roundtrip.edit.set_shapes import set_shapes

__all__ = [
    "Account",
    "append",
    "bind",
    "cut",
    "drop",
    "fold_norms",
    "freeze",
    "fuse",
    "insert",
    "prepend",
    "prune",
    "replace",
    "replace_head",
    "resize",
    "restore_norms",
    "set_shapes",
    "tap",
    "unfreeze",
    "unfuse",
]
