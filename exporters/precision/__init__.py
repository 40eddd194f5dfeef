"""`precision=`: a lossy copy of a lowered graph, with smaller weights and no record."""

from collections.abc import Iterable
from typing import Literal

import onnx
import torch
from torch import nn

from roundtrip.errors import ExportError
from roundtrip.exporters.lower.serialise import Lowered
from roundtrip.exporters.precision.float16 import to_float16
from roundtrip.exporters.precision.integers import to_int4, to_int8
from roundtrip.exporters.precision.protos import Feeds, separated, tidy
from roundtrip.ir.memory_layout import as_real
from roundtrip.onnx import io

Precision = Literal["float16", "int8", "int4"]

# The lowest opset for each precision. Before 13, DequantizeLinear has no scale for each channel.
LOWEST_OPSETS = {"float16": 7, "int8": 13, "int4": 13}


def check_request(precision: str | None, calibrates: bool, has_methods: bool, opset: int | None) -> None:
    if precision is not None and (not isinstance(precision, str) or precision not in LOWEST_OPSETS):
        raise ExportError(f'`precision` is {precision!r:.60}. Give "float16", "int8" or "int4".')
    if calibrates and precision != "int8":
        raise ExportError('`calibration` is for `precision="int8"`. Give that, or leave it out.')
    if precision and has_methods:
        raise ExportError(
            "a file with `precision` has only its graph, so `methods` would be lost. "
            "Save each method to a file of its own: `save(model.encode, ...)`."
        )
    if precision and isinstance(opset, int) and opset < (lowest := LOWEST_OPSETS[precision]):
        raise ExportError(f"{precision} needs opset {lowest} or later. Give that, or leave `opset` out.")


def reduced(
    lowered: Lowered,
    precision: str,
    examples: Iterable[Feeds],
    calibration: Iterable[Feeds] | None,
) -> tuple[onnx.ModelProto, dict[str, torch.Tensor]]:
    """A skeleton and its weights, as `io.write` takes them."""
    tensors = {name: as_real(tensor).detach() for name, tensor in lowered.tensors.items()}
    tensors |= {name: tensors[name].permute(order) for name, order in lowered.permutations.items()}
    original = lowered.proto
    # Buffers and constants, such as a Fourier basis, stay exact. An input's default has to keep its type.
    learnt = {
        name
        for name, tensor in lowered.tensors.items()
        if isinstance(tensor, nn.Parameter) and tensor.dtype == torch.float32 and tensor.numel()
    } - {value.name for value in original.graph.input}
    model = io.assemble(original, tensors)
    if precision == "float16":
        is_changed = to_float16(model, {name: tensors[name] for name in learnt}, examples)
    else:
        if broken := sorted(
            name for name in learnt if tensors[name].ndim > 1 and tensors[name].isnan().any()
        ):
            raise ExportError(f"cannot save as {precision}: `{broken[0]}` has NaN in it. Train it again.")
        learnt = {name for name in learnt if tensors[name].isfinite().all()}
        is_changed = to_int4(model, learnt) if precision == "int4" else to_int8(model, learnt, calibration)
    if not is_changed:
        raise ExportError(f"cannot save as {precision}: {_why_nothing(lowered, precision, learnt)}")
    tidy(model, original)
    return separated(model)


def _why_nothing(lowered: Lowered, precision: str, learnt: set[str]) -> str:
    matrices = {name: tensor for name, tensor in lowered.tensors.items() if tensor.ndim > 1}
    if precision == "int4" and not learnt.isdisjoint(matrices):
        return 'only Linear and Embedding layers can have 4 bits, and none of them can here. Use "int8".'
    if any(tensor.dtype in (torch.int8, torch.uint8) for tensor in matrices.values()):
        return (
            "its layers are quantised already. Leave `precision` out to keep them so, "
            "or load the model with `dequantize=True`."
        )
    for name, tensor in lowered.tensors.items():
        if tensor.is_floating_point() and tensor.dtype != torch.float32:
            return f"`{name}` is {tensor.dtype}, and `precision` starts from float32. Save `model.float()`."
    kind = "parameters" if precision == "float16" else "layer with a matrix or a kernel of parameters"
    return f"it has no {kind}, and buffers and constants stay exact. Leave `precision` out."
