"""Opening whatever holds a model, and finding the external data beside it."""

import io
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NoReturn

from google.protobuf.message import EncodeError

from roundtrip.errors import FileError
from roundtrip.onnx.io import hub, wire_format
from roundtrip.onnx.io.storage import DataFile, InMemory, OpenFile, check_unchanged
from roundtrip.onnx.messages import ModelProto

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | ModelProto


def _no_folder(location: str) -> NoReturn:
    raise FileError(f"its weights are in {location!r}, and it has no folder to look in. Load it by its path.")


@dataclass
class Opened:
    storage: InMemory | OpenFile
    path: Path | None = None
    find_data: Callable[[str], DataFile] = _no_folder


def describe(source: object) -> str:
    """What to call a source or a destination in messages."""
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    return repr(os.fspath(name)) if isinstance(name, str | os.PathLike) else "the model"


@contextmanager
def blaming(action: str) -> Iterator[None]:
    """Turn whatever goes wrong with a file into a `FileError` that starts with "cannot <action>"."""
    try:
        yield
    except FileError as error:
        raise FileError(f"cannot {action}: {error}") from error.__cause__
    # Python reports closed files and impossible paths as ValueError, and cut archives as EOFError.
    except (OSError, ValueError, EOFError, EncodeError) as error:
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise FileError(f"cannot {action}: {reason}.") from error


def open_source(source: Source, stack: ExitStack) -> Opened:
    """What has to be closed afterwards is left on `stack`."""
    if isinstance(source, ModelProto):
        return Opened(InMemory(b"".join(_serialise(source))))
    if isinstance(source, bytes | bytearray | memoryview):
        return Opened(InMemory(bytes(source)))
    if isinstance(source, str) and source.startswith(hub.SCHEME):
        remote = hub.HubFile.parse(source)
        path = remote.fetch()
        fetched = _open_stream(stack.enter_context(path.open("rb")), stack)
        return Opened(fetched, path, lambda location: _data_file(remote.fetch_beside(location)))
    if isinstance(source, str | os.PathLike):
        if "://" in os.fspath(source) and not os.path.exists(source):
            address = hub.address_of(os.fspath(source))
            advice = f"Write it as {address}." if address else "Download it first."
            raise FileError(f"only hf://owner/repo/file.onnx addresses are fetched. {advice}")
        source = stack.enter_context(open(source, "rb"))  # noqa: SIM115
    if not hasattr(source, "read"):
        kind = type(source).__name__
        raise FileError(f"it is of type {kind}. Pass a path, bytes, a binary file or an onnx.ModelProto.")
    if isinstance(source, io.IOBase) and (isinstance(source, io.TextIOBase) or not source.readable()):
        raise FileError('it is not open for reading bytes. Open it with mode "rb".')
    storage, name = _open_stream(source, stack), getattr(source, "name", None)
    if not (isinstance(name, str | os.PathLike) and os.path.isfile(name)):
        return Opened(storage)
    path = Path(name).absolute()
    status = os.fstat(source.fileno()) if isinstance(storage, OpenFile) and storage.file is source else None

    def find_data(location: str) -> DataFile:
        try:
            return _data_file(_find_beside(path, location))
        finally:
            # A save replaces the model before its data, so the data is right if the model is still there.
            if status is not None:
                check_unchanged(path, status, path.stat())

    return Opened(storage, path, find_data)


def _data_file(path: Path) -> DataFile:
    return DataFile(path, path.stat())


def _open_stream(stream: IO[bytes], stack: ExitStack) -> InMemory | OpenFile:
    if isinstance(stream, io.BytesIO):
        return InMemory(stream.read())
    # Other streams can have a descriptor too, but of other bytes: a gzip file's are compressed.
    is_plain = isinstance(getattr(stream, "raw", stream), io.FileIO)
    if not (is_plain and stat.S_ISREG(os.fstat(stream.fileno()).st_mode) and stream.tell() == 0):
        spool = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(stream, spool)
        spool.flush()
        stream = spool
    return OpenFile(stream, os.fstat(stream.fileno()).st_size)


def _serialise(model: ModelProto) -> Iterator[bytes]:
    """One initializer at a time, since protobuf cannot serialise more than 2 GB at once."""

    def fields_but(message: Any, name: str) -> dict[str, Any]:
        return {field.name: value for field, value in message.ListFields() if field.name != name}

    graph: Any = {"graph": fields_but(model.graph, "initializer")} if model.HasField("graph") else {}
    yield ModelProto(**fields_but(model, "graph"), **graph).SerializeToString()
    for tensor in model.graph.initializer:
        data = tensor.SerializeToString()
        inner = wire_format.header(wire_format.INITIALIZER, len(data))
        yield from (wire_format.header(wire_format.GRAPH, len(inner) + len(data)), inner, data)


def _find_beside(model: Path, location: str) -> Path:
    # A model that is a link can have its data beside either end.
    folders = [model.parent.resolve(), model.resolve().parent]
    for folder in folders:
        if (folder / location).is_file():
            path = (folder / location).resolve()
            if not any(path.is_relative_to(allowed) for allowed in folders + hub.cache_stores(model)):
                raise FileError(
                    f"its external data {location!r} is a link to outside the model's folder, so it is "
                    "not read. Copy the data beside the model."
                )
            return path
    raise FileError(f"its external data {location!r} is missing. Put that file in {str(model.parent)!r}.")
