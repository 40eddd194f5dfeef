"""Draws any stock layer, with settings that suit a tensor."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor, nn

from roundtrip.ir.layers import CONTAINERS, LAYERS, parameters_of
from roundtrip.testing.cases import Layer

Draw = st.DrawFn
LayerMaker = Callable[[Draw, Tensor], Layer]

# Containers, and `Fused`, are drawn as the structure around these.
STOCK = [cls for name, cls in LAYERS.items() if name not in (*CONTAINERS, "Fused")]

_OTHER = "x.flip(-1).cos()"
_SIGNS = "(x.flip(-1) > 0).to(x.dtype) * 2 - 1"
_LABELS = "x.flip(1).argmax(1)"
_IDS = "(x.abs() * 3).long() % 4"
_CAUSAL = "torch.ones(3, 3, dtype=torch.bool).triu(1)"
# By the first pattern that a layer's name matches: the ranks that it takes, and the ways to call it.
_USES: dict[str, tuple[tuple[int, ...], list[str]]] = {
    "AdaptiveLogSoftmax.*": ((2,), [f"{{}}(x, {_LABELS} % 4).output", f"{{}}(x, {_LABELS} % 4).loss"]),
    "BatchNorm1d": ((2, 3), ["{}(x)"]),
    "BCELoss": ((), [f"{{}}(x.tanh() / 3 + 0.5, {_OTHER}.abs().detach())"]),
    "Bilinear|CosineSimilarity|PairwiseDistance": ((), [f"{{}}(x, {_OTHER})"]),
    "ChannelShuffle|LocalResponseNorm": ((3, 4), ["{}(x)"]),
    "CosineEmbeddingLoss": ((2,), [f"{{}}(x, {_OTHER}, ({_SIGNS})[:, 0])"]),
    "CrossEntropyLoss": ((2, 3, 4), [f"{{}}(x, {_LABELS})", f"{{}}(x, {_OTHER}.softmax(1))"]),
    "CTCLoss": (
        (3,),
        ["{}(torch.cat([x, -x, x], 2).log_softmax(2), (n := x.new_ones(x.size(1)).long())[:, None], n, n)"],
    ),
    "Embedding": ((1, 2), [f"{{}}({_IDS})"]),
    "EmbeddingBag": ((2,), [f"{{}}({_IDS})", f"{{}}(({_IDS}).flatten(), torch.tensor([0, 1]))"]),
    "Fold": ((3,), ["{}(x)"]),
    "GaussianNLLLoss": ((), [f"{{}}(x, {_OTHER}, x * x + 0.5)"]),
    "GRU|RNN": ((3, 2), ["{}(x)[0]", "{}(x)[1]", "{0}(x, {0}(x)[1])[0]"]),
    "(GRU|RNN)Cell": ((2,), ["{}(x)", "{0}(x, {0}(x))"]),
    "HingeEmbeddingLoss|SoftMarginLoss": ((), [f"{{}}(x, {_SIGNS})"]),
    "KLDivLoss|MultiLabelSoftMarginLoss": ((), [f"{{}}(x, {_OTHER}.sigmoid().detach())"]),
    "LPPool.*": ((), ["{}(x.abs() + 0.5)"]),
    "PoissonNLLLoss": ((), [f"{{}}(x.abs() + 0.5, {_OTHER} * 2 + 2)"]),
    "LSTM": ((3, 2), ["{}(x)[0]", "{}(x)[1][0]", "{}(x)[1][1]", "{0}(x, {0}(x)[1])[0]"]),
    "LSTMCell": ((2,), ["{}(x)[0]", "{0}(x, {0}(x))[1]"]),
    "MarginRankingLoss": ((), [f"{{}}(x, {_OTHER}, {_SIGNS})"]),
    "MultiheadAttention": (
        (3, 2),
        [
            "{}(x, x, x)[0]",
            f"{{}}(x, {_OTHER}, x, need_weights=False)[0]",
            "{}(x, x, x)[1]",
            "{}(x, x, x, average_attn_weights=False)[1]",
            f"{{}}(x, x, x, attn_mask={_CAUSAL})[0]",
            "{}(x, x, x, key_padding_mask=x[..., 0].cos())[0]",
            "{}(x, x[..., :1], x[..., :2])[0]",
        ],
    ),
    "MultiLabelMarginLoss": ((2,), ["{}(x, (x.flip(1) > 0).long() - 1)"]),
    "MultiMarginLoss": ((2,), [f"{{}}(x, {_LABELS})"]),
    "NLLLoss": ((2, 3, 4), [f"{{}}(x, {_LABELS})"]),
    "Pixel.*|Unfold": ((4,), ["{}(x)"]),
    "Transformer(|Decoder|DecoderLayer)": ((3,), [f"{{}}(x, {_OTHER})", f"{{}}(x, x, tgt_mask={_CAUSAL})"]),
    "TransformerEncoder.*": ((3,), ["{}(x)", f"{{}}(x, {_CAUSAL})"]),
    "Triplet.*": ((2,), [f"{{}}(x, {_OTHER}, x.sin() + 1)"]),
    "Upsample": ((4, 3, 5), ["{}(x)"]),
    ".*Loss": ((), [f"{{}}(x, {_OTHER})"]),
    ".*": ((), ["{}(x)"]),
}

_SMALL = (3, 1, 2, 4)
# A setting's values, whichever layer has it. A flag that is not here takes the opposite of its default.
_VALUES: dict[str, Sequence[Any]] = {
    **dict.fromkeys(("out_features", "hidden_size", "embedding_dim", "dim_feedforward", "size"), _SMALL),
    **dict.fromkeys(("num_layers", "num_encoder_layers", "num_decoder_layers"), (1, 2)),
    **dict.fromkeys(("alpha", "beta", "delta", "margin", "k", "init", "max_val"), (0.5, 2.0, 1.5)),
    **dict.fromkeys(("p", "dropout", "lambd", "label_smoothing", "negative_slope"), (0.25, 0.0, 0.6)),
    **dict.fromkeys(("eps", "layer_norm_eps"), (0.1, 1e-3)),
    **dict.fromkeys(("upscale_factor", "downscale_factor"), (2, 1)),
    **dict.fromkeys(("dim", "start_dim", "end_dim"), (-1, 1, 0, -2)),
    **dict.fromkeys(("ignore_index", "padding_idx"), (0, 1, -1)),
    **dict.fromkeys(("threshold", "value", "min_val"), (0.25, -0.5, 0)),
    **dict.fromkeys(("num_embeddings", "n_classes"), (5, 4)),
    **dict.fromkeys(("align_corners", "recompute_scale_factor"), (True, False)),
    "activation": ["gelu", Layer(nn.SiLU)],
    "approximate": ["tanh"],
    "blank": [2],
    "cutoffs": [[2], [1, 3]],
    "distance_function": [Layer(nn.PairwiseDistance, p=1.0)],
    "div_value": [1.0, 2.0],
    "divisor_override": [3],
    "lower": [0.2],
    "max_norm": [1.0],
    "mode": ["sum", "max"],
    "momentum": [0.5, None],
    "nonlinearity": ["relu"],
    "norm_type": [2, 1, 3.0],
    "output_ratio": [0.5],
    "padding_mode": ["reflect", "replicate", "circular"],
    "proj_size": [1],
    "reduction": ["none", "sum"],
    "upper": [0.5],
}
# Optional settings whose defaults are large or deprecated, and those without which the layer does nothing.
_ALWAYS = re.compile(r"Transformer.*\.(d_model|nhead|num_.*|dim_feedforward)|.*Softm..\.dim")


def ranks_of(cls: type[nn.Module]) -> tuple[int, ...]:
    """The ranks of input that a layer takes, the usual one first. Empty if it takes any."""
    axes = _spatial_axes(cls)
    unbatched = (axes + 1,) if re.match("Conv|.*Pool|.*Pad", cls.__name__) else ()
    return _use(cls)[0] or ((axes + 2, axes + 2, axes + 2, *unbatched) if axes else ())


def stock_layer(cls: type[nn.Module], draw: Draw, x: Tensor) -> Layer:
    """Settings can still clash with each other. Whoever draws a layer tries it before keeping it."""
    name, values = cls.__name__, {**_VALUES, **_fitted(cls, draw, x)}
    settings = {}
    for setting, default in defaults_of(cls).items():
        choices = values.get(setting, [not default] if isinstance(default, bool) else [])
        needed = default is inspect.Parameter.empty or _ALWAYS.fullmatch(f"{name}.{setting}")
        if choices and (needed or draw(st.integers(0, 2)) == 2):
            settings[setting] = draw(st.sampled_from(choices))
    if re.match("Upsampl|Fractional", name):
        first, second = ("size", "scale_factor") if "Up" in name else ("output_size", "output_ratio")
        if second in settings:
            settings.pop(first, None)
        else:
            settings[first] = draw(st.sampled_from(values[first]))
    calls = _use(cls)[1]
    if settings.get("return_indices"):
        calls = ["{}(x)[0]", "{}(x)[1].to(x.dtype)"]
    elif name.startswith("MaxUnpool"):
        window = ", ".join(f"{key}={value}" for key, value in settings.items())
        pooled = f"*F.max_pool{name[-2:]}(x, {window}, return_indices=True)"
        calls = [f"{{}}({pooled})", f"{{}}({pooled}, output_size=x.shape)"]
    elif settings.get("include_last_offset"):
        calls = [call.replace("[0, 1]", "[0, 1, x.numel()]") for call in calls]
    elif "kdim" in settings or "vdim" in settings:
        settings |= {"kdim": 1, "vdim": 2}
        calls = calls[-1:]
    return Layer(cls, **settings).called(draw(st.sampled_from(calls)))


def defaults_of(cls: type[nn.Module]) -> dict[str, Any]:
    """Each setting that can be drawn, with its default."""
    defaults = {name: parameter.default for name, parameter in parameters_of(cls.__name__).items()}
    if issubclass(cls, nn.RNNBase):
        defaults |= {"nonlinearity": "tanh"} if cls is nn.RNN else {}
        foreign = ("mode",) if cls is nn.LSTM else ("mode", "proj_size")
        return {name: default for name, default in defaults.items() if name not in foreign}
    # A loss's class weights are a buffer to roundtrip, but an argument to its user.
    weights = {"weight", "pos_weight"} & set(inspect.signature(cls).parameters)
    return defaults | dict.fromkeys(sorted(weights))


def _use(cls: type[nn.Module]) -> tuple[tuple[int, ...], list[str]]:
    return next(use for pattern, use in _USES.items() if re.fullmatch(pattern, cls.__name__))


def _spatial_axes(cls: type[nn.Module]) -> int:
    found = re.search(r"(\d)d$", cls.__name__)
    return int(found[1]) if found else 2 if cls in (nn.Fold, nn.Unfold) else 0


def _fitted(cls: type[nn.Module], draw: Draw, x: Tensor) -> dict[str, list[Any]]:
    """The values of the settings that depend on the input, or on the kind of layer."""
    name, width = cls.__name__, x.shape[-1]
    axes = x.ndim - 2 if cls is nn.Upsample else _spatial_axes(cls)
    unbatched = x.ndim == 1 or (x.ndim == axes + 1 and cls is not nn.BatchNorm1d)
    channels = x.shape[0 if unbatched else 1]

    def per_axis(*sizes: Any) -> list[Any]:
        return [*sizes, (sizes * 3)[:axes], (sizes[::-1] * 3)[:axes]]

    def divisors(number: int) -> list[int]:
        return [divisor for divisor in range(1, number + 1) if number % divisor == 0]

    widths = ("in_features", "in1_features", "in2_features", "input_size", "embed_dim", "d_model")
    classes = width if name.startswith(("BCE", "MultiLabel")) else channels
    fitted: dict[str, list[Any]] = {
        **{key: [width] for key in widths},
        **{key: [channels] for key in ("in_channels", "num_features", "num_channels", "num_parameters")},
        **{key: divisors(channels) for key in ("groups", "num_groups")},
        **{key: divisors(width) for key in ("num_heads", "nhead")},
        **{key: [Layer(torch.linspace, 0.5, 2, classes)] for key in ("weight", "pos_weight")},
        **{key: [1] for key in ("kdim", "vdim")},
        "out_channels": [channels, 2 * channels, 3, 4],
        "normalized_shape": [width, tuple(x.shape[-2:])],
        "unflattened_size": [(-1, 1), (1, -1), (2, -1)],
        "norm": [Layer(nn.LayerNorm, width)],
        "kernel_size": per_axis(2, 1, 3),
        "stride": per_axis(2, 1, 3),
        "dilation": per_axis(2, 1),
        "padding": per_axis(1, 0),
        "output_padding": per_axis(1, 0),
        "output_size": per_axis(1, 2, 3),
    }
    if "Pad" in name:
        fitted["padding"] = [1, (1, 0, 0, 2, 1, 1)[: 2 * axes], (2, -1, 1, 0, 0, 1)[: 2 * axes]]
        if "Circular" in name:
            # Cropping one side and wrapping the other, torch can return memory that it never wrote.
            fitted["padding"][-1] = (1, 0, 1, 0, 0, 1)[: 2 * axes]
    elif name.startswith("ConvTranspose"):
        fitted["padding_mode"] = ["zeros"]
    elif name.startswith("Conv"):
        fitted["padding"] += ["same", "valid", 2]
    elif name.startswith("Adaptive") and axes > 1:
        fitted["output_size"].append((None, 2, 1)[:axes])
    elif name.startswith("Upsampl"):
        smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][min(max(axes, 1), 3) - 1]
        fitted["mode"] = [*smooth, *smooth, "nearest-exact", "area"]
        fitted |= {"size": per_axis(3, 5, 2), "scale_factor": per_axis(2, 1.5, 0.7)}
    elif cls is nn.Fold:
        fitted |= {
            "kernel_size": [(1, k) for k in divisors(channels)],
            "stride": [(2, 1)],
            "dilation": [(2, 1)],
        }
        fitted |= {"output_size": [(1, width + more) for more in (0, 1, -1, -2)], "padding": [(0, 1)]}
    elif name.startswith(("Triplet", "Pairwise", "MultiMargin")):
        fitted["p"] = [1, 2]
    elif name in ("TransformerEncoder", "TransformerDecoder"):
        inner = stock_layer(LAYERS[f"{name}Layer"], draw, x)
        fitted |= {"encoder_layer": [inner], "decoder_layer": [inner]}
    elif cls is nn.Transformer:
        fitted["custom_encoder"] = [stock_layer(nn.TransformerEncoder, draw, x)]
        fitted["custom_decoder"] = [stock_layer(nn.TransformerDecoder, draw, x)]
    return fitted
