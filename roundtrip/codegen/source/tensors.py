"""Where each tensor of a standalone model gets its values: the weights, a literal, or the constants."""

from collections import Counter

import torch
from torch import nn

from roundtrip.codegen.expressions import tree_source
from roundtrip.codegen.source.wrapping import Make, Unlabelled
from roundtrip.ir.memory_layout import overlaps
from roundtrip.ir.program import ModuleSpec, join

WEIGHTS = "weights.safetensors"
CONSTANTS = "constants.safetensors"

_LONGEST_LITERAL = 16
# Python's numbers hold these exactly.
_SPELT = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool, torch.uint8}
_SPELT |= {torch.int8, torch.int16, torch.int32, torch.int64}


class TensorSources:
    """`load_state_dict` fills those in `state`. The constructors have to make all others whole."""

    def __init__(self, root: ModuleSpec) -> None:
        members = [
            (join(path, name), tensor, name not in spec.constants and name not in spec.non_persistent)
            for path, spec in root.walk()
            for name, tensor in spec.tensors().items()
        ]
        first: dict[int, tuple[str, torch.Tensor, bool]] = {}
        for member in sorted(members, key=lambda member: not member[2]):
            first.setdefault(id(member[1]), member)
        # Each tensor once, under its first key in `state_dict()` if it has one.
        self.named = {name: tensor for name, tensor, _ in first.values()}
        self.state = {name: tensor for name, tensor, is_state in first.values() if is_state}
        self.constants: dict[str, torch.Tensor] = {}
        self._first = first
        floats = Counter(tensor.dtype for tensor in self.state.values() if tensor.is_floating_point())
        self.precision = max(floats, key=floats.__getitem__, default=torch.float32)

    def weights(self) -> dict[str, torch.Tensor]:
        """The state, without what lies inside another of its tensors."""
        inside = overlaps(self.state)
        return {name: tensor for name, tensor in self.state.items() if name not in inside}

    def source(self, tensor: torch.Tensor) -> Make:
        name, _, is_state = self._first[id(tensor)]
        if is_state or not tensor.numel():
            sizes = [(Unlabelled("size"), str(size)) for size in tensor.shape or [()]]
            plain = is_state and starts_as_float(tensor)
            return Make("torch.zeros(", (*sizes, *(() if plain else _dtype(tensor, torch.float32))))
        if literal := _literal(tensor.detach()):
            return literal
        # Repeated blocks with equal tables then need no argument to tell them apart.
        name = next((key for key, other in self.constants.items() if _same_bits(tensor, other)), name)
        self.constants.setdefault(name, tensor)
        return Make("load_constant(", ((None, tree_source(name)),))


def starts_as_float(tensor: torch.Tensor) -> bool:
    """Whether constructors make this part of the state in float32, whatever its dtype."""
    return tensor.is_floating_point() or isinstance(tensor, nn.Parameter)


def _literal(tensor: torch.Tensor) -> Make | None:
    if tensor.dtype not in _SPELT:
        return None
    first = tensor[(0,) * tensor.ndim]
    dtype = _dtype(tensor, torch.tensor(first.item()).dtype)
    if tensor.numel() > 1 and _same_bits(tensor, first.expand_as(tensor)):
        return Make(
            "torch.full(",
            ((Unlabelled("size"), str(tuple(tensor.shape))), (None, tree_source(first.item())), *dtype),
        )
    if tensor.numel() > _LONGEST_LITERAL:
        return None
    if tensor.dtype == torch.float32:
        # The shortest decimals that give these floats.
        short = tensor.cpu().numpy().astype(str).astype(float)
        if _same_bits(torch.tensor(short, dtype=tensor.dtype), tensor):
            return Make("torch.tensor(", ((None, tree_source(short.tolist())),))
    return Make("torch.tensor(", ((None, tree_source(tensor.tolist())), *dtype))


def _dtype(tensor: torch.Tensor, implied: torch.dtype) -> list[tuple[str, str]]:
    return [] if tensor.dtype == implied else [("dtype", str(tensor.dtype))]


def _same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    flat = [x.new_empty(x.numel()).copy_(x.detach().reshape(-1)).cpu() for x in (first, second)]
    return torch.equal(flat[0].view(torch.uint8), flat[1].view(torch.uint8))
