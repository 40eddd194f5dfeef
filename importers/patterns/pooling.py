"""Max and average pools, windowed and global."""

import math
from typing import Any

from roundtrip.importers.frontend.queries import dims
from roundtrip.importers.operators.sliding_window import compact
from roundtrip.importers.patterns.formula import op
from roundtrip.importers.patterns.registry import Rule, layer, recognises, require
from roundtrip.importers.patterns.windows import WindowAttributes
from roundtrip.onnx.graph import Value


def _window(x: Value, given: dict[str, Any]) -> WindowAttributes:
    require(x.is_float, "the layer is for floating point")
    require(given["auto_pad"] == "NOTSET" or not given.get("ceil_mode"), "the rounding does not apply")
    return WindowAttributes.of(given, given.get("kernel_shape", ()), dims(x)[2:])


def _pads_itself(window: WindowAttributes) -> bool:
    padding = window.padding or ()
    return bool(padding) and all(pad <= size // 2 for pad, size in zip(padding, window.kernel))


def _pool(kind: str, window: WindowAttributes, given: dict[str, Any], **settings: Any) -> Rule:
    return layer(
        f"{kind}{len(window.kernel)}d",
        kernel_size=compact(window.kernel),
        stride=compact(window.stride),
        padding=compact(window.padding) if window.padding and _pads_itself(window) else 0,
        ceil_mode=bool(given.get("ceil_mode")),
        **settings,
    )


@recognises(lambda x, given: op.MaxPool(x, others=given))
def max_pool(x: Value, given: Any) -> Rule:
    window = _window(x, given)
    made = _pool("MaxPool", window, given, dilation=compact(window.dilation))
    require(max(window.dilation) == 1 or not any(window.pads or [1]), "a window may miss the input")
    if _pads_itself(window):
        return made
    require(not given.get("ceil_mode"), "a window would start in the padding")
    return window.padded(made, -math.inf)


@recognises(lambda x, given: op.AveragePool(x, others=given))
def average_pool(x: Value, given: Any) -> Rule:
    window, counts_padding = _window(x, given), bool(given.get("count_include_pad"))
    require(_pads_itself(window) and max(window.dilation) == 1, "torch has no such window")
    require(len(window.kernel) < 3 or not any(window.padding or ()), "torch refuses small volumes")
    require(not (counts_padding and given.get("ceil_mode")), "runtimes count the overhang differently")
    return _pool("AvgPool", window, given, count_include_pad=counts_padding)


def _global(kind: str, x: Value) -> Rule:
    require(3 <= len(dims(x)) <= 5, "torch has no pool of this rank")
    require(x.is_float, "the layer is for floating point")
    return layer(f"Adaptive{kind}{len(dims(x)) - 2}d", output_size=1)


@recognises(lambda x: op.GlobalAveragePool(x))
def global_average_pool(x: Value) -> Rule:
    return _global("AvgPool", x)


@recognises(lambda x: op.GlobalMaxPool(x))
def global_max_pool(x: Value) -> Rule:
    return _global("MaxPool", x)


@recognises(lambda x, axes: op.ReduceMean(x, axes=axes, noop_with_empty_axes=...))
def spatial_mean(x: Value, axes: Any) -> Rule:
    rank = len(dims(x))
    require(rank > 3 and type(axes) is tuple, "it is a plain mean")
    require(sorted(axis % rank for axis in axes) == list(range(2, rank)), "it is not over the spatial axes")
    return _global("AvgPool", x)
