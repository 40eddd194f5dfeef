"""The user's examples and calibration data, as feeds for the graph."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from roundtrip.errors import ExportError
from roundtrip.exporters.precision.protos import Feeds
from roundtrip.ir.graph import leaves
from roundtrip.ir.program import TensorSpec
from roundtrip.tracer import Captured
from roundtrip.tracer.batches import calls_in_batches
from roundtrip.tracer.containers import tensors_in
from roundtrip.tracer.inputs import split_example
from roundtrip.tracer.introspection.parameters import by_name


def example_feeds(captured: Captured, examples: Sequence[Any]) -> Iterator[Feeds]:
    for example in examples:
        feeds = _feeds(captured, *split_example(example))
        if all(item is not None for item in feeds.values()):
            yield {spec.name: item for spec, item in feeds.items()}


def calibration_feeds(captured: Captured, batches: Any) -> Iterator[Feeds]:
    """Each batch is checked here, for a plainer message than onnxruntime's."""
    count = 0
    for count, (args, kwargs) in enumerate(calls_in_batches(captured.modules[""], batches), 1):
        feeds = _feeds(captured, args, kwargs)
        for spec, item in feeds.items():
            if fault := _fault(spec, item):
                raise ExportError(
                    f"in batch {count} of `calibration`, `{spec.name}` {fault}. "
                    "Give batches such as the model is called with."
                )
        yield {spec.name: item for spec, item in feeds.items()}
    if not count:
        raise ExportError("`calibration` has no batches. Give some, or leave it out for dynamic int8.")


def _feeds(captured: Captured, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[TensorSpec, Any]:
    """None for an input that the call lacks."""
    assert captured.program.interface is not None
    given, feeds = by_name(captured.modules[""], args, kwargs), dict[TensorSpec, Any]()
    for key, tree in captured.program.interface.inputs.items():
        specs = leaves(tree, TensorSpec)
        item = given.get(key, kwargs.get(tree.name) if type(tree) is TensorSpec else None)
        if type(tree) is dict and isinstance(item, dict):
            item = [item.get(name) for name in tree]
        tensors: list[Any] = [tensor.detach().cpu() for tensor in tensors_in(item)]
        if type(tree) is TensorSpec and "sequence" in tree.wrappers:
            tensors = [tensors]
        feeds |= zip(specs, tensors if len(tensors) == len(specs) else [None] * len(specs))
    return feeds


def _fault(spec: TensorSpec, item: Any) -> str | None:
    if not isinstance(item, torch.Tensor):
        return "is missing" if item is None else None
    if item.dtype != spec.dtype:
        return f"is {item.dtype}, and the graph takes {spec.dtype}"
    if spec.shape is not None and (
        item.ndim != len(spec.shape)
        or any(type(size) is int and size != own for size, own in zip(spec.shape, item.shape))
    ):
        return f"has the shape {tuple(item.shape)}, and the graph takes {spec.shape}"
    return "has NaN in it" if item.isnan().any() else None
