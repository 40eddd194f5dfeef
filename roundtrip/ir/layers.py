"""The closed table of stock layers: reading one's settings, and making one from them."""

import inspect
import json
from collections.abc import Callable, Collection
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

import roundtrip.nn
from roundtrip.ir import signatures
from roundtrip.ir.encoding import decode_fields, dumps, encode_fields, same
from roundtrip.ir.graph import LITERAL_TYPES, Attr, Tree, leaves, map_tree

Settings = dict[str, Tree]

_HOMES: dict[str, Any] = {"NonDynamicallyQuantizableLinear": nn.modules.linear, "Fused": roundtrip.nn}
LAYERS: dict[str, type[nn.Module]] = {
    name: layer
    for name in (entry.removeprefix("nn.") for entry in signatures.TABLE if entry.startswith("nn."))
    if (layer := getattr(_HOMES.get(name, nn), name, None))
}
LISTS = ("ModuleList", "Sequential")
CONTAINERS = (*LISTS, "Module", "ModuleDict", "ParameterList", "ParameterDict")

MODULE_STATE = frozenset(vars(nn.Module()))
# Deprecated spellings, and arguments that only give first values.
_NOT_SETTINGS = frozenset(
    {"self", "device", "dtype", "size_average", "reduce", "min_value", "max_value", "process_group"}
    | {"weight", "pos_weight", "modules", "parameters", "values"}
)


class NotStock(Exception):
    """A layer has been given state that its settings cannot express."""


def stock_base(cls: type) -> str:
    """The nearest stock layer that a class is or inherits from."""
    return next(base.__name__ for base in cls.__mro__ if LAYERS.get(base.__name__) is base)


def read_settings(module: nn.Module, layer: str) -> tuple[Settings, Settings]:
    """The constructor's keywords, and the attributes that then still differ."""
    try:
        reader = _READERS.get(layer)
        settings = _literal(reader(module) if reader else _by_signature(module, layer))
        fresh, own = _fresh_attributes(layer, dumps(encode_fields(settings))), vars(module)
        found = {name: _literal(own[name]) for name in fresh if own.get(name, fresh[name]) is not fresh[name]}
    except (AttributeError, KeyError, IndexError, TypeError, ValueError, AssertionError) as error:
        raise NotStock(str(error)) from error
    return settings, {name: item for name, item in found.items() if not same(item, fresh[name])}


def stock_attributes(layer: str, settings: Settings) -> Collection[str]:
    """The names of the literals that a layer's constructor sets."""
    return _fresh_attributes(layer, dumps(encode_fields(settings))).keys()


def construct(cls: type[nn.Module], settings: Settings, child: Callable[[str], Any]) -> nn.Module:
    """A layer with no storage and no random draws. `child` gives the modules that settings refer to."""
    layer = stock_base(cls)
    for name in settings:
        if name not in _table_defaults(layer):
            raise ValueError(f"{name!r:.60} is not a setting that `{layer}` can be given")
    if layer in _HOLDERS and not same(settings, _HOLDERS[layer]):
        raise ValueError(f"`{layer}` has other settings than {_HOLDERS[layer]}")
    settings = signatures.for_torch(f"nn.{layer}", _constructor(layer), 0, settings)
    if not settings:
        return cls()
    keywords: dict[str, Any] = {
        name: child(item.path) if type(item) is Attr else item for name, item in settings.items()
    }
    with _NoStorage():
        if not issubclass(cls, nn.RNNBase) or "dropout" not in keywords:
            blank = cls.__new__(cls)
            vars(blank)["reset_parameters"] = lambda: None
            cls.__init__(blank, **keywords)
            del vars(blank)["reset_parameters"]
            return blank
        # The warning about dropout in a single layer was given when the original was made.
        dropout, keywords["dropout"] = keywords["dropout"], 0.0
        recurrent = cls(**keywords)
        recurrent.dropout = float(dropout)
        return recurrent


