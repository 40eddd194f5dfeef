"""The differences between a model and its loaded copy, found through torch's own interface.

None of this uses `compare` or the Program, so that a fault there cannot hide itself.
"""

import inspect
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

from roundtrip.closeness import largest_difference
from roundtrip.ir.graph import leaves, map_tree
from roundtrip.nn import Fused
from roundtrip.nn.calls import HookedMethod
from roundtrip.testing.seeded_run import SeededRun, restoring, run, same_bits, tensors_of


def tree_differences(model: nn.Module, back: nn.Module) -> Iterator[str]:
    ours, theirs = (_sharing(dict(side.named_modules(remove_duplicate=False))) for side in (model, back))
    if ours != theirs:
        yield f"the modules are {theirs}, not {ours}"


def layer_differences(model: nn.Module, back: nn.Module) -> Iterator[str]:
    with restoring(model):
        stays_training = {path: module.training for path, module in model.eval().named_modules()}
    for (path, ours), theirs in zip(model.named_modules(), back.modules()):
        label, kind = path or "the root", type(theirs)
        if theirs.training != stays_training[path]:
            yield f"{label} is in {'train' if theirs.training else 'eval'} mode"
        # What a hook does becomes part of the `forward` of a subclass.
        hooked = ours._forward_hooks or ours._forward_pre_hooks or "forward" in vars(ours)
        if kind.__name__ != type(ours).__name__:
            yield f"{label} is a {kind.__name__}, not a {type(ours).__name__}"
        elif _is_stock(type(ours)) and not hooked and kind is not type(ours):
            yield f"{label} is a generated {kind.__name__}, not the stock one"
        if not kind.__module__.startswith(("torch.", "roundtrip.")):
            yield f"{label} needs the module {kind.__module__}"
        if (
            "forward" in vars(kind)
            and not _is_stock(kind)
            and "def forward" not in inspect.getsource(kind.forward)
        ):
            yield f"the source of {label} cannot be read"
        for name, setting in vars(theirs).items():
            if not (name.startswith("_") or name == "training" or isinstance(setting, Tensor | HookedMethod)):
                original = getattr(ours, name, None)
                if not _agrees(setting, original):
                    yield f"{name} of {label} is {setting!r}, not {original!r}"


def weight_differences(model: nn.Module, back: nn.Module) -> Iterator[str]:
    if (keys := list(back.state_dict())) != list(model.state_dict()):
        yield f"the state_dict has {keys}, not {list(model.state_dict())}"
    ours, theirs = tensors_of(model), tensors_of(back)
    # State that the model carries in plain attributes comes back as buffers outside the `state_dict`.
    for name in dict(back.named_buffers()).keys() - ours.keys() - set(keys):
        del theirs[name]
    if _sharing(ours) != _sharing(theirs):
        yield f"the tensors are {_sharing(theirs)}, not {_sharing(ours)}"
        return
    for name, a in ours.items():
        b = theirs[name]
        if not same_bits(a, b):
            yield f"{name} has other values or another dtype"
        if (isinstance(a, nn.Parameter), a.requires_grad) != (isinstance(b, nn.Parameter), b.requires_grad):
            yield f"{name} is a {type(b).__name__} with requires_grad={b.requires_grad}"
        dense = a.permute(sorted(range(a.ndim), key=a.stride, reverse=True)).is_contiguous()
        if dense and a.numel() and a.stride() != b.stride():
            yield f"the strides of {name} are {b.stride()}, not {a.stride()}"


def run_differences(ours: SeededRun, theirs: SeededRun, tolerance: float = 0) -> Iterator[str]:
    structures = [
        map_tree(lambda x: "tensor" if isinstance(x, Tensor) else x, r.output) for r in (ours, theirs)
    ]
    if repr(structures[0]) != repr(structures[1]):
        yield f"it returns {structures[1]}, not {structures[0]}"
        return
    yield from _unequal(
        "result {}", dict(enumerate(ours.tensors)), dict(enumerate(theirs.tensors)), tolerance
    )
    state = {name: theirs.state.get(name) for name in ours.state}
    yield from _unequal("after the call, {}", ours.state, state, tolerance)
    yield from _unequal("the gradient of {}", ours.gradients, theirs.gradients, tolerance)


