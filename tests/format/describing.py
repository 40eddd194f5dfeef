"""What a frozen file's model has to be and do, as JSON."""

from hashlib import sha256

import torch

from roundtrip.ir.graph import map_tree
from roundtrip.onnx.dtypes import to_numpy
from roundtrip.testing.seeded_run import run, tensors_of


def structure(model):
    """These facts are exact."""
    first = {}
    modules = {
        path: {"class": type(module).__name__, "same as": first.setdefault(id(module), path)}
        for path, module in model.named_modules(remove_duplicate=False)
    }
    tensors = {
        name: {
            "same as": first.setdefault(id(tensor), name),
            "memory of": first.setdefault(("memory", tensor.untyped_storage().data_ptr()), name),
            "kind": [type(tensor).__name__, str(tensor.dtype), tensor.requires_grad],
            "layout": [list(tensor.shape), list(tensor.stride())],
            "bits": sha256(to_numpy(tensor).tobytes()).hexdigest()[:16],
        }
        for name, tensor in tensors_of(model).items()
    }
    return {
        "modules": list(modules.items()),
        "tensors": list(tensors.items()),
        "keys": list(model.state_dict()),
    }


def behaviour(model, example, training):
    """The numbers in these may differ in their last places from one processor to another."""
    result = run(model, example, training)
    found = {
        "outline": repr(map_tree(lambda x: (x.dtype, *x.shape) if torch.is_tensor(x) else x, result.output)),
        "results": [_numbers(tensor) for tensor in result.tensors],
    }
    if training:
        found["buffers"] = {name: _numbers(result.state[name]) for name, _ in model.named_buffers()}
        found["gradients"] = {name: _numbers(x) for name, x in result.gradients.items() if x is not None}
    return found


def _numbers(tensor):
    parts = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return [float(f"{number:.7g}") for number in parts.flatten().tolist()]
