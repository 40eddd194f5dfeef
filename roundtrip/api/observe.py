"""Recording each module's calls in a real run, and turning a function or a file into a module."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from roundtrip.api.load import load
from roundtrip.api.save import Model
from roundtrip.errors import RoundtripError
from roundtrip.ir.graph import map_tree
from roundtrip.onnx.io import Source
from roundtrip.tracer.check.real_run import RealRun
from roundtrip.tracer.containers import tensors_in, with_tensors
from roundtrip.tracer.inputs import split_example
from roundtrip.tracer.introspection.parameters import as_call, by_name
from roundtrip.tracer.introspection.unwrapping import originals_of, to_eval
from roundtrip.tracer.model_state import ModelState
from roundtrip.tracer.traced_model import as_module
from roundtrip.tracer.undo import undoes

Change = Callable[[torch.Tensor], torch.Tensor]


@dataclass(eq=False)
class ObservedCall:
    path: str
    module: nn.Module
    caller: ObservedCall | None
    # By parameter name. The tensors in them are on the meta device.
    arguments: dict[str, Any]
    output_shapes: list[tuple[int, ...]] = field(default_factory=list)
    # Copies, if they were asked for. A tensor that goes from one call to another unchanged is one object.
    inputs: list[torch.Tensor] = field(default_factory=list)
    outputs: list[torch.Tensor] = field(default_factory=list)
    is_leaf: bool = True


@dataclass
class Observed:
    output: Any = None
    # As the call has left them, by name.
    buffers: dict[str, torch.Tensor] = field(default_factory=dict)
    # In the order that they began, and in the order that they ended.
    calls: list[ObservedCall] = field(default_factory=list)
    ended: list[ObservedCall] = field(default_factory=list)


@undoes
def observe(model: nn.Module, example: Any, keep: bool = False, nudge: Change | None = None) -> Observed:
    """`nudge` changes each input, and each result of a module that calls no other."""
    run = Observed()
    running: list[ObservedCall] = []
    copies: dict[tuple[torch.Tensor, int], torch.Tensor] = {}

    def kept(item: Any) -> list[torch.Tensor]:
        keys = [(x, 0 if x.is_inference() else x._version) for x in tensors_in(item)] if keep else []
        copies.update({key: key[0].to("cpu", copy=True) for key in keys if key not in copies})
        return [copies[key] for key in keys]

    def begin(path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        # Inside torch's transformer, padded batches may go on as nested tensors, which have no shape.
        args, kwargs = map_tree(_unless_nested, (args, kwargs))
        arguments, caller = by_name(module, args, kwargs), running[-1] if running else None
        if caller:
            caller.is_leaf = False
        on_meta = with_tensors(arguments, lambda x: x.to("meta"))
        running.append(ObservedCall(path, module, caller, on_meta, inputs=kept(arguments)))
        run.calls.append(running[-1])

    def end(module: nn.Module, args: Any, result: Any) -> Any:
        run.ended.append(call := running.pop())
        if any(x.is_nested for x in tensors_in(result)):
            return None
        call.output_shapes, call.outputs = [tuple(x.shape) for x in tensors_in(result)], kept(result)
        return with_tensors(result, nudge) if nudge and call.is_leaf else None

    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise RoundtripError(f"`{path or 'the model'}` is TorchScript. Pass what it was made from.")
        if any(map(nn.parameter.is_lazy, (*module._parameters.values(), *module._buffers.values()))):
            raise RoundtripError(f"`{path or 'the model'}` is not initialised. Run the model once first.")
    mode = RealRun(ModelState(model, *originals_of(model)))
    with torch.inference_mode(False), torch.no_grad():
        named = with_tensors(by_name(model, *split_example(example)), torch.clone)
        args, kwargs = as_call(model, with_tensors(named, nudge) if nudge else named)
        for path, module in model.named_modules():
            module.register_forward_pre_hook(partial(begin, path), with_kwargs=True)
            module.register_forward_hook(end)
        with mode:
            to_eval(model)
            output = model(*args, **kwargs)
    run.output = with_tensors(output, mode.current) if mode.has_copies else output
    run.buffers = {name: mode.current(x) for name, x in model.named_buffers()}
    return run


def _unless_nested(item: Any) -> Any:
    return None if isinstance(item, torch.Tensor) and item.is_nested else item


def opened(model: Model | Source, device: str = "cpu") -> nn.Module:
    """A module without torch's wrappers, a function as a module, or a file's model, loaded to `device`."""
    if isinstance(model, nn.Module) or callable(model):
        return as_module(model)
    return load(model, device=device)