def submodule_differences(model: nn.Module, back: nn.Module, example: Any, tolerance: float) -> Iterator[str]:
    """Call each custom submodule alone, with the first arguments that it gets inside the model."""
    calls: dict[str, tuple[Any, Any]] = {}

    def note(path: str) -> Any:
        def hook(module: nn.Module, *arguments: Any) -> None:
            # Objects such as caches become other parameters in the generated class.
            plain = Tensor | int | float | str | None
            if path not in calls and all(isinstance(leaf, plain) for leaf in leaves(arguments, object)):
                calls[path] = map_tree(lambda x: x.clone() if isinstance(x, Tensor) else x, arguments)

        return hook

    custom = {path: module for path, module in model.named_modules() if path and not _is_stock(type(module))}
    hooks = [
        module.register_forward_pre_hook(note(path), with_kwargs=True) for path, module in custom.items()
    ]
    try:
        if custom:
            run(model, example)
    finally:
        for hook in hooks:
            hook.remove()
    with restoring(model):
        for path, call in calls.items():
            # `run` restores the submodule's own parameters. Copying all each time would take quadratic time.
            with restoring(model, parameters=False):
                ours, theirs = (run(_Alone(side.get_submodule(path)), call) for side in (model, back))
            theirs.output = _without_sizes(theirs.output, ours.output)
            yield from (f"{path}: {difference}" for difference in run_differences(ours, theirs, tolerance))


def _without_sizes(result: Any, expected: Any) -> Any:
    """Dynamic sizes that a module returns inside an object of its own class come after its result."""

    def has_sizes(item: Any) -> bool:
        return type(item) is tuple and len(item) > 1 and all(type(size) is int for size in item[1:])

    return result[0] if has_sizes(result) and not has_sizes(expected) else result


class _Alone(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, args: Any, kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def _unequal(
    label: str, ours: Mapping[Any, Tensor | None], theirs: Mapping[Any, Tensor | None], tolerance: float
) -> Iterator[str]:
    for key in {**ours, **theirs}:
        a, b = ours.get(key), theirs.get(key)
        if a is None or b is None:
            yield from [] if a is b else [f"{label.format(key)} is {'missing' if b is None else 'new'}"]
        elif (a.dtype, a.shape) != (b.dtype, b.shape):
            yield f"{label.format(key)} is {b.dtype} {tuple(b.shape)}, not {a.dtype} {tuple(a.shape)}"
        elif not same_bits(a, b) and (distance := largest_difference(a.to_dense(), b.to_dense())) > tolerance:
            yield f"{label.format(key)} is off by {distance:.3g}"


def _sharing(named: Mapping[str, object]) -> list[str]:
    """The names in order. One that repeats an earlier object says which."""
    first: dict[int, str] = {}
    return [
        name if first.setdefault(id(item), name) == name else f"{name}={first[id(item)]}"
        for name, item in named.items()
    ]


def _is_stock(cls: type) -> bool:
    return cls is Fused or (
        cls.__module__.startswith("torch.nn.modules.") and "Parametrized" not in cls.__name__
    )


def _agrees(kept: Any, original: Any) -> bool:
    """A config comes back as data, without the fields that are private or are no data."""
    if isinstance(kept, Mapping):
        fields = original if isinstance(original, Mapping) else getattr(original, "__dict__", {})
        return all(
            _agrees(item, fields[key] if key in fields else getattr(original, str(key), None))
            for key, item in kept.items()
        )
    if isinstance(kept, list | tuple) and isinstance(original, list if isinstance(kept, list) else tuple):
        return len(kept) == len(original) and all(map(_agrees, kept, original))
    # A member of an enumeration comes back as its string or integer.
    return _spelt(kept) == _spelt(
        original.value if isinstance(original, Enum) and kept is not original else original
    )


def _spelt(setting: Any) -> str:
    plain = tuple(setting) if isinstance(setting, torch.Size) else setting
    return repr(map_tree(lambda x: x.item() if hasattr(x, "item") else x, plain))
