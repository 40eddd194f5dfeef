"""Checking that a model gives each row of a larger batch the result that it gave before the edit."""

import torch
from torch import Tensor, nn

from roundtrip.edit.core.snapshot import Snapshot
from roundtrip.errors import CallError
from roundtrip.ir.graph import leaves
from roundtrip.ir.interface import attach
from roundtrip.ir.program import Interface, TensorSpec
from roundtrip.tracer.containers import from_tree, tensors_in
from roundtrip.tracer.introspection.parameters import as_call


class RowCheck:
    def __init__(self, model: nn.Module, interface: Interface, axes: dict[int, int]) -> None:
        """`axes` has the batch axis of each input that has one, by position."""
        self.model, self.interface = model, interface
        self.expected: list[list[Tensor]] = []
        if not axes or any(tensor.is_meta for tensor in model.state_dict().values()):
            return
        generator = torch.Generator().manual_seed(0)
        first, second = (
            [_sample(spec, generator) for spec in leaves(interface.inputs, TensorSpec)] for _ in range(2)
        )
        second = [b if position in axes else a for position, (a, b) in enumerate(zip(first, second))]
        self.both = [
            torch.cat(pair, axes[at]) if at in axes else pair[0] for at, pair in enumerate(zip(first, second))
        ]
        results = [self._run(inputs, seed) for inputs, seed in ((first, 0), (second, 0), (first, 1))]
        # A model that is random, or that rejects made-up inputs, cannot be checked.
        if all(results) and all(map(_close, results[0], results[2])):
            self.expected = results[:2]

    def agree(self) -> bool:
        if not self.expected:
            return True
        found = self._run(self.both, 0)
        return bool(found) and all(map(_holds_both, found, *self.expected))

    def _run(self, inputs: list[Tensor], seed: int) -> list[Tensor]:
        device = next(iter(self.model.state_dict().values()), torch.empty(0)).device
        queue = (tensor.to(device, copy=True) for tensor in inputs)
        named = from_tree(
            self.interface.inputs, lambda leaf: next(queue) if type(leaf) is TensorSpec else leaf
        )
        before = Snapshot(self.model)
        try:
            attach(self.model.eval(), None)
            for module in self.model.modules():
                module._buffers.update(
                    {name: b.clone() for name, b in module._buffers.items() if b is not None}
                )
            torch.default_generator.manual_seed(seed)
            args, kwargs = as_call(self.model, named)
            with torch.no_grad():
                return tensors_in(self.model(*args, **kwargs))
        except (RuntimeError, IndexError, CallError):
            return []
        finally:
            before.restore()


def _sample(spec: TensorSpec, generator: torch.Generator) -> Tensor:
    """Whole numbers are 0 or 1, which suits ids and masks alike."""
    noise = torch.rand(spec.example or (), generator=generator)
    return (noise if spec.dtype.is_floating_point else noise > 0.3).to(spec.dtype)


def _holds_both(found: Tensor, first: Tensor, second: Tensor) -> bool:
    if found.shape == first.shape and _close(found, first) and _close(found, second):
        return True
    # Rows that were picked by their data may differ in number.
    return first.ndim == found.ndim and any(
        _close(found, torch.cat([first, second], axis))
        for axis in range(found.ndim)
        if (first.shape[:axis], first.shape[axis + 1 :]) == (second.shape[:axis], second.shape[axis + 1 :])
    )


def _close(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or not a.is_floating_point() or not a.numel():
        return torch.equal(a, b)
    slack = torch.finfo(a.dtype).eps ** 0.5 * float(b.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(a, b, rtol=0, atol=slack, equal_nan=True)
