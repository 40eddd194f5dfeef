"""`to_source`: a model as a standalone Python file and its weights."""

import os
import shutil
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from roundtrip.codegen.attributes import describe_attributes
from roundtrip.codegen.classes import is_current
from roundtrip.codegen.describe import describe
from roundtrip.codegen.source.standalone import model_source
from roundtrip.codegen.source.tensors import CONSTANTS, WEIGHTS, TensorSources
from roundtrip.errors import FileError, RoundtripError


def to_source(model: nn.Module, folder: str | os.PathLike[str], example: Any = None) -> Path:
    """Write `model.py` and `weights.safetensors`, which need torch and safetensors but not roundtrip.

    In `model.py`, `load()` returns the model, and `Model()` a fresh one that takes its `state_dict()`.
    Long tensors that are not in that dict go to `constants.safetensors`, which `Model()` reads.
    A model that was not loaded from a file needs an example.
    An operator with no short spelling in torch brings its rule along, which may import onnx too.
    Returns the path of `model.py`.

    >>> model = roundtrip.load(roundtrip.to_onnx(nn.Linear(4, 2), torch.randn(3, 4)))
    >>> "nn.Linear(4, 2)" in roundtrip.to_source(model, "linear").read_text()
    True
    """
    specs: dict[nn.Module, Any] = {}
    program = describe(model, specs)
    if example is not None or not all(is_current(module, spec) for module, spec in specs.items()):
        from roundtrip.tracer import capture_calls
        from roundtrip.tracer.attributes import Attributes
        from roundtrip.tracer.carried_state import with_attribute_state

        trace = partial(capture_calls, model, [] if example is None else [example])
        attributes = Attributes(model, partial(with_attribute_state, model, trace))
        attributes.describe()
        program = attributes.captured.program
    else:
        describe_attributes(specs)
    tensors = TensorSources(program.root)
    named = tensors.named.items()
    if on_meta := next((name for name, tensor in named if tensor.is_meta), None):
        raise RoundtripError(
            f"cannot write the weights: `{on_meta}` is on the meta device. Load the model to another device."
        )
    if wide := next((name for name, tensor in named if tensor.dtype == torch.complex128), None):
        raise RoundtripError(
            f"cannot write the weights: `{wide}` is complex128, which safetensors lacks. Make it complex64."
        )
    source = model_source(program, tensors)
    files = {WEIGHTS: tensors.weights()} | ({CONSTANTS: tensors.constants} if tensors.constants else {})
    folder = Path(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # All files are whole before any replaces an old one.
        with TemporaryDirectory(dir=folder) as scratch:
            Path(scratch, "model.py").write_text(source, encoding="utf-8")
            for name, items in files.items():
                stored = {key: item.detach().resolve_conj().contiguous() for key, item in items.items()}
                # Constants are few, and one may be a view of another, which safetensors refuses.
                stored = {key: item.clone() for key, item in stored.items()} if name == CONSTANTS else stored
                save_file(stored, Path(scratch, name))
                # safetensors leaves its file readable by the owner alone.
                shutil.copymode(Path(scratch, "model.py"), Path(scratch, name))
            for name in (*files, "model.py"):
                Path(scratch, name).replace(folder / name)
    except OSError as error:
        raise FileError(f"cannot write to {folder}: {error.strerror}.") from error
    return folder / "model.py"
