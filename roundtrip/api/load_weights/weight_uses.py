"""Watching a model run, to see which torch call takes which of its weights, and with what input."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from roundtrip._torch import tree_flatten_with_path
from roundtrip.nn.control import cond, for_range, loop, scan
from roundtrip.tracer.containers import tensors_in

_LARGEST_KEPT = 32
_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 1e-1}


def tolerance(dtype: torch.dtype) -> float:
    return _TOLERANCES.get(dtype, 2e-4)


@dataclass(frozen=True)
class Fingerprint:
    """Enough of a tensor to know it again, however it was transposed, reshaped or padded with zeros."""

    magnitudes: Tensor
    tolerance: float

    @classmethod
    def of(cls, tensor: Tensor) -> "Fingerprint":
        if tensor.dtype in (torch.int32, torch.int64):
            # One model may broadcast positions over the batch where another repeats them.
            tensor = tensor.unique()
        sizes = tensor.flatten().to(torch.cfloat if tensor.is_complex() else torch.float).abs()
        sizes = sizes.nan_to_num(torch.nan, posinf=0)
        largest = sizes.topk(min(_LARGEST_KEPT, len(sizes))).values.cpu()
        total = sizes.square().sum().sqrt().cpu()
        magnitudes = torch.cat([largest, largest.new_zeros(_LARGEST_KEPT - len(largest)), total[None]])
        return cls(magnitudes, tolerance(tensor.dtype))

    def matches(self, other: "Fingerprint") -> bool:
        rtol = max(self.tolerance, other.tolerance)
        return self.magnitudes.allclose(other.magnitudes, rtol=rtol, atol=1e-12)


@dataclass(eq=False)
class Use:
    """One call that takes some of a model's parameters and buffers."""

    function: str
    # Their names, by where they stand among the arguments.
    weights: dict[Any, str]
    # Of the first other tensor among the arguments.
    input: Fingerprint | None

    @property
    def is_product(self) -> bool:
        return self.function.strip("_") in ("linear", "matmul", "rmatmul", "addmm", "mm", "bmm", "einsum")


def state_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


class Watcher(TorchFunctionMode):
    """Hands each use to `handle`, which may answer with the tensors to pass in the weights' place."""

    def __init__(self, model: nn.Module, handle: Callable[[Use], dict[str, Tensor]]) -> None:
        super().__init__()
        self._model, self._handle = model, handle
        self._names = {id(tensor): name for name, tensor in state_of(model).items()}

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """The model's outputs in eval mode. Its mode and the random state stay as they are."""
        modes = {module: module.training for module in self._model.modules()}
        try:
            self._model.eval()
            with torch.no_grad(), torch.random.fork_rng(), self:
                torch.manual_seed(0)
                result = self._model(*args, **kwargs)
        finally:
            for module, training in modes.items():
                module.training = training
        return tensors_in(result)

    def _watching(self, body: Callable[..., Any], *args: Any) -> Any:
        """torch turns a mode off inside the calls that it handles, and so inside a branch or a loop."""
        with self:
            return body(*args)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (cond, for_range, loop, scan):
            args = [partial(self._watching, item) if callable(item) else item for item in args]
            return func(*args, **kwargs or {})
        found, structure = tree_flatten_with_path((args, kwargs or {}))
        weights = {path: self._names[id(leaf)] for path, leaf in found if id(leaf) in self._names}
        others = [leaf for _, leaf in found if isinstance(leaf, Tensor) and id(leaf) not in self._names]
        if not weights or (not others and _reads_metadata(func)):
            return func(*args, **kwargs or {})
        given = self._handle(Use(func.__name__, weights, Fingerprint.of(others[0]) if others else None))
        args, kwargs = structure.unflatten([given.get(weights.get(path, ""), leaf) for path, leaf in found])
        return func(*args, **kwargs)


def _reads_metadata(func: Any) -> bool:
    if func.__name__ == "__get__":
        return func.__self__.__name__ not in ("T", "mT", "data")
    return bool(
        func.__name__.startswith(("is_", "new_")) or func.__name__ in ("size", "dim", "numel", "__len__")
    )
