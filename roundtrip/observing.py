"""Running a model for real, in eval mode, and noting each module's calls. The model stays as it was."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from roundtrip.exporters.capture.inputs import candidates, named_leaves, split_example
from roundtrip.exporters.capture.objects import copied, flattened, from_tree
from roundtrip.exporters.capture.parameters import as_call, by_name
from roundtrip.program.graph import leaves
from roundtrip.program.interface import interface_of
from roundtrip.program.scope import TensorSpec


@dataclass
class ObservedCall:
    path: str
    module: nn.Module
    # By parameter name. The tensors in them are on the meta device.
    arguments: dict[str, Any]
    input_ids: list[int]
    output_shapes: list[tuple[int, ...]] = field(default_factory=list)
    output_ids: list[int] = field(default_factory=list)
    # Copies of its results, if they were asked for.
    outputs: list[torch.Tensor] = field(default_factory=list)
    is_leaf: bool = True


@dataclass
class Observed:
    inputs: dict[str, torch.Tensor]
    output: Any
    # In the order that they began.
    calls: list[ObservedCall]


def observe(model: nn.Module, example: Any, keep: bool = False) -> Observed:
    named = by_name(model, *split_example(example))
    inputs = dict(named_leaves(flattened(named, lambda tensor: tensor), "", torch.Tensor))
    calls: list[ObservedCall] = []
    running: list[ObservedCall] = []
    # Identities tell which layer reads which result only while the tensors live.
    alive: list[torch.Tensor] = []

    def begin(path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        arguments = by_name(module, args, kwargs)
        if running:
            running[-1].is_leaf = False
        ids = list(map(id, tensors_in(arguments)))
        running.append(ObservedCall(path, module, _with_tensors(arguments, lambda x: x.to("meta")), ids))
        calls.append(running[-1])

    def end(module: nn.Module, args: Any, result: Any) -> None:
        call, results = running.pop(), tensors_in(result)
        call.output_shapes, call.output_ids = [tuple(x.shape) for x in results], list(map(id, results))
        if keep and call.is_leaf:
            call.outputs = [x.clone() for x in results]
            alive.extend(results)

    modes = {module: module.training for module in model.modules()}
    hooks = []
    try:
        for path, module in model.named_modules():
            hooks += [module.register_forward_pre_hook(partial(begin, path), with_kwargs=True)]
            hooks += [module.register_forward_hook(end)]
        model.eval()
        args, kwargs = as_call(model, _with_tensors(named, torch.clone))
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return Observed(inputs, model(*args, **kwargs), calls)
    finally:
        for hook in hooks:
            hook.remove()
        for module, mode in modes.items():
            module.training = mode


def tensors_in(item: Any) -> list[torch.Tensor]:
    return leaves(flattened(item, lambda tensor: tensor), torch.Tensor)


def sample_inputs(model: nn.Module) -> dict[str, Any]:
    """Keyword arguments that suit a loaded model's signature, the same each time."""
    trees = next(candidates(model, interface_of(model), (), None, None)).trees
    generator = torch.Generator().manual_seed(0)
    device = next(model.parameters(), torch.empty(0)).device

    def sample(spec: Any) -> Any:
        if type(spec) is not TensorSpec:
            return spec
        # Ones are valid as token ids, masks, lengths and indices alike.
        values = torch.randn(spec.example or (), generator=generator)
        return (values if spec.dtype.is_floating_point else torch.ones_like(values)).to(device, spec.dtype)

    return from_tree(trees, sample)  # type: ignore[no-any-return]


def _with_tensors(item: Any, convert: Any) -> Any:
    return copied(item, lambda part: convert(part) if isinstance(part, torch.Tensor) else part, objects=True)
