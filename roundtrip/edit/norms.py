"""`restore_norms` and `fold_norms`: a BatchNorm and the layer before it, apart for training or as one."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import nn

from roundtrip.codegen.classes import recipe_of
from roundtrip.codegen.describe import describe
from roundtrip.edit.core.account import Account
from roundtrip.edit.core.draft import Draft, as_list, editing
from roundtrip.edit.core.folded_norms import seem_folded
from roundtrip.edit.core.refusals import Refused, listed
from roundtrip.edit.core.regrouping import modules_by_spec, regroup
from roundtrip.edit.core.tapes import places, tensors_of
from roundtrip.edit.freeze import freeze, unfreeze
from roundtrip.ir.layers import LAYERS, stock_base
from roundtrip.ir.norm_placement import NORM_AFTER, NormPlaces, norm_in
from roundtrip.ir.tape import ModuleCall
from roundtrip.nn import Fused
from roundtrip.tracer.batches import calls_in_batches
from roundtrip.tracer.check.real_run import RealRun
from roundtrip.tracer.introspection.parameters import by_name
from roundtrip.tracer.introspection.unwrapping import to_eval
from roundtrip.tracer.model_state import ModelState
from roundtrip.tracer.undo import undoes

# A norm hides its filters' size from the outputs, but that size sets how far an optimiser's step turns them.
_FILTER_RMS = 0.2
# With fewer weights a filter is made larger. Otherwise SGD turns it faster than the statistics can follow.
_FEW_WEIGHTS = 60
# With torch's 0.1 the statistics lag behind the first steps, and a short run scores badly in eval mode.
_MOMENTUM = 0.3
_MORE_DATA = "Pass a few batches of the inputs that you will train on."


def restore_norms(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    layers: str | Sequence[str] | None = None,
    dry_run: bool = False,
) -> Account:
    """Put a BatchNorm back behind each convolution that an exporter seems to have folded one into.

    The outputs in eval mode stay the same, and the model then trains with its checkpoint's recipe.
    A BatchNorm whose statistics the file has lost, as Keras's do, is measured too, and leaves eval mode.

    Args:
        batches: Examples of the training data, or a DataLoader. The norms' statistics are measured on them.
        layers: The paths of the convolutions and linear layers that get one, in place of the guess.

    >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Identity(), nn.ReLU())
    >>> account = roundtrip.edit.restore_norms(model, [torch.randn(4, 3, 8, 8)])
    >>> type(model[1]).__name__
    'BatchNorm2d'
    """
    with editing(model, "restore norms", None, dry_run) as draft:
        calls = calls_in_batches(model, batches)
        if (first := next(calls, None)) is None:
            raise Refused("There is no batch to measure them on", _MORE_DATA)
        draft.covers_all_calls = True
        try:
            by_spec = modules_by_spec(draft)
        except Refused:
            # The model does not know its inputs, or fails at the sizes that were guessed for them.
            draft.examples = [by_name(model, *first)]
            by_spec = modules_by_spec(draft)
        specs = {module: spec for spec, module in by_spec.items()}
        room, usable = NormPlaces(draft.captured.program), _layers_with_channels_first(draft)
        usable = {layer for layer in usable if room.unit_of(specs[layer])}
        chosen = seem_folded(draft.captured) if layers is None else _named(draft, as_list(layers), usable)
        paths = draft.snapshots[0].paths
        moments = {layer: _Moments(paths[layer]) for layer in chosen if layer in usable}
        held = [norm for norm in _kept_in_eval(model) if layers is None and _lacks_statistics(norm)]
        inputs = {norm: _Moments(paths[norm]) for norm in held}
        _measure(model, chain([first], calls), moments | inputs)
        revived = {_revive(norm, seen) for norm, seen in inputs.items() if seen.count}
        biases = {layer: _trains(layer.weight if layer.bias is None else layer.bias) for layer in moments}
        made = {layer: describe(_split(layer, seen)).root for layer, seen in moments.items() if seen.count}
        modules = regroup(draft, lambda _: room.insert({specs[layer]: norm for layer, norm in made.items()}))
        draft.locator.heirs |= {layer: modules[norm] for layer, norm in made.items()}
        frozen = {modules[norm] for layer, norm in made.items() if _is_frozen(layer.weight, biases[layer])}
        freeze(model, [path for path, module in model.named_modules() if module in frozen])
        for layer, norm in made.items():
            modules[norm].get_parameter("bias").requires_grad = biases[layer]
        if revived:
            unfreeze(model, [path for path, module in model.named_modules() if module in revived])
        draft.finish()
        draft.account.notes.append(f"norms restored: {len(made) + len(revived)}")
        if left := [paths[layer] for layer in chosen if layer not in made]:
            draft.account.notes.append(f"not reached, tied, or not just called: {listed(left)}")
    return draft.account


def fold_norms(model: nn.Module, *, example: Any = None, dry_run: bool = False) -> Account:
    """Fold each BatchNorm into the convolution or linear layer whose result only it reads.

    The outputs in eval mode stay the same. In a list, an `nn.Identity` keeps the norm's index.
    Of a subclass that goes on after its norm, such as timm's `BatchNormAct2d`, the rest stays.

    >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))
    >>> account = roundtrip.edit.fold_norms(model, example=torch.randn(4, 3, 8, 8))
    >>> model[1]
    Identity()
    """
    with editing(model, "fold norms", example, dry_run) as draft:
        draft.covers_all_calls = True
        modules, usable = modules_by_spec(draft), _layers_with_channels_first(draft)
        room, followers = NormPlaces(draft.captured.program), {}
        for spec, layer in modules.items():
            if layer in usable and (sites := room.followers(spec)) and sites[0].callee:
                norm = modules[norm_in(sites[0].callee)]
                if norm.running_mean is not None:
                    _fold(layer, norm)
                    followers[spec] = sites
                    draft.locator.heirs |= {layer: None, norm: layer}
        regroup(draft, lambda _: room.remove(followers))
        draft.finish()
        draft.account.notes.append(f"norms folded: {len(followers)}")
        if left := [path for path, module in model.named_modules() if hasattr(module, "running_mean")]:
            draft.account.notes.append(f"norms that stay: {listed(left)}")
    return draft.account


def _trains(*tensors: Any) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _is_frozen(weight: Any, bias_trains: bool) -> bool:
    """A constant filter, such as a blur, has a bias that trains only if its norm did."""
    return not (weight.requires_grad if isinstance(weight, nn.Parameter) else bias_trains)


def _layers_with_channels_first(draft: Draft) -> set[nn.Module]:
    """Those whose results always have a batch axis and then the channels, as a BatchNorm takes them."""
    fits: dict[nn.Module, bool] = {}
    for root in (call.tape.root for call in (draft.captured, *draft.captured.further)):
        for call in (place.step for place in places(root) if isinstance(place.step, ModuleCall)):
            layer: Any = draft.captured.modules[call.path]
            if call.stock and stock_base(type(layer)) in NORM_AFTER:
                rank = len(tensors_of(call.result)[0].shape or ())
                fits[layer] = fits.get(layer, True) and rank == layer.weight.ndim
    return {layer for layer, is_fit in fits.items() if is_fit}


def _named(draft: Draft, paths: list[str], usable: set[nn.Module]) -> list[nn.Module]:
    found = [module.layer if type(module) is Fused else module for module in map(draft.inner, paths)]
    for path, layer in zip(paths, found):
        if layer not in usable:
            raise Refused(
                f"`{path}` takes no BatchNorm",
                "Name a convolution, or a linear layer on rows, whose weights nothing else reads.",
            )
    return found


class _Moments:
    """Each channel's mean and variance, over all the results of a layer or all the inputs of a norm."""

    def __init__(self, path: str) -> None:
        self.path, self.count = path, 0
        self.mean = self.variance = torch.zeros((), dtype=torch.float64)

    def add(self, layer: nn.Module, args: Any, y: torch.Tensor) -> None:
        y = args[0] if hasattr(layer, "running_mean") else y
        if not y.numel():
            return
        exact = y.to(torch.promote_types(y.dtype, torch.float32))
        variance, mean = (
            x.cpu().double() for x in torch.var_mean(exact, (0, *range(2, y.ndim)), correction=0)
        )
        if not variance.isfinite().all():
            raise Refused(f"`{self.path}` gives NaN or infinity on a batch", "Check the data.")
        count = y.numel() // y.size(1)
        self.count += count
        share, gap = count / self.count, mean - self.mean
        self.mean = self.mean + share * gap
        self.variance = (1 - share) * (self.variance + share * gap**2) + share * variance


