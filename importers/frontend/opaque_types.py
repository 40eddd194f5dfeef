"""The types of opaque nodes' outputs, as the graph declares them or as its other nodes imply them.

A Conv's input has the dtype and rank of its weight, and so has the input of the Relu before it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import onnx
from onnx import NodeProto, TensorProto

from roundtrip import budget
from roundtrip.onnx import types
from roundtrip.onnx.graph import Value
from roundtrip.onnx.protos import domain_of
from roundtrip.onnx.schemas import schema_of
from roundtrip.onnx.types import Type

_DTYPES = {f"tensor({name.lower()})": code for name, code in TensorProto.DataType.items()}
_KEEP_RANK = """
    Abs AveragePool BatchNormalization Binarizer Cast Ceil Celu Clip Cos CumSum DepthToSpace DequantizeLinear
    Dropout Elu Erf Exp Floor Gelu GlobalAveragePool GlobalMaxPool GroupNormalization HardSigmoid HardSwish
    Identity Imputer InstanceNormalization LRN LayerNormalization LeakyRelu Log LogSoftmax LpNormalization
    MaxPool Mish Neg Normalizer Not PRelu Pad QuantizeLinear RMSNormalization Reciprocal Relu Resize Round
    Scaler Selu Sigmoid Sign Sin Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Tanh Tile TopK
    Transpose Upsample
"""
# How many of their first inputs have the rank of their first output.
_SAME_RANK = {"Conv": 2, "ConvTranspose": 2, "Concat": None} | dict.fromkeys(_KEEP_RANK.split(), 1)
_FIRST_INPUT_RANK = {"Gemm": 2, "LSTM": 3, "GRU": 3, "RNN": 3, "NonMaxSuppression": 3}
_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Pow")


class OpaqueTypes:
    """For the nodes of one graph or function. `values` are those that have been read so far."""

    def __init__(
        self,
        nodes: Sequence[NodeProto],
        declarations: Sequence[onnx.ValueInfoProto],
        values: Mapping[str, Value | None],
        opsets: Mapping[str, int],
    ) -> None:
        self._nodes, self._declarations, self._values, self._opsets = nodes, declarations, values, opsets

    @cached_property
    def declared(self) -> dict[str, Type]:
        budget.spend(budget.ITEM_STEPS * len(self._declarations))
        return {item.name: types.from_proto(item.type) for item in self._declarations}

    def completed(self, name: str, kind: Type) -> Type:
        """With the dtype and rank that the other nodes imply, where it has none."""
        if kind.wrappers or (kind.code and kind.shape is not None):
            return kind
        dtypes, ranks = self._implied
        shape = (None,) * ranks[name] if kind.shape is None and name in ranks else kind.shape
        return Type(kind.code or dtypes.get(name, 0), shape)

    @cached_property
    def _implied(self) -> tuple[dict[str, int], dict[str, int]]:
        budget.spend(sum(budget.NODE_STEPS + len(node.input) + len(node.output) for node in self._nodes))
        nodes = [node for node in self._nodes if domain_of(node) in ("", "ai.onnx.ml") and node.output]
        names = {name for node in nodes for name in (*node.input, *node.output) if name}
        known = {name: self.declared[name] for name in names & self.declared.keys()}
        known |= {name: value.type for name in names if (value := self._values.get(name)) and value.code}
        for node in nodes:
            if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
                known[node.output[0]] = Type(node.attribute[0].t.data_type, tuple(node.attribute[0].t.dims))
        known = {name: kind for name, kind in known.items() if not kind.wrappers}
        dtypes = {name: kind.code for name, kind in known.items() if kind.code}
        ranks = {name: len(kind.shape) for name, kind in known.items() if kind.shape is not None}
        return (
            _propagate(dtypes, [group for node in nodes for group in _same_dtype(node, self._opsets)]),
            _propagate(ranks, [group for node in nodes for group in _same_rank(node, ranks)]),
        )


def _same_dtype(node: NodeProto, opsets: Mapping[str, int]) -> Iterator[list[str | int]]:
    """Groups of values that share a type variable, with the dtype if only one is allowed."""
    domain = domain_of(node)
    if (schema := schema_of(domain, node.op_type, opsets.get(domain, 1))) is None:
        return
    allowed = {item.type_param_str: item.allowed_type_strs for item in schema.type_constraints}
    groups: dict[str, list[str | int]] = defaultdict(list)
    for names, parameters in ((node.input, schema.inputs), (node.output, schema.outputs)):
        for index, name in enumerate(names if parameters else ()):
            if name and (parameter := parameters[min(index, len(parameters) - 1)]).is_homogeneous:
                groups[parameter.type_str].append(name)
    for variable, group in groups.items():
        choices = allowed.get(variable, [variable])
        if all(choice in _DTYPES for choice in choices):
            yield group if choices[1:] else [*group, _DTYPES[choices[0]]]


def _same_rank(node: NodeProto, ranks: dict[str, int]) -> Iterator[list[str | int]]:
    operator, inputs, output = node.op_type, node.input[:], node.output[0]
    if operator in _SAME_RANK:
        yield [output, *inputs[: _SAME_RANK[operator]]]
        yield from ([output, len(item.ints)] for item in node.attribute if item.name == "perm")
    elif operator in _FIRST_INPUT_RANK:
        yield [*inputs[:1], _FIRST_INPUT_RANK[operator]]
    elif operator == "MatMul" and len(inputs) == 2 and ranks.get(inputs[1]) == 2:
        yield [output, inputs[0]]
    elif operator in _BROADCASTING and len(inputs) == 2:
        for one, other in (inputs, inputs[::-1]):
            # The result has the higher of the two ranks.
            if other in ranks and ranks[other] < ranks.get(output, 1):
                yield [output, one]


def _propagate(known: dict[str, int], groups: list[list[str | int]]) -> dict[str, int]:
    """Values that are linked by groups share what is known of them, unless that is contradictory."""
    links: dict[Any, list[Any]] = defaultdict(list)
    for index, group in enumerate(groups):
        for name in filter(None, (item for item in group if type(item) is str)):
            links[name].append(index)
            links[index].append(name)
    found: dict[str, int] = {}
    while links:
        members, facts = [next(reversed(links))], set[Any]()
        for member in members:
            if member in links:
                members += links.pop(member)
                facts |= set(groups[member]) if type(member) is int else {known.get(member)}
        if len(numbers := [fact for fact in facts if type(fact) is int]) == 1:
            found |= {member: numbers[0] for member in members if type(member) is str}
    return found
