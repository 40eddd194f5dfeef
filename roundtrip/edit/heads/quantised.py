"""A quantised model's new head is a float layer, and its scores are not rounded. The rest stays as it is."""

from collections.abc import Container
from typing import Any

import torch
from torch import nn

from roundtrip.edit.core.dead_code import in_use
from roundtrip.edit.core.draft import Draft
from roundtrip.edit.core.module_tree import slots_in, tensor_slots
from roundtrip.edit.core.tapes import derive, places, reads_of, substitute, tensors_of, unaliased
from roundtrip.ir import layers
from roundtrip.ir.graph import leaves, map_tree
from roundtrip.ir.interpreter import Interpreter
from roundtrip.ir.tape import ALIAS, ModuleCall, Step, Var, flat_steps, steps_in
from roundtrip.nn.operators import OWN_DOMAIN, onnx_op


def is_quantised(module: nn.Module) -> bool:
    """Whether it is a layer that `load` has made of quantised nodes."""
    is_layer = isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)
    return is_layer and {"qweight", "weight_scale"} <= module._buffers.keys()


class FloatHeads:
    """Float layers in place of the quantised ones that may be heads, whose channels can be followed."""

    def __init__(self, draft: Draft, calls: list[ModuleCall]) -> None:
        self._draft, modules = draft, draft.captured.modules
        self._originals = {_as_float(modules[call.path], call): modules[call.path] for call in calls}
        self._weights = {layer: layer.weight for layer in self._originals}
        self._put({old: new for new, old in self._originals.items()})

    def finish(self, heads: Container[str]) -> None:
        """Put back the layers that the edit has left alone. `heads` are the paths of the new ones."""
        _stop_rounding(self._draft, heads)
        self._put({new: old for new, old in self._originals.items() if new.weight is self._weights[new]})

    def _put(self, replacements: dict[Any, Any]) -> None:
        slots = slots_in(self._draft.model) if replacements else {}
        found = [(*slot, new) for old, new in replacements.items() for slot in slots.get(old, ())]
        for holder, name, new in found:
            holder._modules[name] = new
        if found:
            self._draft.finish()


def _as_float(module: Any, call: ModuleCall) -> Any:
    name = layers.stock_base(type(module))
    weight, bias = _float_weight(module, call), module.bias
    if "qbias" in module._buffers:
        bias = _dequantised(module, "bias").to(weight.dtype)
    settings = layers.read_settings(module, name)[0] | {"bias": bias is not None}
    layer: Any = layers.construct(layers.LAYERS[name], settings, module.get_submodule)
    layer.weight = nn.Parameter(weight.contiguous())
    layer.bias = None if bias is None else nn.Parameter(bias.detach().clone())
    return layer.train(module.training)


def _dequantised(module: Any, role: str) -> torch.Tensor:
    """Of a tensor with one scale, or with one along its first axis."""
    given = (module._buffers.get(name) for name in (f"q{role}", f"{role}_scale", f"{role}_zero_point"))
    return onnx_op("DequantizeLinear", *given, opset=13, axis=0)  # type: ignore[no-any-return]


def _float_weight(module: Any, call: ModuleCall) -> torch.Tensor:
    """Run the steps that prepare the weight, up to the product with the input."""
    run, inputs = Interpreter(), leaves(call.arguments, Var)
    for step in flat_steps(call.steps):
        if not any(unaliased(value) in map(unaliased, inputs) for value in reads_of(step)):
            run.step(step)
        elif step.target != ALIAS:
            break
    args, kwargs = map_tree(
        lambda leaf: None if unaliased(leaf) in map(unaliased, inputs) else run.read(leaf),
        (step.args, step.kwargs),
    )
    if step.target != "onnx_op":
        weight: torch.Tensor = args[2 if step.target == "torch.addmm" else 1]
        return weight if step.target.startswith("F.") else weight.T
    if not isinstance(module, nn.Linear):
        return _dequantised(module, "weight")
    # Zeros and ones lose nothing when they are quantised. The last row, of zeros, gives the bias.
    size, like = module.in_features, module.weight
    rows = onnx_op(
        args[0], torch.eye(size + 1, size, dtype=like.dtype, device=like.device), *args[2:], **kwargs
    )
    return (rows[:-1] - rows[-1]).detach().T  # type: ignore[no-any-return]


def _is_rounding(step: Step | ModuleCall) -> bool:
    return (
        isinstance(step, Step)
        and step.kwargs.get("domain") == OWN_DOMAIN
        and step.args[0] == "QuantizeDequantize"
    )


def _stop_rounding(draft: Draft, heads: Container[str]) -> None:
    """The ranges after a head were measured on its old scores, and would clip the new ones."""
    scalings = set()
    for root in draft.roots if any(map(_is_rounding, steps_in(*draft.roots))) else ():
        tape, scores, later = places(root), set[Var](), set[Var]()
        for place in tape:
            step, results = place.step, tensors_of(place.step.result)
            if isinstance(step, ModuleCall):
                scores.update(results if step.path in heads else ())
                later |= scores
            elif not later.isdisjoint(reads_of(step)):
                later.update(results)
                if _is_rounding(step):
                    x, *scaling = step.args[1:]
                    # A quantiser drops a ReLU where the range starts at zero.
                    if x in scores and _starts_at_zero(*scaling):
                        later.add(x := derive(place, "F.relu", x, like=x))
                    substitute(tape[place.position + 1 :], {step.result: x})
                    place.steps.remove(step)
                    scalings |= {id(value.tensor) for value in scaling}
    if scalings:
        unused, draft.is_rewritten = scalings - in_use(draft), True
        draft.finish()
        for _, store, name in tensor_slots(draft.model, unused):
            del store[name]
        draft.finish()


def _starts_at_zero(scale: Var, zero: Var | None = None) -> bool:
    return zero is None or (zero.tensor is not None and int(zero.tensor) == torch.iinfo(zero.dtype).min)
