"""The user's example as the file's model takes it. Other tools give that a flat list of tensors."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from roundtrip._torch import tree_map_only
from roundtrip.ir.calls import is_cache_tree
from roundtrip.ir.interface import interface_of
from roundtrip.ir.program import TensorSpec
from roundtrip.nn.caches import is_cache
from roundtrip.tracer.caches import cache_names, cache_tree
from roundtrip.tracer.containers import from_tree, tensors_in
from roundtrip.tracer.introspection.parameters import by_name

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_PAST = "past_key_values"
# What a decoder's file calls the arguments of the whole encoder-decoder.
_OF_DECODER = {
    "decoder_input_ids": "input_ids",
    "decoder_attention_mask": "attention_mask",
    "attention_mask": "encoder_attention_mask",
    "encoder_outputs": "encoder_hidden_states",
}


def copied(arguments: Arguments) -> Arguments:
    """A run may write into its inputs, and fills its cache."""

    def one(item: Any) -> Any:
        if not is_cache(item):
            return tree_map_only(Tensor, torch.clone, item)
        return copy.deepcopy(item, {id(x): x.detach().clone() for x in tensors_in(item)})

    return tuple(map(one, arguments[0])), {name: one(item) for name, item in arguments[1].items()}


def for_file(loaded: nn.Module, existing: nn.Module, arguments: Arguments) -> Arguments:
    """What the user's class fills in by itself, such as a mask or an empty cache, is filled in here too."""
    interface, named = interface_of(loaded), by_name(existing, *arguments)
    wanted = interface.inputs if interface else {}
    if not all(isinstance(item, TensorSpec) for item in wanted.values()):
        lacking = {name for name in wanted if named.get(name) is None}
        if not any(is_cache_tree(wanted[name]) for name in lacking):
            return arguments
    elif wanted.keys() <= {name for name, item in named.items() if isinstance(item, Tensor)}:
        return (), {name: named[name] for name in wanted}
    given = _by_file_name(named)

    def tensor(spec: Any) -> Any:
        if not isinstance(spec, TensorSpec):
            return spec
        return given[spec.name] if spec.name in given else _implied(spec, given)

    try:
        return (), {name: from_tree(tree, tensor) for name, tree in wanted.items()}
    except KeyError:
        return tuple(tensors_in(named)), {}


def _by_file_name(named: dict[str, Any]) -> dict[str, Tensor]:
    given: dict[str, Tensor] = {}
    for name, item in named.items():
        if is_cache(item):
            given |= zip(cache_names(cache_tree(item, lambda x: x), _PAST) or (), tensors_in(item))
        elif tensors := tensors_in(item):
            given[_OF_DECODER.get(name, name) if "encoder_outputs" in named else name] = tensors[0]
    return given


def _implied(spec: TensorSpec, given: dict[str, Tensor]) -> Tensor:
    """The input of this name in optimum's files. Raises `KeyError` for other names."""
    tokens = given["inputs_embeds" if "inputs_embeds" in given else "input_ids"]
    batch, length = tokens.shape[:2]
    pasts = [x for name, x in given.items() if name.startswith(_PAST) and ".encoder." not in name]
    seen = pasts[0].shape[-2] if pasts else 0
    positions = torch.arange(seen, seen + length, device=tokens.device)
    if spec.name.startswith(_PAST) and spec.shape and not pasts:
        sizes = [size if type(size) is int else 0 for size in spec.shape]
        # With no name for an axis, our own files say how long it was in the example.
        if spec.example and len(sizes) == 4:
            sizes[1::2] = spec.example[1::2]
        return tokens.new_zeros([sizes[0] or batch, *sizes[1:]], dtype=spec.dtype)
    if spec.name == "encoder_attention_mask":
        return tokens.new_ones(given["encoder_hidden_states"].shape[:2], dtype=spec.dtype)
    implied = {
        "attention_mask": tokens.new_ones(batch, seen + length),
        "token_type_ids": tokens.new_zeros(batch, length),
        "position_ids": positions.expand(batch, length),
        "cache_position": positions,
        "use_cache_branch": tokens.new_full([1] * len(spec.shape or ()), bool(pasts)),
    }
    return implied[spec.name].to(spec.dtype)