@undoes
def _measure(model: nn.Module, calls: Iterator[Any], moments: dict[nn.Module, _Moments]) -> None:
    mode = RealRun(ModelState(model))
    for layer, seen in moments.items():
        if layer.weight.is_meta:
            raise Refused("Its weights are on the meta device", "Load it to one on which it runs.")
        layer.register_forward_hook(seen.add)
    with mode:
        to_eval(model)
    for at, (args, kwargs) in enumerate(calls if moments else ()):
        try:
            with torch.no_grad(), mode:
                model(*args, **kwargs)
        except (TypeError, ValueError, RuntimeError) as error:
            raise Refused(f"The model fails on batch {at}: {str(error).rstrip('.')}", _MORE_DATA) from error
    if lone := [seen.path for seen in moments.values() if seen.count == 1]:
        raise Refused(f"`{lone[0]}` has seen one value for each channel", _MORE_DATA)


def _split(layer: Any, seen: _Moments) -> Any:
    """Rescale a layer and take its bias. Returns the norm that makes up for both."""
    filters = _filters(layer)
    wanted = _FILTER_RMS * max(1, _FEW_WEIGHTS / filters[0, 0].numel())
    # A power of two changes no digit. An empty filter stays as it is.
    rms = filters.square().mean((2, 3)).sqrt().flatten()
    scale = torch.where(rms > torch.finfo(layer.weight.dtype).tiny, (wanted / rms).log2().round().exp2(), 1)
    norm: Any = LAYERS[NORM_AFTER[stock_base(type(layer))]](
        len(scale), momentum=_MOMENTUM, device=layer.weight.device, dtype=layer.weight.dtype
    )
    with torch.no_grad():
        norm.running_mean.copy_(scale * (seen.mean - _exact(layer.bias, 0)))
        norm.running_var.copy_(scale**2 * seen.variance)
        norm.weight.copy_((_exact(norm.running_var, 1) + norm.eps).sqrt() / scale)
        norm.bias.copy_(seen.mean)
    if not all(tensor.isfinite().all() for tensor in norm.state_dict().values()):
        raise Refused(f"The statistics of `{seen.path}` overflow its dtype", "Call `model.float()` first.")
    _scale_filters(layer, scale)
    del layer.bias  # It may be a buffer.
    layer.register_parameter("bias", None)
    return norm


