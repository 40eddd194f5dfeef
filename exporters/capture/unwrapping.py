"""The plain model inside torch's wrappers for compiling, checkpointing and distributed training."""

import functools
from typing import Any

import torch
from torch import nn

from roundtrip.errors import ExportError
from roundtrip.exporters.capture.twin import Twin

# By name, because importing these classes is slow. Each is given with the child that it wraps.
_WRAPPERS = {
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}
_SHARDED, _FLATTENED = "FSDPModule", "FullyShardedDataParallel"
_KNOWN = {*_WRAPPERS, _SHARDED, _FLATTENED}


def is_wrapped(model: nn.Module) -> bool:
    """Whether any of its modules is compiled, checkpointed, replicated or sharded."""
    return any(map(_wrapper_of, {type(module) for module in model.modules()}))


def unwrapped(model: nn.Module) -> nn.Module:
    """The model as it was before it was wrapped, with its present values. It is not changed.

    Shards are gathered on the CPU, so for a sharded model every rank has to call this.
    """
    model = _peeled(model)
    if not is_wrapped(model):
        return model
    for module in model.modules():
        if _wrapper_of(type(module)) == _SHARDED:
            # After a forward pass, it may hold gathered weights of lower precision.
            module.reshard()  # type: ignore[operator]
    twin = Twin(model, lambda *_: None)
    gathered: dict[torch.Tensor, nn.Parameter] = {}
    for module in twin.modules.values():
        state = vars(module)
        if _wrapper_of(type(module)) == _SHARDED:
            module.__class__ = type(module).__bases__[-1]
            for hooks in (module._forward_pre_hooks, module._forward_hooks):
                for key in [key for key, hook in hooks.items() if _is_fsdps(hook)]:
                    del hooks[key]
        state["_buffers"] = dict(module._buffers)
        state["_modules"] = {name: None if m is None else _peeled(m) for name, m in module._modules.items()}
        for name, weight in module._parameters.items():
            if weight is not None and hasattr(weight, "full_tensor"):
                if weight not in gathered:
                    gathered[weight] = nn.Parameter(weight.full_tensor().cpu(), weight.requires_grad)
                module._parameters[name] = gathered[weight]
        if isinstance(module, nn.RNNBase):
            module._flat_weights = [getattr(module, name, None) for name in module._flat_weights_names]
    return twin.root


def unwrapped_path(path: str) -> str:
    """A module's path without the steps through compiled and checkpointed wrappers."""
    steps = _WRAPPERS["OptimizedModule"], _WRAPPERS["ActivationWrapper"]
    return ".".join(name for name in path.split(".") if name not in steps)


def _peeled(module: nn.Module) -> nn.Module:
    wrapper = _wrapper_of(type(module))
    if wrapper == _FLATTENED:
        raise ExportError(f"cannot save a `{_FLATTENED}`, whose weights are flattened. Use `fully_shard`.")
    return _peeled(module.get_submodule(_WRAPPERS[wrapper])) if wrapper in _WRAPPERS else module


def _wrapper_of(cls: type) -> str | None:
    names = (base.__name__ for base in cls.__mro__ if base.__module__.startswith("torch."))
    return next((name for name in names if name in _KNOWN), None)


def _is_fsdps(hook: Any) -> bool:
    function = hook.func if isinstance(hook, functools.partial) else hook
    return str(getattr(function, "__module__", "")).startswith("torch.distributed.fsdp")
