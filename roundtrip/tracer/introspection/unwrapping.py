"""The plain model inside torch's wrappers for compiling, checkpointing and distributed training."""

import functools
from collections import OrderedDict
from operator import is_
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from roundtrip.errors import ExportError

# By name, because importing these classes is slow. Each is given with the child that it wraps.
_WRAPPERS = {
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}
_SHARDED, _FLATTENED = "FSDPModule", "FullyShardedDataParallel"
_originals: WeakKeyDictionary[nn.Module, nn.Module] = WeakKeyDictionary()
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
    copies: dict[nn.Module, nn.Module] = {}
    gathered: dict[torch.Tensor, nn.Parameter] = {}

    def plain(module: nn.Module) -> nn.Module:
        """The module itself if nothing in it is wrapped, since closures and hooks point at it."""
        module = _peeled(module)
        if module not in copies:
            children = {
                name: None if child is None else plain(child) for name, child in module._modules.items()
            }
            weights = {name: whole(weight) for name, weight in module._parameters.items()}
            members = [*module._modules.values(), *module._parameters.values()]
            is_same = all(map(is_, [*children.values(), *weights.values()], members))
            is_kept = is_same and _wrapper_of(type(module)) != _SHARDED
            copies[module] = module if is_kept else _copy(module, children, weights)
        return copies[module]

    def whole(weight: Any) -> Any:
        if hasattr(weight, "full_tensor") and weight not in gathered:
            gathered[weight] = nn.Parameter(weight.full_tensor().cpu(), weight.requires_grad)
        return gathered.get(weight, weight)

    return plain(model)


def _copy(module: nn.Module, children: dict[str, Any], weights: dict[str, Any]) -> nn.Module:
    is_sharded = _wrapper_of(type(module)) == _SHARDED
    copy: nn.Module = object.__new__(type(module).__bases__[-1] if is_sharded else type(module))
    state = vars(copy)
    for name, item in vars(module).items():
        is_own_method = isinstance(item, MethodType) and item.__self__ is module
        state[name] = MethodType(item.__func__, copy) if is_own_method else item
    state.update(_modules=children, _parameters=weights, _buffers=dict(module._buffers))
    for name in ("_forward_pre_hooks", "_forward_hooks"):
        state[name] = OrderedDict((key, hook) for key, hook in state[name].items() if not _is_fsdp_hook(hook))
    if isinstance(copy, nn.RNNBase):
        copy._flat_weights = [getattr(copy, name, None) for name in copy._flat_weights_names]
    _originals[copy] = module
    return copy


def originals_of(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """For each module that `unwrapped` has copied, the copy. Closures still read the original's mode."""
    return {_originals[copy]: copy for copy in model.modules() if copy in _originals} if _originals else {}


def set_mode(model: nn.Module, training: bool) -> None:
    """Call the model's own `train` or `eval`."""
    model.train() if training else model.eval()
    for original, copy in originals_of(model).items():
        original.training = copy.training


def to_eval(model: nn.Module) -> None:
    """A model that is in eval mode is taken as it is, whatever its `eval` would do again."""
    if any(module.training for module in model.modules()):
        set_mode(model, False)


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


def _is_fsdp_hook(hook: Any) -> bool:
    function = hook.func if isinstance(hook, functools.partial) else hook
    return str(getattr(function, "__module__", "")).startswith("torch.distributed.fsdp")
