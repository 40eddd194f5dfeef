"""The user's data as calls of a model: a list of examples, a generator or a DataLoader."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from roundtrip.ir.interface import interface_of
from roundtrip.ir.program import TensorSpec
from roundtrip.tracer.containers import copied
from roundtrip.tracer.inputs import split_example
from roundtrip.tracer.introspection.parameters import parameters_of


def calls_in_batches(model: nn.Module, batches: Any) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """Each batch's arguments, on the model's device. What it has beyond the inputs, such as labels, goes."""
    device = next((tensor.device for tensor in chain(model.parameters(), model.buffers())), None)
    count: int | None
    if known := interface_of(model):
        count, first = len(known.inputs), next(iter(known.inputs.values()), None)
        names = {*known.inputs, *(x.name for x in known.inputs.values() if type(x) is TensorSpec)}
    else:
        parameters, first = parameters_of(model), None
        count = None if any(p.kind is p.VAR_POSITIONAL for p in parameters) else len(parameters)
        names = set() if any(p.kind is p.VAR_KEYWORD for p in parameters) else {p.name for p in parameters}

    def moved(item: Any) -> Any:
        is_data = isinstance(item, torch.Tensor | np.ndarray)
        return torch.as_tensor(item, device=device).detach().clone() if is_data else item

    is_one = isinstance(batches, torch.Tensor | np.ndarray | Mapping) or not isinstance(batches, Iterable)
    for batch in [batches] if is_one else batches:
        # A DataLoader gives a list where its dataset gives a tuple.
        args, kwargs = split_example(
            tuple(batch) if type(batch) is list and type(first) is not list else batch
        )
        taken = {name: item for name, item in kwargs.items() if name in names}
        yield copied((args[:count], taken or kwargs), moved)
