"""`verify`."""

import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import torch

from roundtrip import onnxfile
from roundtrip.exporters.capture.subject import as_module
from roundtrip.observing import Observed, observe, sample_inputs, tensors_in
from roundtrip.onnxfile.dtypes import from_numpy, to_numpy
from roundtrip.saving import Model

# Relative to an output's largest magnitude, or to 1 if that is smaller.
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
_TOLERANCE = 1e-4


@dataclass
class Report:
    """How a model and a file agree. It is true if they do."""

    ok: bool
    # The largest absolute difference in each output.
    errors: dict[str, float] = field(default_factory=dict)
    # The path of the first layer whose result is nowhere in the file's run.
    first_divergence: str | None = None
    # What is wrong, if it is more than numbers.
    problem: str | None = None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = ["The model agrees with onnxruntime." if self.ok else "The model differs from onnxruntime."]
        lines += [f"  {name}: largest difference {error:.3g}" for name, error in self.errors.items()]
        lines += [f"  {self.problem}"] if self.problem else []
        lines += (
            [f"The first layer that diverges is `{self.first_divergence}`."] if self.first_divergence else []
        )
        return "\n".join(lines)


def verify(
    model: Model, source: onnxfile.Source, example: Any = None, *, tolerance: float | None = None
) -> Report:
    """Run a model in eval mode and a file in onnxruntime, on the same inputs.

    Args:
        example: As for `save`. For a loaded model, inputs are made up if there is none.
        tolerance: The largest difference allowed, relative to each output's largest magnitude, or to 1
            if that is smaller. By default 1e-4, and more for 16-bit floats. Integers have to be equal.

    >>> model, x = nn.Linear(4, 2), torch.randn(3, 4)
    >>> roundtrip.verify(model, roundtrip.to_onnx(model, x), x).ok
    True
    """
    module = as_module(model)
    source = source.read() if hasattr(source, "read") else source
    with onnxfile.read(source) as file:
        runnable = str(file.path) if file.path else source
        stored = {tensor.name for tensor in file.proto.graph.initializer}
        names = [value.name for value in file.proto.graph.input if value.name not in stored]
    example = sample_inputs(module) if example is None else example
    run = observe(module, example)
    if len(run.inputs) != len(names):
        return Report(False, problem=f"the file takes {names}, but the example has {len(run.inputs)} tensors")
    by_name = set(run.inputs) == set(names)
    feeds = run.inputs if by_name else dict(zip(names, run.inputs.values()))
    try:
        results = _run(runnable, feeds)
    except RuntimeError as error:
        return Report(False, problem=str(error))
    found = [(name, item) for name, result in results.items() for item in tensors_in(result)]
    expected = tensors_in(run.output)
    if len(found) != len(expected):
        return Report(False, problem=f"the file gives {len(found)} tensors, and the model {len(expected)}")
    report = Report(True)
    for (name, theirs), ours in zip(found, expected):
        if theirs.shape != ours.shape or theirs.dtype != ours.dtype:
            report.problem = f"`{name}` is {_kind(theirs)} in the file, and {_kind(ours)} in the model"
        else:
            report.errors[name] = max(report.errors.get(name, 0.0), _difference(ours, theirs))
        report.ok &= _close(ours, theirs, tolerance)
    if not report.ok:
        report.first_divergence = _first_divergence(
            observe(module, example, keep=True), runnable, feeds, tolerance
        )
    return report


def _run(source: Any, feeds: dict[str, torch.Tensor]) -> dict[str, Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    try:
        source = source if isinstance(source, str) else bytes(source)
        session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        results = session.run(None, {name: to_numpy(tensor) for name, tensor in feeds.items()})
    except Exception as error:
        raise RuntimeError(f"onnxruntime cannot run the file: {error}") from error
    convert = lambda item: from_numpy(item) if isinstance(item, np.ndarray) else item  # noqa: E731
    results = [list(map(convert, item)) if isinstance(item, list) else convert(item) for item in results]
    return {output.name: result for output, result in zip(session.get_outputs(), results)}


def _kind(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {tuple(tensor.shape)}"


def _difference(a: torch.Tensor, b: torch.Tensor) -> float:
    wide = torch.complex128 if a.is_complex() else torch.float64
    a, b = a.cpu().to(wide), b.to(wide)
    gaps = torch.where((a == b) | (a.isnan() & b.isnan()), 0, (a - b).abs().nan_to_num(torch.inf, torch.inf))
    return float(gaps.max()) if gaps.numel() else 0.0


def _close(ours: torch.Tensor, theirs: torch.Tensor, tolerance: float | None) -> bool:
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return False
    if not (ours.is_floating_point() or ours.is_complex()) or not ours.numel():
        return torch.equal(ours.cpu(), theirs)
    sizes = (ours if ours.is_complex() else ours.double()).abs().nan_to_num(0, 0)
    # Masked scores stand near the type's limit, and say nothing of the others' scale.
    scale = float(sizes.where(sizes < torch.finfo(ours.dtype).max / 2, 0).max().clamp(min=1))
    return _difference(ours, theirs) <= scale * (
        _TOLERANCES.get(ours.dtype, _TOLERANCE) if tolerance is None else tolerance
    )


def _first_divergence(
    run: Observed, source: Any, feeds: dict[str, torch.Tensor], tolerance: float | None
) -> str | None:
    """Other tools keep no layer names, so each layer's result is looked for among all the file's values."""
    if isinstance(source, onnx.ModelProto):
        proto = copy.deepcopy(source)
    else:
        proto = onnx.load(source) if isinstance(source, str) else onnx.load_from_string(bytes(source))
    shown = {value.name for value in proto.graph.output}
    for name in (name for node in proto.graph.node for name in node.output if name and name not in shown):
        proto.graph.output.add(name=name)
    try:
        values = tensors_in([list(_run(proto, feeds).values()), list(feeds.values())])
    except RuntimeError:
        return None
    leaves = [call for call in run.calls if call.is_leaf and call.outputs]
    # A layer may have been folded into the next one, as a convolution is into its BatchNorm.
    excused: set[int] = set()
    culprit = None
    for call in reversed(leaves):
        alike = [value for value in values if value.shape == call.outputs[0].shape]
        if call.output_ids[0] in excused or any(
            _close(call.outputs[0], value.cpu(), tolerance) for value in alike
        ):
            excused.update(call.input_ids)
        elif alike:
            culprit = call.path or type(call.module).__name__
    return culprit
