"""Loading a `state_dict` whose layers are fused where the model's are not, or the other way round."""

import re
from collections import defaultdict
from typing import Any

from torch import nn

from roundtrip.nn.fused import Fused
from roundtrip.providers import provided

_IN_FUSED = re.compile(r"(.*)\.activation(\.\w+)")


def match_fusing(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A pre-hook of `load_state_dict` that renames the keys. Pickles name this function."""
    tensors = *model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)
    given = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
    own = {key for key, _ in tensors}
    missing, extra = own.difference(given), {key for key in given if key not in own}

    def rename(old: str, new: str) -> None:
        if old in extra and new in missing:
            state[prefix + new] = state.pop(prefix + old)
            extra.remove(old)
            missing.remove(new)

    for key in sorted(extra):
        rename(key, _own_key(model, key))
    if extra and any(map(_IN_FUSED.fullmatch, extra | missing)):
        # Only `forward` tells which of several activations follows which layer.
        for other, key in provided("keys_if_regrouped")(model):
            rename(other, key)
    for fused, plain in _activations(model, extra, missing):
        rename(fused, plain)
    for fused, plain in _activations(model, missing, extra):
        rename(plain, fused)


def _own_key(model: nn.Module, key: str) -> str:
    """The key with `layer` after each `Fused` of this model, and not after its other modules."""
    module: nn.Module | None = model
    names: list[str] = []
    for name in key.split("."):
        while isinstance(module, Fused) and name not in module._modules:
            module, names = module.layer, [*names, "layer"]
        if module is None or name != "layer" or name in module._modules:
            module, names = None if module is None else module._modules.get(name), [*names, name]
    return ".".join(names)


def _activations(model: nn.Module, fused: set[str], plain: set[str]) -> list[tuple[str, str]]:
    """Pairs of keys for an activation's own weight, such as a PReLU's, where only one pairing is possible."""
    pairs, homes = [], defaultdict(list)
    for key in fused:
        if found := _IN_FUSED.fullmatch(key):
            parent, dot, name = found[1].rpartition(".")
            # `unfuse` names it after its layer, and in a Sequential it comes next.
            places = [f"{found[1]}_activation"]
            if name.isdecimal() and isinstance(dict(model.named_modules()).get(parent), nn.Sequential):
                places.append(f"{parent}{dot}{int(name) + 1}")
            if place := next((place for place in places if place + found[2] in plain), None):
                pairs.append((key, place + found[2]))
            else:
                homes[parent + dot, found[2]].append(key)
    left = plain.difference(key for _, key in pairs)
    for (parent, role), keys in homes.items():
        beside = [key for key in left if re.fullmatch(rf"{re.escape(parent)}[^.]+{re.escape(role)}", key)]
        pairs += [(keys[0], beside[0])] if len(keys) == len(beside) == 1 else []
    return pairs
