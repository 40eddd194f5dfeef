"""onnxruntime's mixtures of experts. Each expert is a small MLP, and a router picks a few for each token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from roundtrip.errors import UnsupportedError
from roundtrip.importers.operators.codebook_matmul import float4_values
from roundtrip.importers.operators.common import MICROSOFT, absent, as_type, expect, widened
from roundtrip.importers.operators.quantisation import FIELD_BITS, check_block_size, spread, unpack
from roundtrip.importers.registry import imports

# One projection of all the experts: a function from an expert's number to its matrix, and the biases.
Projection = tuple[Callable[[int], Tensor], Tensor | None]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "gelu": partial(F.gelu, approximate="tanh"),
    "geglu": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "identity": lambda x: x,
}
# SparseMixer shares a weight among the experts whose logits are within this fraction of the best.
_MIXER_MARGIN = 0.02


@dataclass(frozen=True)
class _Mixture:
    activation: str
    alpha: float
    beta: float
    k: int
    normalize: int
    fusion: int
    limit: float | None
    limit_after: int
    sparse_mixer: int

    def __call__(
        self, x: Tensor, logits: Tensor, projections: Sequence[Projection], shares: Tensor | None = None
    ) -> Tensor:
        """The projections are up, down and, if the gate is not fused with it, a second one up."""
        expect("activation_type", self.activation, (*_ACTIVATIONS, "swiglu"))
        if self.activation.endswith("glu") and len(projections) == 2:
            expect("swiglu_fusion", self.fusion, (1, 2))
        if self.sparse_mixer:
            expect("k", self.k, (2,))
        tokens = x.reshape(-1, x.shape[-1])
        chosen, weights = self._route(widened(logits).reshape(-1, logits.shape[-1]), shares)
        y = torch.zeros_like(widened(tokens))
        for expert in chosen.unique().tolist():
            rows, slots = torch.where(chosen == expert)
            up, down, *second = (partial(_project, *projection, expert) for projection in projections)
            given = tokens[rows]
            hidden = self._activate(up(given), *(project(given) for project in second))
            y.index_add_(0, rows, down(hidden) * weights[rows, slots, None])
        return as_type(y, x.dtype).reshape(x.shape)

    def _route(self, logits: Tensor, shares: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each token's experts, and the weights of their results."""
        # Of equal logits, onnxruntime takes the last.
        order = logits.argsort(dim=-1, stable=True).flip(-1)
        chosen = order[:, : self.k]
        if self.sparse_mixer:
            return chosen, _sparse_mixer(logits.gather(1, order))
        weights = (logits.softmax(-1) if shares is None else as_type(shares, logits.dtype)).gather(1, chosen)
        return chosen, weights / weights.sum(1, keepdim=True) if self.normalize else weights

    def _activate(self, gate: Tensor, linear: Tensor | None = None) -> Tensor:
        if linear is None and self.activation.endswith("glu"):
            gate, linear = (gate[:, ::2], gate[:, 1::2]) if self.fusion == 1 else gate.chunk(2, 1)
        if self.activation != "swiglu" or linear is None:
            y = _ACTIVATIONS[self.activation](gate)
            return y if linear is None else y * linear
        limit = min(torch.inf if self.limit is None else self.limit, torch.finfo(gate.dtype).max)
        gate = gate if self.limit_after else gate.clamp(max=limit)
        gate = gate * torch.sigmoid(self.alpha * gate)
        return (gate.clamp(max=limit) if self.limit_after else gate) * (
            linear.clamp(-limit, limit) + self.beta
        )


def _project(matrix: Callable[[int], Tensor], bias: Tensor | None, expert: int, x: Tensor) -> Tensor:
    return F.linear(x, as_type(matrix(expert), x.dtype), None if bias is None else bias[expert])


def _sparse_mixer(ranked: Tensor) -> Tensor:
    """Phi-3.5's weights for the best two experts, from the logits in falling order."""
    weights = []
    for rest in (ranked, ranked[:, 1:]):
        best = rest[:, :1]
        is_far = best - rest > _MIXER_MARGIN * torch.maximum(rest.abs(), best)
        weights.append(rest.masked_fill(is_far, -torch.inf).softmax(-1)[:, 0])
    return torch.stack(weights, 1)


@imports("MoE", domain=MICROSOFT)
def mixture_of_experts(
    x: Tensor,
    logits: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None = None,
    second: Tensor | None = None,
    second_bias: Tensor | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    k: int = 1,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float | None,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
) -> Tensor:
    def matrices(weights: Tensor, *shape: int) -> Callable[[int], Tensor]:
        # Older files declare the last two sizes the other way round, for the same bytes. One `unbind` has
        # a cheaper backward pass than an index for each expert.
        return weights.reshape(weights.shape[0], *shape).unbind().__getitem__

    mixture = _Mixture(
        *(activation_type, activation_alpha, activation_beta, k, normalize_routing_weights),
        *(swiglu_fusion, swiglu_limit, swiglu_limit_after_activation, use_sparse_mixer),
    )
    width = x.shape[-1]
    projections = [(matrices(up, -1, width), up_bias), (matrices(down, width, -1), down_bias)]
    projections += [] if second is None else [(matrices(second, -1, width), second_bias)]
    return mixture(x, logits, projections)


