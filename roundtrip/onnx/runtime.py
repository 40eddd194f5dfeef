"""Running a model in onnxruntime, for `verify` and for the test harness."""

from collections.abc import Container, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import numpy as np
import onnx
import torch

from roundtrip.errors import RoundtripError
from roundtrip.ir.graph import leaves
from roundtrip.onnx import io
from roundtrip.onnx.dtypes import from_numpy, to_numpy
from roundtrip.onnx.opaque_nodes import zip_map_keys
from roundtrip.onnx.record import has_record

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


class CannotRun(Exception):
    """onnxruntime has refused the file or the inputs."""


class NoKernel(CannotRun):
    """onnxruntime lacks a kernel for one of the nodes."""


class Runtime:
    """The model goes to onnxruntime as it is, so that a fault in our reader cannot affect the results."""

    def __init__(self, proto: onnx.ModelProto, threads: int = 1) -> None:
        self.graph, self.is_ours, self._threads = proto.graph, has_record(proto), threads
        stored = {tensor.name for tensor in self.graph.initializer}
        self.inputs = [value for value in self.graph.input if value.name not in stored]
        self._model: Any = proto
        self._session: Any = None
        self._optimises = True

    @classmethod
    def open(cls, source: io.Source, optimises: bool = True) -> Self:
        """From anything that `load` takes. The file is checked first, and its weights are not read."""
        import_onnxruntime()
        source = source.read() if hasattr(source, "read") else source
        with io.read(source) as file:
            file.find_all_data()
            runtime = cls(file.proto, torch.get_num_threads())
            runtime._model, runtime._optimises = file.path or source, optimises
        return runtime

    def start(self) -> Self:
        """Have onnxruntime load the model now. Otherwise the first run does."""
        self._session = self._session or self._new_session(self._model)
        return self

    def run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        """The outputs by name."""
        return dict(zip((value.name for value in self.graph.output), self._results(feeds)))

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The outputs in order, with sequences flattened."""
        feeds = {value.name: tensor for value, tensor in zip(self.inputs, inputs, strict=True)}
        return leaves(self._results(feeds), torch.Tensor)

    def every_value(self, feeds: dict[str, Any], sizes: Container[int]) -> list[Any]:
        """Each node's results, and the stored tensors that have one of these numbers of elements."""
        self._session, folder = None, None
        if isinstance(self._model, Path):
            proto, folder = onnx.load(self._model, "protobuf", load_external_data=False), self._model.parent
        else:
            proto = onnx.load_from_string(_serialised(self._model))
        names = [name for node in self.graph.node for name in node.output if name]
        names += [tensor.name for tensor in self.graph.initializer if np.prod(tensor.dims) in sizes]
        shown = {value.name for value in proto.graph.output}
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in shown)
        return _run(self._new_session(proto, folder), feeds)

    def _results(self, feeds: dict[str, Any]) -> list[Any]:
        return [_unzipped(item, self.graph) for item in _run(self.start()._session, feeds)]

    def _new_session(self, model: Any, folder: Path | None = None) -> Any:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, self._threads
        # Without VNNI, its fast 8-bit products saturate, and no longer compute what the file says.
        options.add_session_config_entry("session.x64quantprecision", "1")
        # It would also round the input of a float product whose weight is dequantised.
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        if not self._optimises:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if folder:
            options.add_session_config_entry(_DATA_FOLDER, str(folder))
        try:
            runnable = str(model) if isinstance(model, Path) else _serialised(model)
            return onnxruntime.InferenceSession(runnable, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # Its errors share no base class.
            kind = NoKernel if type(error).__name__ == "NotImplemented" else CannotRun
            raise kind(f"onnxruntime cannot load the file: {error}") from error


def _serialised(model: Any) -> bytes:
    return model.SerializeToString() if isinstance(model, onnx.ModelProto) else bytes(model)


def _run(session: Any, feeds: dict[str, Any]) -> list[Any]:
    try:
        results = session.run(None, {name: _each(to_numpy, item) for name, item in feeds.items()})
    except Exception as error:
        raise CannotRun(f"onnxruntime cannot run the file: {error}") from error
    return [_each(from_numpy, item) for item in results]


def _unzipped(item: Any, graph: onnx.GraphProto) -> Any:
    """A ZipMap's result as the matrix that it was made from. The runtime sorts the keys."""
    if isinstance(item, list) and item and isinstance(item[0], dict):
        for keys in map(zip_map_keys, graph.node):
            if set(keys) == item[0].keys():
                return torch.tensor([[row[key] for key in keys] for row in item], dtype=torch.float32)
    return item


def _each(convert: Any, item: Any) -> Any:
    """An ONNX value is a tensor, a sequence of them, or an optional that is empty."""
    if isinstance(item, list | tuple):
        return [_each(convert, part) for part in item]
    is_numbers = isinstance(item, torch.Tensor) or (isinstance(item, np.ndarray) and item.dtype != object)
    return convert(item) if is_numbers else item


def import_onnxruntime() -> ModuleType:
    """Its CPU and GPU distributions overwrite each other's files, so neither can be a requirement."""
    try:
        import onnxruntime

        # Uninstalling one of the two can leave an empty folder, which still imports.
        from onnxruntime import InferenceSession  # noqa: F401
    except ImportError as error:
        raise RoundtripError(
            f"running a file needs onnxruntime, which cannot be imported ({error}). "
            "Run `pip install 'onnx-roundtrip[cpu]'`, or `pip install 'onnx-roundtrip[gpu]'` for CUDA."
        ) from error
    module: ModuleType = onnxruntime
    return module
