"""An imported node at another revision of its operator, where one node can still say the same."""

from collections.abc import Callable
from typing import Any

import torch

from roundtrip.exporters.lower.builder import Builder, TooOld, Value
from roundtrip.ir.graph import Tree, leaves
from roundtrip.nn.operators import same_meaning

Settings = dict[str, Any]
# An operator, its inputs and its attributes.
_Node = tuple[str, Tree, Settings]
_Condition = Callable[[Tree, Settings], bool]
_COORDINATES = "coordinate_transformation_mode"


def _is(name: str, *values: Any) -> _Condition:
    return lambda inputs, settings: settings.get(name) in values


def _has_many_scales(inputs: Tree, settings: Settings) -> bool:
    return any(size != 1 for size in inputs[1].shape)


_REDUCTIONS = [(18, _is("reduction", "max", "min")), (29, _is("reduction", "mean"))]
# Changes that neither the schema nor the import rule shows: the opset of each, and the nodes that it affects.
_CHANGES: dict[str, list[tuple[int, _Condition]]] = {
    "GridSample": [(20, lambda inputs, settings: True)],
    "Pad": [(19, _is("mode", "wrap"))],
    "Resize": [
        (13, _is(_COORDINATES, "tf_half_pixel_for_nn")),
        (19, _is(_COORDINATES, "half_pixel_symmetric")),
    ],
    "ScatterElements": _REDUCTIONS,
    "ScatterND": _REDUCTIONS,
    "QuantizeLinear": [(13, _has_many_scales)],
    "DequantizeLinear": [(13, _has_many_scales)],
}


def revised(op: Builder, operator: str, inputs: Tree, opset: int, settings: Settings) -> _Node:
    """The node at the target opset. Raises `TooOld` if it has no form there."""
    if operator in ("Resize", "Upsample") and min(opset, op.opset) < 11:
        return _early_resize(op, operator, inputs, opset, settings)
    if not op.has(operator):
        raise TooOld(f"{operator} is not in the standard at opset {op.opset}")
    if operator == "RoiAlign":
        return operator, inputs, _roi_align(op, opset, settings)
    low, high = sorted((opset, op.opset))
    changes = _CHANGES.get(operator, ())
    has_changed = any(low < since <= high and affects(inputs, settings) for since, affects in changes)
    if has_changed or not same_meaning(operator, settings, opset, op.opset):
        raise TooOld(f"{operator} has changed between its opset, {opset}, and {op.opset}")
    return operator, _resize_inputs(op, *inputs) if operator == "Resize" else inputs, settings


def _resize_inputs(op: Builder, x: Value, roi: Any = None, scales: Any = None, sizes: Any = None) -> Tree:
    """Until opset 13 the region and the scales are not optional, but may be empty."""
    omitted = op.constant([], torch.float32) if op.opset < 13 else None
    return x, *(omitted if item is None else item for item in (roi, scales)), sizes


def _early_resize(op: Builder, operator: str, inputs: Tree, opset: int, settings: Settings) -> _Node:
    """Before opset 11 the corners of pixels align, and "nearest" rounds down to grow and up to shrink."""
    x, *rest = inputs
    # The scales were an attribute at first, then the second input, and are now the third.
    scales = [settings.get("scales"), *rest[:2]][-1]
    known: Any = scales.constant.tolist() if type(scales) is Value and scales.constant is not None else scales
    is_fixed = isinstance(known, list | tuple) and known and not leaves(known, Value)
    grows = min(known) >= 1 if is_fixed else operator == "Upsample"
    shrinks = is_fixed and max(known) <= 1
    mode = settings.get("mode", "nearest").removeprefix("bi")
    modern = {"mode": mode, _COORDINATES: "asymmetric"}
    if mode == "nearest":
        modern["nearest_mode"] = "floor" if grows else "ceil"
    is_same = mode == "linear" or (mode == "nearest" and (grows or shrinks))
    if is_same and op.opset >= 11:
        return "Resize", _resize_inputs(op, x, None, op.tensor(scales, torch.float32)), modern
    if opset >= 11:
        ignored = ("cubic_coeff_a", "nearest_mode") if mode == "linear" else ("cubic_coeff_a",)
        given = {"mode": mode} | {key: item for key, item in settings.items() if key not in ignored}
        is_same = is_same and is_fixed and given == modern and not rest[2:]
    if op.opset < 11 and (opset < 11 or is_same) and (grows or op.opset == 10):
        return "Resize" if op.opset == 10 else "Upsample", (x,), {"mode": mode, "scales": scales}
    raise TooOld(f"Resize has changed between its opset, {opset}, and {op.opset}")


def _roi_align(op: Builder, opset: int, settings: Settings) -> Settings:
    """Opset 16 added a mode, and made it the default."""
    mode = settings.get(_COORDINATES, "half_pixel" if opset >= 16 else "output_half_pixel")
    if op.opset < 16 and mode == "half_pixel":
        raise TooOld("RoiAlign cannot align")
    return settings | {_COORDINATES: mode if op.opset >= 16 else None}
