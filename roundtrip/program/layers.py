"""The closed table of stock layers: reading one's settings, and making one from them."""

import inspect
import json
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from roundtrip.nn import Fused
from roundtrip.program.encoding import decode_fields, dumps, encode_fields, same
from roundtrip.program.graph import LITERAL_TYPES, Attr, Tree, leaves, map_tree

Settings = dict[str, Tree]

_ABSTRACT = ("Container", "RNNBase", "RNNCellBase", "NLLLoss2d", "LinearCrossEntropyLoss")
LAYERS: dict[str, type[nn.Module]] = {
    layer.__name__: layer
    for layer in [
        *(getattr(nn, name) for name in nn.modules.__all__ if name not in _ABSTRACT and "Lazy" not in name),
        nn.modules.linear.NonDynamicallyQuantizableLinear,
        Fused,
    ]
    if issubclass(layer, nn.Module)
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
    """A layer has been given something that its settings cannot say."""


def stock_base(cls: type) -> str:
    """The nearest stock layer that a class is or inherits from."""
    return next(base.__name__ for base in cls.__mro__ if LAYERS.get(base.__name__) is base)


def read_settings(module: nn.Module, layer: str) -> tuple[Settings, Settings]:
    """The constructor's keywords, and the attributes that then still differ."""
    try:
        reader = _READERS.get(layer)
        settings = _literal(reader(module) if reader else _by_signature(module, layer))
        fresh = _fresh_attributes(layer, dumps(encode_fields(settings)))
        found = {name: _literal(vars(module)[name]) for name in fresh if name in vars(module)}
    except (AttributeError, KeyError, IndexError, TypeError, ValueError, AssertionError) as error:
        raise NotStock(str(error)) from error
    return settings, {name: item for name, item in found.items() if not same(item, fresh[name])}


def construct(cls: type[nn.Module], settings: Settings, child: Callable[[str], Any]) -> nn.Module:
    """A layer with no storage and no random draws. `child` gives the modules that settings refer to."""
    if not settings:
        return cls()
    keywords = map_tree(lambda leaf: child(leaf.path) if type(leaf) is Attr else leaf, settings)
    with _Hollow():
        if not issubclass(cls, nn.RNNBase) or "dropout" not in keywords:
            blank = cls.__new__(cls)
            vars(blank)["reset_parameters"] = lambda: None
            cls.__init__(blank, **keywords)
            del vars(blank)["reset_parameters"]
            return blank
        # The warning about dropout in a single layer was given when the original was made.
        layer = cls(**keywords | {"dropout": 0.0})
        layer.dropout = float(keywords["dropout"])
        return layer


class _Hollow(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.empty, torch.zeros, torch.ones):
            return torch.empty(*args, device="meta")
        if func.__name__.endswith("_") and not func.__name__.endswith("__"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


@cache
def parameters_of(layer: str) -> dict[str, inspect.Parameter]:
    """The constructor's parameters that are settings."""
    cls = nn.RNNBase if layer in ("RNN", "LSTM", "GRU") else LAYERS[layer]
    return {
        name: parameter
        for name, parameter in inspect.signature(cls.__init__).parameters.items()
        if name not in _NOT_SETTINGS
        and not name.startswith("_")
        and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }


def _by_signature(module: nn.Module, layer: str, **known: Tree) -> Settings:
    settings = {}
    for name, parameter in parameters_of(layer).items():
        item = known[name] if name in known else getattr(module, name)
        if name == "bias" and not isinstance(item, bool):
            item = item is not None or getattr(module, "weight", 0) is None
        # Keyword-only settings are torch's newest. Leaving out their defaults suits its older versions too.
        if parameter.kind is not parameter.KEYWORD_ONLY or item != parameter.default:
            settings[name] = item
    return settings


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
    # These would clone their layer. They are made empty, and their children and attributes put in after.
    "TransformerEncoder": lambda m: {"encoder_layer": None, "num_layers": 0, "enable_nested_tensor": False},
    "TransformerDecoder": lambda m: {"decoder_layer": None, "num_layers": 0},
    "Transformer": lambda m: {"custom_encoder": Attr("encoder"), "custom_decoder": Attr("decoder")},
}
