"""Layers that tracing alone would get wrong, mostly because their sizes depend on data."""

import traceback
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from roundtrip import _torch
from roundtrip.ir.tape import ALIAS, Dim, Var
from roundtrip.tracer.builtin_patches import shadow
from roundtrip.tracer.deferred import undeferred
from roundtrip.tracer.introspection.torch_state import redispatch
from roundtrip.tracer.run import EXTRA_PATCHES
from roundtrip.tracer.tracer import EXTENSIONS, Tracer
from roundtrip.tracer.undo import redirect
from roundtrip.tracer.unknown_sizes import record, unknown_size

_PACK = "torch._pack_padded_sequence"


def _pack(tracer: Tracer, x: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> Any:
    shape, rows, steps = _shape(tracer, x), unknown_size(tracer), unknown_size(tracer)
    tracer.sizes.equate(shape[0 if batch_first else 1], _shape(tracer, lengths)[0], tracer.need())
    results = Var(x.dtype, (rows, *shape[2:])), Var(torch.int64, (steps,))
    return record(tracer, _PACK, tracer.tree((x, lengths, batch_first)), {}, results)


def _pad(tracer: Tracer, data: torch.Tensor, batch_sizes: torch.Tensor, *settings: Any) -> Any:
    batch_first, _, total = tracer.tree(settings)
    batch, steps = _batch(tracer, batch_sizes), total.expr if type(total) is Var else total
    outer = (batch, steps) if batch_first else (steps, batch)
    results = Var(data.dtype, (*outer, *_shape(tracer, data)[1:])), Var(torch.int64, (batch,))
    return record(
        tracer, "torch._pad_packed_sequence", tracer.tree((data, batch_sizes, *settings)), {}, results
    )


def _pad_sequence(
    tracer: Tracer, sequences: Any, batch_first: bool, value: float, side: str = "right"
) -> Any:
    with tracer:
        longest, rows = reduce(torch.sym_max, [x.size(0) for x in sequences]), []
        for x in sequences:
            missing = longest - x.size(0)
            ends = (missing, 0) if side == "left" else (0, missing)
            rows.append(F.pad(x, (0, 0) * (x.ndim - 1) + ends, value=value).type_as(sequences[0]))
        return torch.stack(rows, 0 if batch_first else 1)


def _subscript(tracer: Tracer, index: Any) -> Any:
    """`x[range(n), labels]` picks what `x[torch.arange(n), labels]` does."""
    with tracer:
        return tuple(map(undeferred, index)) if type(index) is tuple else undeferred(index)


def _setitem(tracer: Tracer, x: torch.Tensor, index: Any, value: Any) -> Any:
    return tracer.call(torch.Tensor.__setitem__, (x, _subscript(tracer, index), value), {})


def _getitem(tracer: Tracer, x: torch.Tensor, index: Any) -> Any:
    item = tracer.call(torch.Tensor.__getitem__, (x, _subscript(tracer, index)), {})
    if tracer.frame.call.stock and isinstance(tracer.frame.module, nn.RNNBase) and x.dtype == torch.int64:
        # A recurrent layer takes `batch_sizes[0]` for the size of its state.
        return tracer.numbers.number(int, _batch(tracer, x), "Tensor.item", item)
    return item


def _one_hot(tracer: Tracer, tensor: torch.Tensor, num_classes: Any = -1) -> Any:
    count = tracer.tree(num_classes)
    classes = count.expr if type(count) is Var else unknown_size(tracer) if count == -1 else count
    result = Var(torch.int64, (*_shape(tracer, tensor), classes))
    args = (tracer.value(tensor),) if count == -1 else (tracer.value(tensor), count)
    return record(tracer, "F.one_hot", args, {}, [result], single=True)


def _l1_loss(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    # torch does not pass `weight` to a function mode, so read it from torch's frame.
    caller = next(frame for frame, _ in traceback.walk_stack(None) if frame.f_code is F.l1_loss.__code__)
    return tracer.call(F.l1_loss, args, kwargs | {"weight": caller.f_locals["weight"]})


def _shape_as_tensor(tracer: Tracer, x: torch.Tensor) -> Any:
    result = Var(torch.int64, (x.ndim,))
    return record(tracer, "torch._shape_as_tensor", (tracer.sized(x),), {}, [result], single=True)


def _triplet_loss(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    function = F.triplet_margin_with_distance_loss
    if kwargs.get("distance_function") is None:
        return tracer.call(function, args, kwargs)
    # The distance is the model's own code.
    return _from_within(function, tracer, *args, **kwargs)


def _from_within(function: Any, tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    """Record the calls that one of torch's Python functions makes, in place of its own."""
    with tracer:
        return redispatch(function, args, kwargs)


def _cross_map_norm(tracer: Tracer, x: torch.Tensor, size: int, alpha: float, beta: float, k: float) -> Any:
    """torch's own version resizes tensors in place. Its window always includes the first channel."""
    if not tracer.frame.call.stock:
        raise tracer.refusal("it calls the function behind `nn.CrossMapLRN2d`", "Use the layer itself.")
    channels = torch.arange(x.shape[1])
    window = ((channels[:, None] - channels).abs() < (size + 1) // 2) | (channels == 0)
    return x * (torch.einsum("cd,ndhw->nchw", window.to(x.dtype), x * x) * (alpha / size) + k) ** -beta


def _shape(tracer: Tracer, x: torch.Tensor) -> tuple[Dim, ...]:
    return tracer.value(x).shape or ()


def _batch(tracer: Tracer, batch_sizes: torch.Tensor) -> Dim:
    """How many sequences were packed."""
    step = tracer.value(batch_sizes).step
    while step and step.target == ALIAS:
        step = step.args[0].step
    if step is None or step.target != _PACK:
        raise tracer.refusal(
            "it is given a packed sequence",
            "Pass the padded batch and its lengths, and pack them in `forward`.",
        )
    return step.args[1].shape[0]


EXTENSIONS.update({_torch.pack_padded_sequence: _pack, _torch.pad_packed_sequence: _pad})
EXTENSIONS[_torch.pad_sequence] = _pad_sequence
EXTENSIONS.update({torch.Tensor.__getitem__: _getitem, torch.Tensor.__setitem__: _setitem})
EXTENSIONS.update({F.one_hot: _one_hot, F.l1_loss: _l1_loss})
EXTENSIONS.update(
    {_torch.shape_as_tensor: _shape_as_tensor, F.triplet_margin_with_distance_loss: _triplet_loss}
)
EXTRA_PATCHES.append(lambda tracer: redirect(_torch.CrossMapLRN2d, "apply", partial(_cross_map_norm, tracer)))
if _fused_loss := getattr(F, "linear_cross_entropy", None):
    EXTENSIONS[_fused_loss] = partial(_from_within, _fused_loss)
EXTRA_PATCHES.append(lambda tracer: shadow(vars(nn.modules.rnn)))
