"""Running a model for real, in eval mode, and noting each module's calls. The model stays as it was."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode

from roundtrip.errors import RoundtripError
from roundtrip.exporters.capture.inputs import split_example
from roundtrip.exporters.capture.objects import copied, flattened
from roundtrip.exporters.capture.parameters import as_call, by_name
from roundtrip.program.graph import leaves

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
    # In the order that they began, and in the order that they ended.
    calls: list[ObservedCall] = field(default_factory=list)
    ended: list[ObservedCall] = field(default_factory=list)


def observe(model: nn.Module, example: Any, keep: bool = False, disturb: Change | None = None) -> Observed:
    """`disturb` changes each input, and each result of a module that calls no other."""
    run = Observed()
    running: list[ObservedCall] = []
    copies: dict[tuple[torch.Tensor, int], torch.Tensor] = {}

    def kept(item: Any) -> list[torch.Tensor]:
        keys = [(x, 0 if x.is_inference() else x._version) for x in tensors_in(item)] if keep else []
        copies.update({key: key[0].to("cpu", copy=True) for key in keys if key not in copies})
        return [copies[key] for key in keys]

    def begin(path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        arguments, caller = by_name(module, args, kwargs), running[-1] if running else None
        if caller:
            caller.is_leaf = False
        outline = with_tensors(arguments, lambda x: x.to("meta"))
        running.append(ObservedCall(path, module, caller, outline, inputs=kept(arguments)))
        run.calls.append(running[-1])

    def end(module: nn.Module, args: Any, result: Any) -> Any:
        run.ended.append(call := running.pop())
        call.output_shapes, call.outputs = [tuple(x.shape) for x in tensors_in(result)], kept(result)
        return with_tensors(result, disturb) if disturb and call.is_leaf else None

    # Under any function mode, attention layers take the path that is saved, and not their fused one.
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        _borrowed(model),
        torch.random.fork_rng(devices=[]),
        BaseTorchFunctionMode(),
    ):
        named = with_tensors(by_name(model, *split_example(example)), torch.clone)
        args, kwargs = as_call(model, with_tensors(named, disturb) if disturb else named)
        hooks = []
        try:
            for path, module in model.named_modules():
                hooks += [module.register_forward_pre_hook(partial(begin, path), with_kwargs=True)]
                hooks += [module.register_forward_hook(end)]
            model.eval()
            run.output = model(*args, **kwargs)
        finally:
            for hook in hooks:
                hook.remove()
    return run


@contextmanager
def _borrowed(model: nn.Module) -> Iterator[None]:
    """Undo what happens to the modules' modes, attributes and buffers."""
    states = {module: dict(vars(module)) for module in model.modules()}
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise RoundtripError(f"`{path or 'the model'}` is TorchScript. Pass what it was made from.")
        if any(map(nn.parameter.is_lazy, (*module._parameters.values(), *module._buffers.values()))):
            raise RoundtripError(f"`{path or 'the model'}` is not initialised. Run the model once first.")
    copy = cache(torch.clone)
    try:
        for module in states:
            vars(module).pop("_compiled_call_impl", None)
            vars(module)["_buffers"] = {k: x if x is None else copy(x) for k, x in module._buffers.items()}
        yield
    finally:
        for module, state in states.items():
            vars(module).update(state)
            for name in vars(module).keys() - state.keys():
                del vars(module)[name]


def tensors_in(item: Any) -> list[torch.Tensor]:
    return leaves(flattened(item, lambda tensor: tensor), torch.Tensor)


def with_tensors(item: Any, change: Change) -> Any:
    return copied(item, lambda part: change(part) if isinstance(part, torch.Tensor) else part, objects=True)