@dataclass(frozen=True)
class StoredExperts:
    """One projection of QMoE's experts."""

    steps: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    overall: Tensor | None
    kind: str
    bits: int
    block_size: int

    def __post_init__(self) -> None:
        expect("quant_type", self.kind, ("int", "fp4", "nvfp4", "fp8"))
        check_block_size(self.block_size)
        if self.kind != "int":
            return
        expect("the number of bits", self.bits, FIELD_BITS)
        if self.scales is None:
            raise UnsupportedError("its experts have no scales.")
        if self.steps.shape[1] != self.scales.shape[1]:
            raise UnsupportedError(_PREPACKED)

    def matrix(self, expert: int) -> Tensor:
        """In float32, as outputs by inputs."""
        steps = self.steps[expert]
        if self.kind == "int":
            weight = unpack(steps, self.bits).float()
        else:
            # 4-bit floats are stored transposed.
            weight = steps.float() if self.kind == "fp8" else float4_values(steps).T
        if self.scales is not None:
            scales = self.scales[expert].float()
            if self.kind == "fp8":
                scales = spread(scales, weight, 0, self.block_size).expand(len(weight), -1)
            scales = scales.reshape(len(weight), -1)
            size = self.block_size if self.kind == "fp8" else weight.shape[1] // scales.shape[1]
            if self.kind == "int":
                weight = weight - self._zeros(expert, scales, weight, size)
            weight = weight * spread(scales, weight, 1, size)
        return weight if self.overall is None else weight * self.overall[expert]

    def _zeros(self, expert: int, scales: Tensor, weight: Tensor, size: int) -> Any:
        if self.zeros is None:
            return 2 ** (self.bits - 1)
        zeros = unpack(self.zeros[expert], self.bits)
        zeros = zeros[: len(scales), None] if zeros.ndim == 1 else zeros[:, : scales.shape[1]]
        return spread(zeros, weight, 1, size)


_PREPACKED = (
    "its experts are packed for one of onnxruntime's CUDA kernels. "
    "Use the model's file for the CPU, or build it with `qmoe_weights_prepacked=0`."
)
# The attributes that `stored_experts` takes. The others are those of MoE.
STORAGE = (
    *("accuracy_level", "block_size", "expert_weight_bits", "quant_type", "weights_prepacked"),
    *(f"fc{number}_expert_weight_bits" for number in (1, 2, 3)),
)


def stored_experts(inputs: Sequence[Any], settings: dict[str, Any]) -> list[StoredExperts]:
    """The two or three projections among QMoE's inputs."""
    if settings.get("weights_prepacked") == 1:
        raise UnsupportedError(_PREPACKED)
    inputs = [*inputs, *[None] * 21]
    absent(activation_scales=next((item for item in inputs[17:] if item is not None), None))
    return [
        StoredExperts(
            *(inputs[2 + 3 * at], inputs[3 + 3 * at], inputs[11 + at], inputs[15 + at % 2]),
            settings.get("quant_type", "int"),
            settings.get(f"fc{at + 1}_expert_weight_bits") or settings.get("expert_weight_bits", 4),
            settings.get("block_size") or 0,
        )
        for at in range(2 if inputs[8] is None else 3)
    ]


@imports("QMoE", domain=MICROSOFT)
def quantised_mixture_of_experts(
    *inputs: Any,
    accuracy_level: int = 0,  # The least precision allowed for activations, which keep all of their own.
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int | None,
    fc2_expert_weight_bits: int | None,
    fc3_expert_weight_bits: int | None,
    k: int = 1,
    normalize_routing_weights: int = 0,
    quant_type: str = "int",
    swiglu_fusion: int = 0,
    swiglu_limit: float | None,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
    weights_prepacked: int = -1,
) -> Tensor:
    inputs = (*inputs, *[None] * 15)
    # onnxruntime's CPU kernel takes the softmax of the chosen logits alone, whatever the attribute says.
    normalize = normalize_routing_weights or inputs[14] is None
    mixture = _Mixture(
        *(activation_type, activation_alpha, activation_beta, k, normalize),
        *(swiglu_fusion, swiglu_limit, swiglu_limit_after_activation, use_sparse_mixer),
    )
    storage = accuracy_level, block_size, expert_weight_bits, quant_type, weights_prepacked
    storage_by_layer = fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits
    stored = stored_experts(inputs, dict(zip(STORAGE, storage + storage_by_layer)))
    projections = [(experts.matrix, bias) for experts, bias in zip(stored, inputs[4:11:3])]
    return mixture(inputs[0], inputs[1], projections, inputs[14])
