"""Runs a model under one seed and puts it back as it was."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from roundtrip.ir.graph import leaves
from roundtrip.tracer.containers import copied, flattened
from roundtrip.tracer.inputs import split_example
from roundtrip.tracer.rng import draw_privately
from roundtrip.tracer.undo import undoes


@dataclass
class SeededRun:
    # What was returned, as plain containers.
    output: Any
    # The state after the call, and in train mode the gradients of the parameters and inputs.
    state: dict[str, Tensor] = field(default_factory=dict)
    gradients: dict[str, Tensor | None] = field(default_factory=dict)

    @property
    def tensors(self) -> list[Tensor]:
        return leaves(self.output, Tensor)


@undoes
def run(
    model: nn.Module,
    example: Any,
    training: bool = False,
    seed: int = 0,
    within: AbstractContextManager[Any] | None = None,
    method: str = "__call__",
) -> SeededRun:
    sources: list[Tensor] = []

    def fresh(item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        sources.append(item.detach().requires_grad_(training and item.is_floating_point()))
        # The model may write into its input.
        return sources[-1].clone()

    with (
        restoring(model),
        torch.random.fork_rng(devices=[]),
        torch.set_grad_enabled(training),
        warnings.catch_warnings(action="ignore"),
    ):
        args, kwargs = split_example(copied(example, fresh))
        torch.default_generator.manual_seed(seed)
        draw_privately(seed)
        model.train(training)
        # A buffer that starts empty is a cache, which a loaded model does without.
        kept = tensors_of(model).keys()
        with within or nullcontext():
            returned = getattr(model, method)(*args, **kwargs)
        result = SeededRun(flattened(returned, lambda tensor: tensor))
        if losses := [x.abs().float().sin().sum() + x.real.sum() for x in result.tensors if x.requires_grad]:
            named = {**dict(model.named_parameters()), **{f"input {i}": x for i, x in enumerate(sources)}}
            trained = {name: tensor for name, tensor in named.items() if tensor.requires_grad}
            if training and trained:
                found = torch.autograd.grad(losses, list(trained.values()), allow_unused=True)
                result.gradients = dict(zip(trained, found))
        result.output = flattened(result.output, lambda tensor: tensor.detach().clone())
        result.state = {name: x.detach().clone() for name, x in tensors_of(model).items() if name in kept}
        return result


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers under every name that they have."""
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return dict(named)


@contextmanager
def restoring(model: nn.Module, parameters: bool = True) -> Iterator[None]:
    """A deep copy would not do: it separates overlapping tensors, and closures still see the original."""
    modules = [(module, copy.copy(vars(module)), dict(module._buffers)) for module in model.modules()]
    tensors = [*(model.parameters() if parameters else ()), *model.buffers()]
    values = [(tensor, tensor.detach().clone()) for tensor in tensors]
    try:
        yield
    finally:
        for module, attributes, buffers in modules:
            vars(module).clear()
            vars(module).update(attributes)
            module._buffers.update(buffers)
        for tensor, value in values:
            if not same_bits(tensor, value):
                tensor.data.copy_(value)


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Unlike `torch.equal`, it takes NaN as itself and tells 0.0 from -0.0."""
    a, b = (x.detach().to_dense().resolve_conj().cpu() for x in (a, b))
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(_bits(a), _bits(b))


def _bits(tensor: Tensor) -> Tensor:
    flat = tensor.resolve_neg().reshape(-1)
    flat = flat if flat.stride() == (1,) else flat.new_empty(flat.shape).copy_(flat)
    return flat.view(torch.uint8 if flat.itemsize % 4 else torch.int32)
