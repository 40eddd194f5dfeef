"""Inputs to verify on: made-up ones for a loaded model, and variations of an example."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product, zip_longest
from typing import Any, cast

import onnx
import torch
from torch import nn

from roundtrip.api.observe import Observed, observe
from roundtrip.errors import ExportError, RoundtripError
from roundtrip.ir.interface import interface_of
from roundtrip.ir.program import Interface, TensorSpec
from roundtrip.tracer import capture
from roundtrip.tracer.check.samples import other_sizes, sample
from roundtrip.tracer.containers import from_tree, with_tensors
from roundtrip.tracer.inputs import candidates

ADVICE = "Pass an example (on the command line, --inputs)."


def made_up_run(model: nn.Module) -> tuple[dict[str, Any], Observed]:
    """Keyword arguments that the model runs on, the same each time, and that run."""
    interface = interface_of(model)
    if interface is None:
        raise RoundtripError(f"this model does not know its inputs. {ADVICE}")
    errors = []
    for trees in _input_trees(model, interface):
        try:
            example = _with_real_ids(model, _sample(model, trees))
            return example, observe(model, example)
        except (RuntimeError, ValueError, IndexError, RoundtripError) as error:
            errors.append(error)
    reason = str(errors[-1]).partition("\n")[0].rstrip(".")
    raise RoundtripError(f"the model does not run on made-up inputs ({reason}). {ADVICE}") from errors[-1]


def variations(
    example: Any, feeds: dict[str, Any], inputs: Sequence[onnx.ValueInfoProto]
) -> list[Iterator[Any]]:
    """Examples to choose from: with fresh values, and then at other sizes of the dynamic axes too."""
    if not all(value.type.HasField("tensor_type") for value in inputs):
        return []
    # Axes of one name and size change together.
    axes = {
        id(feeds[value.name]): [
            None if dim.HasField("dim_value") or not size else (dim.dim_param, size)
            for dim, size in zip(value.type.tensor_type.shape.dim, feeds[value.name].shape)
        ]
        for value in inputs
    }
    sizes = {axis: axis[1] for found in axes.values() for axis in found if axis}

    def varied(changes: dict[Any, int], seed: int) -> Any:
        generator = torch.Generator().manual_seed(seed)

        def fresh(x: torch.Tensor) -> torch.Tensor:
            shape: list[Any] = [
                changes.get(axis, size) for axis, size in zip_longest(axes.get(id(x), ()), x.shape)
            ]
            return sample(x, shape, x.dtype, "fresh", generator).to(x.device)

        return with_tensors(example, fresh)

    choices: list[list[dict[Any, int]]] = [[{}], list(other_sizes(sizes))] if sizes else [[{}]]
    return [(varied(*pair) for pair in product(changes, range(2))) for changes in choices]


def _input_trees(model: nn.Module, interface: Interface) -> Iterator[dict[str, Any]]:
    """Inputs with sizes. If the smallest guess fails, tracing tries the others, which takes no memory."""
    yield next(candidates(model, interface, (), None, None)).trees
    with suppress(ExportError):
        traced = capture(model, training=False).program.interface
        assert traced is not None
        yield traced.inputs


def _sample(model: nn.Module, trees: dict[str, Any]) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(0)
    device = next(model.parameters(), torch.empty(0)).device

    def tensor(spec: Any) -> Any:
        if type(spec) is not TensorSpec:
            return spec
        values = torch.randn(spec.example or (), generator=generator)
        if not (spec.dtype.is_floating_point or spec.dtype.is_complex):
            # These are valid as ids, masks and indices alike. A short list may hold lengths or sizes.
            values = values > -0.5 if values.ndim > 1 and values.shape[-1] > 4 else torch.ones_like(values)
            if values.ndim > 1:
                values[..., :1] = 1
        return values.to(device, spec.dtype)

    return from_tree(trees, tensor)  # type: ignore[no-any-return]


def _with_real_ids(model: nn.Module, example: dict[str, Any]) -> dict[str, Any]:
    """An input that goes straight into embeddings is drawn from all the rows that they have."""
    if not any(isinstance(module, nn.Embedding) for module in model.modules()):
        return example
    lookups = [call for call in observe(model, example, keep=True).calls if type(call.module) is nn.Embedding]
    generator = torch.Generator().manual_seed(0)

    def widened(ids: torch.Tensor) -> torch.Tensor:
        if ids.dtype not in (torch.int32, torch.int64) or ids.all():
            return ids
        values = ids.flatten().tolist()
        rows = [
            cast(nn.Embedding, call.module).num_embeddings
            for call in lookups
            if call.inputs[0].flatten().tolist() == values
        ]
        return torch.randint(min(rows), ids.shape, generator=generator).to(ids) if rows else ids

    return with_tensors(example, widened)  # type: ignore[no-any-return]
