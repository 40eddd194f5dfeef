"""A table that is also the output layer's matrix, and that the file transposes for one of the two."""

from roundtrip.importers.frontend.constants import constant, make_constant
from roundtrip.onnx.graph import Graph, Node, Value


def fold_tied_transposes(prepared: Graph) -> None:
    """Make both constants, in one block of memory, which an Embedding and a Linear can then share."""
    for node in prepared.all_nodes():
        stored = node.inputs[0] if node.operation.standard == "Transpose" else None
        if not stored or (tensor := stored.constant) is None or not stored.weight or tensor.ndim != 2:
            continue
        turned = node.outputs[0]
        if node.attributes.get("perm", (1, 0)) != (1, 0) or turned.is_output or not stored.is_float:
            continue
        roles = _roles(stored, node), _roles(turned, node)
        if roles == ({"matrix"}, {"table"}):
            stored.constant = tensor = tensor.T.contiguous().T
        elif roles != ({"table"}, {"matrix"}) or not tensor.is_contiguous():
            continue
        turned.replace_with(make_constant(stored.name, tensor.T, weight=True))
        node.remove()
    for graph in prepared.walk():
        graph.tidy()


def _roles(value: Value, transpose: Node) -> set[str]:
    found = set()
    for node, index in value.uses:
        operator = node.operation.standard
        if (operator, index) == ("MatMul", 1):
            found.add("matrix")
        elif (operator, index) == ("Gather", 0) and not node.operation.settings:
            found.add("table" if constant(node.inputs[1]) is None else "fixed rows")
        elif node is not transpose:
            found.add(operator)
    return found
