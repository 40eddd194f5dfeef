"""All that a save must leave as it was, seen without any of roundtrip's own code."""

import gc
import pickle
import random
import sys
from contextlib import contextmanager, suppress

import numpy as np
import torch
import torch._dynamo  # Its import wraps `torch.manual_seed`, and torch imports it on first use.
import torch.utils.checkpoint
from torch import nn

PATCHED = [torch, torch.compiler, torch.autocast, nn.Module, nn.TransformerEncoder, nn.modules.rnn, random]
PATCHED += [torch.utils.checkpoint, torch.utils.checkpoint.CheckpointFunction]


def contents(item, depth=4):
    if isinstance(item, torch.Tensor):
        data = item.detach().clone().flatten().view(torch.uint8).numpy().tobytes()
        return (
            id(item),
            type(item),
            item.data_ptr(),
            item._version,
            item.requires_grad,
            item.grad is None,
            data,
        )
    if isinstance(item, dict | list | tuple | set) and depth:
        parts = item.items() if isinstance(item, dict) else enumerate(item)
        return id(item), type(item), [(key, contents(part, depth - 1)) for key, part in parts]
    return id(item)


def surroundings(model):
    homes = [*PATCHED, *{sys.modules.get(type(module).__module__, random) for module in model.modules()}]
    return {
        **{f"`{path}`": contents(vars(module)) for path, module in model.named_modules()},
        **{repr(home): {k: id(v) for k, v in vars(home).items() if callable(v)} for home in homes},
        "generators": (
            torch.get_rng_state().tolist(),
            random.getstate(),
            pickle.dumps(np.random.get_state()),
        ),
        "grad mode": (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch._C._is_fwd_grad_enabled(),
        ),
        "autocast": (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")),
        "modes": (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        "torch functions": torch._C._is_torch_function_enabled(),
        "dispatch": (repr(torch._C._dispatch_tls_local_include_set()), type(torch.ones(1) + 1)),
        "hooks": torch._C._autograd._top_saved_tensors_default_hooks(True),
        "python": (gc.isenabled(), sys.gettrace()),
    }


@contextmanager
def left_alone(model):
    before = surroundings(model)
    yield
    after = surroundings(model)
    assert [name for name in before if before[name] != after.get(name)] == []


def interrupted(call, moment, counts=lambda frame: True):
    """Raise KeyboardInterrupt as that many functions have begun or ended. Returns how many did."""
    count = 0

    def tick(frame, event, function):
        nonlocal count
        # Python handles no signal between the end of a `with` block and an `__exit__` that is written in C.
        if (event == "c_call" and function.__name__ == "__exit__") or not counts(frame):
            return
        count += 1
        if count - 1 == moment:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        try:
            sys.setprofile(tick)
            call()
        finally:
            sys.setprofile(None)
    return count
