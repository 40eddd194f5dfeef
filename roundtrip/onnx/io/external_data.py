"""The external data files in a model's folder: which model uses each, and which may be replaced."""

import mmap
import os
import re
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from google.protobuf.message import DecodeError
from onnx import ModelProto

from roundtrip.errors import FileError
from roundtrip.onnx.io import wire_format

# Our data files start with this, which tells them from those of other tools whatever they are called.
SIGNATURE = b"roundtrip external data\n"
_UNREADABLE = OSError, ValueError, DecodeError, RecursionError


def checksum_name(model: Path, checksum: int) -> str:
    """Other data gets another name, so this never takes the place of data that the old model needs."""
    return f"{model.name}.{checksum:08x}.data"


def check_name(name: str, model: Path) -> None:
    """Refuse a name that the user chose, unless the data can go there without harm."""
    # Windows' rules cover both kinds of separator, and drives.
    has_folder = PureWindowsPath(name).name != name
    if has_folder or name in ("", "..", wire_format.SAME_FILE) or not name.isprintable():
        raise FileError(
            f"`external_data` has to be a file's name with no folder, such as '{model.name}_data'."
        )
    path = model.with_name(name)
    if name.casefold() == model.name.casefold():
        raise FileError(f"its external data needs a name of its own, such as '{model.name}_data'.")
    if not os.path.lexists(path):
        return
    if other := next((other for other in _neighbours(model) if name in used_by(other)), None):
        raise FileError(f"{name!r} holds the weights of {other.name!r}. Choose another name for the data.")
    if name not in used_by(model) and not _is_ours(name, model):
        raise FileError(f"{name!r} exists, and is not this model's data. Choose another name, or delete it.")


def used_by(model: Path) -> set[str]:
    """The data files of the model at this path. Empty if there is no model."""
    with suppress(*_UNREADABLE):
        return _locations(model)
    return set()


def remove_unused(names: set[str], model: Path) -> None:
    """Whichever model is at the path now keeps its data, and so does a copy of one beside it."""
    with suppress(*_UNREADABLE):
        unused = names and {name for name in names - _locations(model) if _is_ours(name, model)}
        for other in _neighbours(model) if unused else ():
            unused -= used_by(other)
        for name in unused:
            model.with_name(name).unlink()


def _is_ours(name: str, model: Path) -> bool:
    path = model.parent / name
    if path.name != name or not path.is_file():
        return False
    if re.fullmatch(re.escape(model.name) + r"\.[0-9a-f]{8}\.data", name):
        return True
    with path.open("rb") as file:
        return file.read(len(SIGNATURE)) == SIGNATURE


def _neighbours(model: Path) -> list[Path]:
    """The files that may be other models. A link to this one is not."""
    others = (path for path in model.parent.iterdir() if path.suffix not in (".data", ".partial"))
    return [path for path in others if path != model and os.path.realpath(path) != str(model)]


def _locations(model: Path) -> set[str]:
    if not model.is_file():
        return set()
    with model.open("rb") as file:
        if file.read(1) != wire_format.FIRST_BYTE:
            return set()
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            initializers = ModelProto.FromString(wire_format.skim(data)).graph.initializer
    entries = (entry for tensor in initializers for entry in tensor.external_data)
    names = {os.path.normpath(os.fsdecode(entry.value)) for entry in entries if entry.key == "location"}
    return names - {wire_format.SAME_FILE}
