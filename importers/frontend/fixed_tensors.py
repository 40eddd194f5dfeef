"""Marking the float tensors that are stored like weights, but that a formula or a data set gave."""

import re
from collections.abc import Iterator

import torch

from roundtrip import budget
from roundtrip.importers.frontend import designed_values as designed
from roundtrip.importers.frontend.stated_kinds import was_parameter
from roundtrip.onnx.graph import Graph, Node, Value

PARAMETER_NAME = re.compile(r"[\w.]*(\b|_)(weight|bias|gamma|beta|alpha|scale|gain|temperature|w_\d+)")
_STATISTIC_NAME = re.compile(
    r"(.*\.)?_?((pixel|img|image|rgb|input|obs|data|feat|feature|mel|latent|target|global|norm)s?_)?"
    r"(mean|i?std|stddev|inv_std)s?_?"
)
# How skl2onnx names the numbers of a MinMaxScaler.
_SCALER_NAME = re.compile(r"\w+_(Mul|Add)cst\d*")
_CONVOLUTIONS = ("Conv", "ConvTranspose")
_PRODUCTS = (*_CONVOLUTIONS, "MatMul", "FusedMatMul", "Gemm", "Einsum")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_LAYOUT = ("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast", "Identity", "Concat")
# They take a part or a copy of a table.
_LOOK_UPS = ("Gather", "Slice", "Expand", "Tile", "Concat", "GridSample")
_LONGEST_ROW = 8192


def mark_fixed(graph: Graph) -> None:
    """Set `fixed` on each one whose values or place leave no doubt. All others may be learnt."""
    _Marker().walk(graph)


class _Marker:
    def __init__(self) -> None:
        # The values that depend on something learnt. The others are the model's input, preprocessed.
        self._learnt: set[Value | None] = set()
        self._seen: set[Value] = set()

    def walk(self, graph: Graph) -> None:
        for node in graph.nodes:
            learnt = not self._learnt.isdisjoint(node.inputs)
            raw = not learnt
            for index, value in enumerate(node.inputs):
                if value and value.weight and value.is_float and (tensor := value.constant) is not None:
                    if tensor.numel() > 1 and value not in self._seen:
                        self._seen.add(value)
                        value.fixed = value.fixed or _is_fixed(value, tensor, node, index, raw)
                    learnt = learnt or not (value.fixed or tensor.numel() <= 1 or _is_idle_bias(node, index))
            for inner in node.graphs.values():
                self._learnt.update(inner.inputs)
                self.walk(inner)
            if (learnt or node.graphs) and node.op_type not in ("Shape", "Size"):
                self._learnt.update(node.outputs)


def _is_idle_bias(node: Node, index: int) -> bool:
    """Converters give a fixed filter a bias of zeros."""
    weight, bias = node.inputs[index - 1], node.inputs[index]
    if index != 2 or node.op_type not in _PRODUCTS or not (weight and weight.fixed and bias):
        return False
    return is_zero(bias.constant)


def is_zero(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and not tensor.is_meta and not tensor.any()


def _is_fixed(value: Value, tensor: torch.Tensor, node: Node, index: int, raw: bool) -> bool:
    """`node` is its first reader, and `raw` is whether nothing learnt comes before that."""
    operator = node.op_type
    is_factor = operator in _PRODUCTS and index < 2
    if not (is_factor or operator in _ARITHMETIC or operator in _LOOK_UPS):
        return False
    if not is_factor and _STATISTIC_NAME.fullmatch(value.name):
        return True
    if raw and _SCALER_NAME.fullmatch(value.name):
        return True
    if tensor.is_meta or tensor.itemsize == 1:
        return False
    budget.spend(min(tensor.numel(), _LONGEST_ROW) // 64)
    plain = tensor.squeeze()
    if is_factor:
        taps = tensor.shape[2:].numel() if operator in _CONVOLUTIONS else 1
        if 1 < taps <= _LONGEST_ROW and designed.is_filter_bank(tensor):
            return True
        return _is_basis(plain) if plain.ndim > 1 else designed.is_arithmetic(_row(plain))
    if plain.ndim == 2 and any(map(designed.has_waves, (plain, plain.T))):
        return True
    # GPT-2 calls its mask `bias`.
    if (operator == "Mul" or (operator == "Slice" and plain.ndim == 2)) and designed.is_switches(plain):
        return True
    if PARAMETER_NAME.fullmatch(value.name) or operator == "Gather":
        return False
    if designed.is_pixel_counts(plain):
        return True
    if plain.ndim > 1:
        return any(map(designed.is_grid, _as_points(plain)))
    # An autoencoder learns the centre that it subtracts. The colours' means may be a frozen parameter.
    is_own = was_parameter(value) and tensor.numel() != 3
    return operator in _ARITHMETIC and _is_fixed_vector(tensor, node, index, raw and not is_own)


def _row(vector: torch.Tensor) -> list[float]:
    return vector.flatten()[:_LONGEST_ROW].tolist()


def _is_basis(matrix: torch.Tensor) -> bool:
    sides = (matrix, matrix.T) if matrix.ndim == 2 else ()
    return any(designed.has_waves(side) or designed.has_bands(side) for side in sides)


def _as_points(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """With a row for each point or box, if it has an axis that could be their coordinates."""
    if tensor.shape[-1] in (2, 4):
        yield tensor.flatten(0, -2)
    if tensor.shape[0] in (2, 4):
        yield tensor.flatten(1).T


def _is_fixed_vector(tensor: torch.Tensor, node: Node, index: int, raw: bool) -> bool:
    other, operator = node.inputs[1 - index], node.op_type
    if raw and other and other.constant is None and _standardises(tensor, node, index, other):
        return True
    if operator not in ("Mul", "Div"):
        return False
    row = _row(tensor)
    if _leads_to_wave(node):
        return designed.is_arithmetic(row) or designed.is_geometric(row)
    # The positions that a softmax weighs.
    if (source := _source(other)) and source.op_type == "Softmax":
        return designed.is_arithmetic(row)
    # A gain for each band of a fixed transform.
    is_gain = raw and source is not None and designed.is_monotonic(row)
    return is_gain or designed.is_window(row)


def _standardises(tensor: torch.Tensor, node: Node, index: int, data: Value) -> bool:
    """Whether it is the mean or the spread of the raw `data`. An input layer's own scale and bias are not."""
    if node.op_type in ("Sub", "Div"):
        return index == 1
    source = _source(data)
    if source and source.op_type == "Sub" and (mean := source.inputs[1]) and mean.fixed:
        return node.op_type == "Mul"
    # Converters turn both steps into a product and a sum. On an image's colours, those are nothing else.
    is_colours = tensor.numel() == 3 and len(data.known_shape or ()) == 4
    is_first = not source or all(x is None or x.fixed or not x.producer for x in source.inputs[1:])
    is_scaled = not source or source.op_type in _ARITHMETIC
    return is_colours and is_first and is_scaled and len(set(_row(tensor))) > 1


def _source(value: Value | None) -> Node | None:
    """The node that computed its numbers, not counting a few changes of layout."""
    node = value.producer if value else None
    for _ in range(4):
        if node and node.op_type in _LAYOUT and node.inputs[0]:
            node = node.inputs[0].producer
    return node


def _leads_to_wave(node: Node) -> bool:
    for _ in range(4):
        if not (uses := node.outputs[0].uses):
            break
        node, _ = next(iter(uses))
        if node.op_type not in (*_LAYOUT, "Mul"):
            break
    return node.op_type in ("Sin", "Cos")
