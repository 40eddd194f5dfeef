"""What to call each result. A name that is used again frees the value that it had."""

import re
from collections import Counter
from collections.abc import Iterable

from roundtrip.codegen.expressions import BINARY
from roundtrip.codegen.inlining import Statement, refs_in
from roundtrip.codegen.loops import Loop
from roundtrip.ir.functions import CALL_MODULE
from roundtrip.ir.graph import Attr, CallNode, Ref, leaves, reads

_SIZES = ("Tensor.size", "Tensor.numel")
_METADATA = (*_SIZES, "Tensor.dtype", "Tensor.device")
_ARITHMETIC = (*_SIZES, "operator.", "math.", "int", "float", "min", "max")
# What people call the value that goes from layer to layer.
STREAM = re.compile(r"(x|y|h|out)\d*|input|hidden_states?|src|tgt")
_RESULTS = {
    "scaled_dot_product_attention": "attended",
    "cat": "joined",
    "pad": "padded",
    "interpolate": "resized",
}
_RESULTS |= dict.fromkeys(
    ("getitem", "rsub", "to", "onnx_op", "opaque_op", "cond", "loop", "for_range", "scan"), "out"
)
_RESULTS |= dict.fromkeys(("reshape", "squeeze", "unsqueeze", "expand", "permute", "transpose"), "view")


class VariableNames:
    def __init__(self, parameters: frozenset[str]) -> None:
        self._parameters = parameters
        # The values that are Python numbers, computed from sizes.
        self.numbers: set[Ref] = set()
        self._carried: set[Ref] = set()
        self._layer_reads: Counter[Ref | None] = Counter()

    def analyse(self, items: Iterable[CallNode | Loop]) -> None:
        """Find a block's numbers, loop-carried values and shared inputs, before its results are named."""
        for item in items:
            if isinstance(item, Loop):
                self._carried.update(inner for inner, _, _ in item.carried.values())
            elif (read := _layer_input(item)) is not None:
                self._layer_reads[read] += 1
            elif item.target in _SIZES or (_is_arithmetic(item) and self.numbers.issuperset(reads(item))):
                self.numbers.update(leaves(item.out, Ref))

    def of(self, statement: Statement, dying: dict[Ref, str], out_is_free: bool, few_names: bool) -> str:
        """`dying` has the variables that it is the last to read. `few_names` is for long graphs."""
        whole, node = statement.item, _receiver(statement)
        assert isinstance(whole, CallNode)
        if type(whole.out) is Ref and whole.out in self.numbers:
            return _number_hint(whole)
        if node.target in _METADATA:
            return _named_after(node.target)
        is_layer, is_method = type(node.target) is not str, _is_method(node)
        # Several layers on one input give their names to their results: `value = self.value(x)`.
        one_of_many = self._layer_reads[_layer_input(node)] > 1 and not statement.feeds_next
        # Taking over a dying variable reads as `x = self.conv(x)`.
        given = [ref for ref in refs_in(node.args)[:1] if ref in dying] if is_method or is_layer else dying
        for ref in sorted(given, key=lambda ref: dying[ref] not in self._parameters):
            is_stream = ref in self._carried or STREAM.fullmatch(dying[ref])
            is_all = node.target in BINARY and statement.needs == [ref]
            if is_method or is_all or (is_stream and not one_of_many):
                return dying[ref]
        if few_names or statement.feeds_next or (is_layer and out_is_free and not one_of_many):
            return "out"
        return _named_after(node.target)


def _is_method(node: CallNode) -> bool:
    if not isinstance(node.target, str) or node.target in BINARY or node.target in _METADATA:
        return False
    return node.target.startswith("Tensor.")


def _is_arithmetic(node: CallNode) -> bool:
    return type(node.target) is str and node.target.startswith(_ARITHMETIC) and not leaves(node.args, Attr)


def _layer_input(node: CallNode) -> Ref | None:
    return node.args[0] if type(node.target) is not str and node.args and type(node.args[0]) is Ref else None


def _receiver(statement: Statement) -> CallNode:
    """The call that a chain of methods starts from: `self.fc(x)` in `self.fc(x).view(...)`."""
    node = statement.item
    assert isinstance(node, CallNode)
    inner = statement.nested.get(node.args[0]) if _is_method(node) and type(node.args[0]) is Ref else None
    return _receiver(inner) if inner else node


def _number_hint(node: CallNode) -> str:
    axis = node.args[1] if node.target == "Tensor.size" and node.args[1:] else None
    return "batch" if axis == 0 else "length" if axis == 1 else "size"


def _named_after(target: str | Attr) -> str:
    if target in BINARY or target == CALL_MODULE:
        return "out"
    if isinstance(target, str):
        name = target.rpartition(".")[2].strip("_")
        return _RESULTS.get(name, name)
    name = re.sub(r"_\d+$", "", target.path.rpartition(".")[2])
    return name if name.isidentifier() and name not in ("l", "I", "O") else "out"
