"""Which convolutions seem to have had a BatchNorm. A file does not say, so this goes by where they stand."""

import re
from collections import Counter, defaultdict
from statistics import median
from typing import Any

from torch import nn

from roundtrip.edit.core.tapes import function_of, operands_of, places, tensors_of, unaliased
from roundtrip.ir.layers import stock_base
from roundtrip.ir.tape import ALIAS, ModuleCall, Step, Var, steps_in
from roundtrip.tracer import Captured

_CONVOLUTION = re.compile(r"Conv(Transpose)?[123]d")
_ROLES = {
    "norm": re.compile(r"\w+_norm"),
    "layer": re.compile(r"conv.*|linear|lstm|gru|rnn_\w+"),
    "activation": re.compile(r"(leaky_|p)?relu6?|[gsc]?elu|silu|mish|hardswish|hardtanh"),
    "probability": re.compile(r".*(softmax|sigmoid)"),
}
# A bias over its filter's length. Its median in trained files is 0.1-0.9 if folded, and else under 0.07.
_FOLDED_BIAS = 0.08


def seem_folded(captured: Captured) -> list[nn.Module]:
    """The hidden convolutions with a bias, over several positions, that no norm follows."""
    readers: dict[Var, list[Step]] = defaultdict(list)
    # The roles of the first steps that matter on each path from a tensor. Paths go on through activations.
    ahead: dict[Var, set[str]] = defaultdict(set)
    for step in reversed(steps_in(captured.tape.root)):
        if step.target != ALIAS and (results := tensors_of(step.result)):
            role = _role(step)
            later = [ahead[result] for result in results] if role in ("", "activation") else []
            for value in map(unaliased, operands_of(step)):
                ahead[value].update([role], *later)
                readers[value].append(step)

    def next_step(value: Any, role: str) -> Step | None:
        return next((step for step in readers[unaliased(value)] if _role(step) == role), None)

    def is_hidden(y: Var) -> bool:
        if all(size == 1 for size in (y.shape or ())[2:]) or next_step(y, "norm"):
            return False
        if activation := next_step(y, "activation"):
            return not next_step(activation.result, "norm")
        return "norm" not in ahead[y] and bool(ahead[y] & {"layer", "activation"})

    calls = [place.step for place in places(captured.tape.root) if isinstance(place.step, ModuleCall)]
    counts, found = Counter(call.path for call in calls), []
    for call in calls:
        layer: Any = captured.modules[call.path]
        is_plain = call.stock and counts[call.path] == 1 and _CONVOLUTION.fullmatch(stock_base(type(layer)))
        # A fixed filter's bias of zeros is a buffer.
        if is_plain and isinstance(layer.bias, nn.Parameter) and is_hidden(unaliased(call.result)):
            found.append(layer)
    # Models of sound and text mostly have no BatchNorm, so there the weights have to show it.
    lines = [layer for layer in found if len(layer.kernel_size) == 1]
    if lines and (lines[0].weight.is_meta or median(map(_relative_bias, lines)) < _FOLDED_BIAS):
        return [layer for layer in found if len(layer.kernel_size) > 1]
    return found


def _role(step: Step) -> str:
    name = function_of(step)
    return next((role for role, pattern in _ROLES.items() if pattern.fullmatch(name)), "")


def _relative_bias(layer: Any) -> float:
    length = layer.weight.detach().float().norm() / layer.out_channels**0.5
    return float(layer.bias.detach().abs().median() / length)
