"""`freeze` and `unfreeze`: turning training off and on for parts of a model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from roundtrip.codegen.classes import generate, recipe_of
from roundtrip.edit.core.account import Account
from roundtrip.edit.core.draft import Draft, as_list, editing
from roundtrip.edit.core.refusals import Refused, listed
from roundtrip.edit.core.tapes import places, reads_of
from roundtrip.ir.layers import LAYERS
from roundtrip.ir.program import ClassSpec
from roundtrip.ir.tape import ModuleCall

Paths = str | Sequence[str] | None


def freeze(
    model: nn.Module,
    path: Paths = None,
    *,
    up_to: str | None = None,
    example: Any = None,
    dry_run: bool = False,
) -> Account:
    """Stop training the whole model or parts of it.

    Their BatchNorm layers stay in eval mode from now on, also after `model.train()`, `save` and `load`.

    Args:
        path: A module or a tensor, or several.
        up_to: A module. It is frozen with all that runs before it.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    >>> account = roundtrip.edit.freeze(model, ["0", "1"])
    >>> model.train()[1].training
    False
    """
    with editing(model, _request("freeze", path, up_to), example, dry_run) as draft:
        parameters, norms = _chosen(draft, path, up_to)
        for parameter in parameters:
            parameter.requires_grad = False
        for norm in norms:
            vars(norm).update(train=partial(_stay_in_eval, norm), training=False)
        draft.account.notes += [f"norms that keep their statistics: {len(norms)}"] if norms else []
    return draft.account


def unfreeze(
    model: nn.Module,
    path: Paths = None,
    *,
    up_to: str | None = None,
    example: Any = None,
    dry_run: bool = False,
) -> Account:
    """Train the whole model or parts of it again. It takes the arguments of `freeze`.

    A constant, such as a Fourier basis, stays a buffer unless `path` names it, or names a loaded module that
    has no parameters. It then becomes a parameter.

    >>> model = nn.Linear(4, 2).requires_grad_(False)
    >>> roundtrip.edit.unfreeze(model)
    unfreeze the model:
      trainable: 0 -> 10
    """
    with editing(model, _request("unfreeze", path, up_to), example, dry_run) as draft:
        _make_parameters(draft, [] if path is None else as_list(path))
        parameters, norms = _chosen(draft, path, up_to)
        for parameter in parameters:
            parameter.requires_grad = parameter.is_floating_point() or parameter.is_complex()
        for norm in norms:
            vars(norm).pop("train", None)
        # A momentum of 0 marks one whose statistics the file has lost. `restore_norms` measures them.
        norms = {norm for norm in norms if getattr(norm, "momentum", None) != 0}
        for module in model.modules():
            _release(module, norms)
        for norm in norms:
            norm.train(model.training)
        draft.account.notes += [f"norms that update their statistics: {len(norms)}"] if norms else []
    return draft.account


def _tensor_at(draft: Draft, path: str) -> Tensor | None:
    above, _, name = path.rpartition(".") if isinstance(path, str) else ("", "", "")
    if not draft.is_path(above):
        return None
    module = draft.find(above)
    return (module._parameters | module._buffers).get(name)


def _make_parameters(draft: Draft, paths: Sequence[str]) -> None:
    """Turn the buffers that these paths ask for into parameters, in each module that shares them."""
    modules = list(draft.model.modules())
    statistics = {x for m in modules if hasattr(m, "track_running_stats") for x in m.buffers(recurse=False)}
    chosen: set[Tensor] = set()
    for path in paths:
        if (tensor := _tensor_at(draft, path)) is not None:
            if tensor in statistics or not (tensor.is_floating_point() or tensor.is_complex()):
                raise Refused(
                    f"`{path}` has no gradient", "Name a tensor of floats that is no running statistic."
                )
            chosen.add(tensor)
        elif path and recipe_of(type(draft.model)) and not list(draft.find(path).parameters()):
            stored = draft.find(path).state_dict(keep_vars=True).values()
            chosen.update(x for x in stored if x.is_floating_point() and x not in statistics)
    made = {x: nn.Parameter(x) for x in chosen if not isinstance(x, nn.Parameter)}
    for module in modules if made else ():
        for name, buffer in list(module._buffers.items()):
            if buffer in made:
                del module._buffers[name]
                # Not in place, so that the edit can be undone.
                module._non_persistent_buffers_set = module._non_persistent_buffers_set - {name}
                module._parameters[name] = made[buffer]


def _stay_in_eval(norm: nn.Module, mode: bool = True) -> nn.Module:
    return type(norm).train(norm, False)


def _release(module: nn.Module, norms: set[nn.Module]) -> None:
    """Regenerate the class of a loaded module that holds one of these norms in eval mode."""
    if (recipe := recipe_of(type(module))) and (old := recipe.class_spec).keep_eval:
        new = replace(old, keep_eval=tuple(p for p in old.keep_eval if module.get_submodule(p) not in norms))
        if new != old:
            is_stock = new == ClassSpec(recipe.layer)
            module.__class__ = LAYERS[recipe.layer] if is_stock else generate(replace(recipe, class_spec=new))


def _request(verb: str, path: Paths, up_to: str | None) -> str:
    parts = [*([listed(as_list(path))] if path else []), *([f"up to `{up_to}`"] if up_to else [])]
    return f"{verb} {' and '.join(parts) or 'the model'}"


def _chosen(draft: Draft, path: Paths, up_to: str | None) -> tuple[set[nn.Parameter], set[nn.Module]]:
    paths = as_list(path) if path is not None else [] if up_to is not None else [""]
    tensors: set[Any] = {_tensor_at(draft, outer) for outer in paths}
    outers = [draft.find(outer) for outer in paths if _tensor_at(draft, outer) is None]
    modules = {module for outer in outers for module in outer.modules()}
    if up_to is not None:
        draft.covers_all_calls = True
        last, known = set(draft.find(up_to).modules()), draft.captured.modules
        steps = [place.step for place in places(draft.roots[-1])]
        ends = [
            at for at, step in enumerate(steps) if isinstance(step, ModuleCall) and known[step.path] in last
        ]
        if not ends:
            raise Refused(f"`{up_to}` is never called", "Name a module that runs, or give it as `path`.")
        for step in steps[: ends[-1] + 1]:
            tensors.update(value.tensor for value in reads_of(step))
            modules.update([known[step.path]] if isinstance(step, ModuleCall) else [])
        modules |= last
    tensors.update(parameter for module in modules for parameter in module.parameters(recurse=False))
    norms = {module for module in modules if getattr(module, "track_running_stats", False)}
    return {tensor for tensor in tensors if isinstance(tensor, nn.Parameter)}, norms