class _NoStorage(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.empty, torch.zeros, torch.ones):
            return torch.empty(*args, device="meta")
        if func.__name__.endswith("_") and not func.__name__.endswith("__"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


def parameters_of(layer: str) -> dict[str, inspect.Parameter]:
    """The installed constructor's parameters that are settings."""
    return _parameters(layer, signatures.installed(f"nn.{layer}", _constructor(layer)))


@cache
def _parameters(layer: str, installed: tuple[signatures.Signature, ...]) -> dict[str, inspect.Parameter]:
    declared = inspect.signature(_constructor(layer)).parameters
    return {name: parameter for name, parameter in declared.items() if name in _table_defaults(layer)}


def _constructor(layer: str) -> Any:
    return (nn.RNNBase if layer in ("RNN", "LSTM", "GRU") else LAYERS[layer]).__init__


@cache
def _table_defaults(layer: str) -> dict[str, str | None]:
    """Each setting that the table has for a layer, and its default."""
    declared = signatures.parameters(signatures.overloads(f"nn.{layer}")[0])
    extra: dict[str, str | None] = {"nonlinearity": "'tanh'"} if layer == "RNN" else {}
    return {
        name: item for name, item in declared.items() if name not in _NOT_SETTINGS and name[0] not in "_*"
    } | extra


def _by_signature(module: nn.Module, layer: str, **known: Tree) -> Settings:
    settings = {}
    for name, parameter in parameters_of(layer).items():
        item = (
            known[name] if name in known else _has_bias(module) if name == "bias" else getattr(module, name)
        )
        # Keyword-only settings are torch's newest. Leaving out their defaults suits its older versions too.
        is_new = parameter.kind is parameter.KEYWORD_ONLY
        if not is_new or signatures.spelt(item) != _table_defaults(layer)[name]:
            settings[name] = item
    return settings


def _has_bias(module: nn.Module) -> bool:
    """It reads no attribute: a pruned bias has none once loaded, and `spectral_norm` would take a step."""
    own = vars(module) | module._parameters | module._buffers
    bias = own.get("bias", True)
    return bias if isinstance(bias, bool) else bias is not None or own.get("weight", 0) is None


def _literal(tree: Tree) -> Tree:
    def plain(leaf: Any) -> Any:
        if isinstance(leaf, torch.Size):
            return tuple(leaf)
        leaf = leaf.item() if isinstance(leaf, np.generic) else leaf
        if type(leaf) not in LITERAL_TYPES and type(leaf) is not Attr:
            raise TypeError(f"a {type(leaf).__name__} is not a literal")
        return leaf

    return map_tree(plain, tree)


@lru_cache(maxsize=4096)
def _fresh_attributes(layer: str, settings: str) -> Settings:
    fresh = construct(LAYERS[layer], decode_fields(json.loads(settings)), lambda _: nn.Identity())
    return {
        name: item
        for name, item in vars(fresh).items()
        if name not in MODULE_STATE
        and not name.startswith("_flat_weight")
        and all(type(leaf) in LITERAL_TYPES for leaf in leaves(item, object))
    }


def _recurrent(module: Any) -> Settings:
    layer = stock_base(type(module))
    settings = _by_signature(module, layer)
    del settings["mode"]
    if layer != "LSTM":
        del settings["proj_size"]
    return settings | ({"nonlinearity": module.nonlinearity} if layer == "RNN" else {})


def _transformer_layer(module: Any) -> Settings:
    named = {F.relu: "relu", F.gelu: "gelu"}
    return {
        "d_model": module.self_attn.embed_dim,
        "nhead": module.self_attn.num_heads,
        "dim_feedforward": module.linear1.out_features,
        "dropout": module.dropout.p,
        "activation": Attr("activation")
        if isinstance(module.activation, nn.Module)
        else named[module.activation],
        "layer_norm_eps": module.norm1.eps,
        "batch_first": module.self_attn.batch_first,
        "norm_first": module.norm_first,
        "bias": module.linear1.bias is not None,
    }


# These would clone their layer. They are made empty, and their children and attributes put in after.
_HOLDERS: dict[str, Settings] = {
    "TransformerEncoder": {"encoder_layer": None, "num_layers": 0, "enable_nested_tensor": False},
    "TransformerDecoder": {"decoder_layer": None, "num_layers": 0},
    "Transformer": {"custom_encoder": Attr("encoder"), "custom_decoder": Attr("decoder")},
}
_READERS: dict[str, Callable[[Any], Settings]] = {
    **dict.fromkeys(("RNN", "LSTM", "GRU"), _recurrent),
    **dict.fromkeys(("TransformerEncoderLayer", "TransformerDecoderLayer"), _transformer_layer),
    "PairwiseDistance": lambda m: _by_signature(m, "PairwiseDistance", p=m.norm),
    "MultiheadAttention": lambda m: _by_signature(
        m, "MultiheadAttention", bias=m.in_proj_bias is not None, add_bias_kv=m.bias_k is not None
    ),
    "AdaptiveLogSoftmaxWithLoss": lambda m: _by_signature(
        m, "AdaptiveLogSoftmaxWithLoss", cutoffs=m.cutoffs[:-1]
    ),
    "TripletMarginWithDistanceLoss": lambda m: _by_signature(
        m, "TripletMarginWithDistanceLoss", **{name: Attr(name) for name in m._modules}
    ),
    "Fused": lambda m: {"layer": Attr("layer"), "activation": Attr("activation")},
    **dict.fromkeys(_HOLDERS, lambda m: dict(_HOLDERS[stock_base(type(m))])),
}