def _kept_in_eval(model: nn.Module) -> Iterator[nn.Module]:
    for module in model.modules():
        if recipe := recipe_of(type(module)):
            yield from map(module.get_submodule, recipe.class_spec.keep_eval)


def _lacks_statistics(norm: Any) -> bool:
    """Whether it is a trainable BatchNorm that only scales and shifts, as `load` makes of Keras's."""
    is_norm = stock_base(type(norm)) in NORM_AFTER.values()
    is_fixed = is_norm and norm.momentum == 0 and norm.track_running_stats
    return bool(is_fixed and norm.affine and norm.weight.requires_grad)


def _revive(norm: Any, seen: _Moments) -> Any:
    """Give a norm the statistics of its inputs, and the weights that make up for them."""
    scale = _exact(norm.weight, 1) / (_exact(norm.running_var, 1) + norm.eps).sqrt()
    shift = _exact(norm.bias, 0) + scale * (seen.mean - _exact(norm.running_mean, 0))
    like = norm.weight.detach()
    norm.running_mean, norm.running_var, norm.momentum = seen.mean.to(like), seen.variance.to(like), 0.1
    if not norm.running_var.isfinite().all():
        raise Refused(f"The statistics of `{seen.path}` overflow its dtype", "Call `model.float()` first.")
    norm.weight = nn.Parameter((scale * (_exact(norm.running_var, 1) + norm.eps).sqrt()).to(like))
    norm.bias = nn.Parameter(shift.to(like))
    return norm


def _fold(layer: Any, norm: Any) -> None:
    scale = _exact(norm.weight, 1) / (_exact(norm.running_var, 1) + norm.eps).sqrt()
    bias = (_exact(layer.bias, 0) - _exact(norm.running_mean, 0)) * scale + _exact(norm.bias, 0)
    trains = _trains(layer.bias, layer.weight if norm.bias is None else norm.bias)
    _scale_filters(layer, scale)
    layer.bias = nn.Parameter(bias.to(layer.weight), trains)


def _exact(tensor: torch.Tensor | None, default: float) -> torch.Tensor:
    return torch.tensor(default, dtype=torch.float64) if tensor is None else tensor.detach().cpu().double()


def _filters(layer: Any) -> torch.Tensor:
    """Its weight as (groups, outputs of a group, inputs of a group, positions)."""
    weight, groups = _exact(layer.weight, 0), getattr(layer, "groups", 1)
    grouped = weight.reshape(groups, len(weight) // groups, weight.size(1), -1)
    return grouped.transpose(1, 2) if getattr(layer, "transposed", False) else grouped


def _scale_filters(layer: Any, scale: torch.Tensor) -> None:
    """Give a layer a new weight. A constant stays one."""
    old, filters = layer.weight, _filters(layer)
    scaled = filters * scale.view(*filters.shape[:2], 1, 1)
    scaled = scaled.transpose(1, 2) if getattr(layer, "transposed", False) else scaled
    new = torch.empty_like(old).copy_(scaled.reshape(old.shape))
    layer.weight = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
