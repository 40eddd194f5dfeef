"""A device that is not the CPU, for machines that have no other.

Its tensors keep their values on the CPU. As on a GPU, they do not mix with CPU tensors, other than scalars
and indices, and numpy cannot see them.
"""

from contextlib import contextmanager
from functools import partial

import torch
from torch.library import _scoped_library
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

# Every build of torch knows this type, and has no kernels for it.
DEVICE = torch.device("lazy", 0)
_aten = torch.ops.aten
_CROSSING = {_aten.copy_, _aten._to_copy, _aten._pack_padded_sequence}
_INDEXING = {_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_}


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"Remote({self.held})"

    def tolist(self):
        return self.held.tolist()

    def untyped_storage(self):
        return self.held.untyped_storage()

    def data_ptr(self):
        return self.held.data_ptr()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return return_and_correct_aliasing(func, args, kwargs or {}, _run(func, *args, **kwargs or {}))


def _run(func, *args, **kwargs):
    operands = (args[0], args[2:]) if func.overloadpacket in _INDEXING else (args, kwargs)
    strays = [x for x in tree_leaves(operands) if isinstance(x, torch.Tensor) and x.is_cpu and x.ndim]
    if strays and func.overloadpacket not in _CROSSING:
        raise RuntimeError(f"{func} got a CPU tensor of shape {tuple(strays[0].shape)} among others.")

    def local(item):
        if isinstance(item, torch.device) and item.type == DEVICE.type:
            return torch.device("cpu")
        return item.held if isinstance(item, Remote) else item

    result = func(*tree_map(local, args), **tree_map(local, kwargs))
    if func._schema.is_mutable and func.name().partition(".")[0].endswith("_"):
        return args[0]
    stays = (kwargs.get("device") or DEVICE).type == DEVICE.type
    return tree_map_only(torch.Tensor, Remote, result) if stays else result


@contextmanager
def pretend_device():
    with _scoped_library("_", "IMPL") as everything, _scoped_library("aten", "IMPL") as aten:
        everything.fallback(_run, "Lazy")
        # torch makes a tensor from a list with these, out of sight of `Remote` and of the fallback.
        for func in (_aten.copy_.default, _aten.lift_fresh.default):
            aten.impl(func, partial(_run, func), "Lazy")
        # It would fill an empty tensor, which a `Remote` cannot grow with.
        for func in (_aten.arange.default, _aten.arange.start, _aten.arange.start_step):
            aten.impl(func, partial(_run, func), "Lazy")
        yield DEVICE
