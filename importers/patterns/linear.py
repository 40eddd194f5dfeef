"""Linear and Embedding."""

import re
from math import prod
from typing import Any

import torch
from torch import Tensor

from roundtrip.importers.frontend.constants import constant
from roundtrip.importers.frontend.node_scopes import place_of, same_module
from roundtrip.importers.frontend.queries import Weight, dims, same_dims
from roundtrip.importers.patterns.formula import Shared, Term, op
from roundtrip.importers.patterns.layer import RecognisedLayer
from roundtrip.importers.patterns.registry import Replacement, Rule, Seen, layer, recognises, require
from roundtrip.onnx.graph import Value


def _table(weight: Weight) -> RecognisedLayer:
    require(len(weight.shape) == 2, "the table is not a matrix")
    return layer(
        "Embedding", {"weight": weight}, num_embeddings=weight.shape[0], embedding_dim=weight.shape[1]
    )


@recognises(lambda ids, table, rows: op.Gather(table, ids).named(rows))
def embedding(ids: Value, table: Weight, rows: Seen) -> Rule:
    look_up, node = _table(table), rows.producer
    scope = node and place_of(node)
    was_embedding = scope and scope.kind != "scopes" and table.name.endswith(".weight")
    require(was_embedding or constant(ids) is None, "it picks fixed rows")
    if was_embedding:
        return look_up
    # Gather counts negative indices from the end, which an Embedding refuses.
    return lambda ids: look_up(torch.where(ids < 0, ids + table.shape[0], ids))


def _one_hot_product(ids: Term, bias: Term, labels: Term, table: Term, y: Any) -> Term:
    rows = op.MatMul(op.Cast(op.Equal(ids, labels), to=...), table)
    return (rows + bias | rows).named(y)


@recognises(_one_hot_product)
def one_hot_embedding(ids: Value, bias: Value | None, labels: Seen, table: Weight, y: Seen) -> Replacement:
    require(bias is None or constant(bias) is not None, "what it adds is no bias")
    count, numbers = table.shape[0], constant(labels)
    require(dims(ids)[-1:] == (1,) and len(dims(ids)) >= len(dims(labels)), "the indices are not a column")
    require(numbers is not None and numbers.dtype in (torch.int32, torch.int64), "the labels are not indices")
    assert numbers is not None
    require(numbers.shape[-1:] == (count,) and not numbers.is_meta, "there is not one label a row")
    require(numbers.flatten().tolist() == list(range(count)), "the labels are not in order")
    look_up = _table(table)

    def rule(column: Tensor, bias: Tensor | None = None) -> Any:
        # An index that is in no row gives zeros.
        inside = column.clamp(0, count - 1)
        rows = look_up(inside.squeeze(-1)) * (inside == column)
        return rows if bias is None else rows + bias

    return Replacement(rule, [ids, *filter(None, [bias])], [y], home=y.producer)


def _linear(w: Weight, b: Weight | None, rank: int) -> RecognisedLayer:
    """`w` is outputs by inputs, and `rank` is that of the product."""
    outputs, inputs = w.shape
    require(not b or b.lies_along(-1, outputs, max(rank, 1)), "the bias is not one value per output")
    weights = {"weight": w, "bias": b and b.reshape(outputs)}
    return layer("Linear", weights, in_features=inputs, out_features=outputs, bias=b is not None)


def biased(product: Term, b: Term, total: Any) -> Term:
    return (product + b).named(total) | product


def require_own_bias(product: Value, total: Value | None) -> None:
    require(total is None or same_module(product, total), "another module adds that")


@recognises(lambda x, w, b, product, total: biased(op.MatMul(x, w).named(product), b, total))
def matmul(x: Value, w: Weight, b: Weight | None, product: Seen, total: Seen | None) -> Rule:
    require(len(w.shape) == 2, "the weight is not a matrix")
    require_own_bias(product, total)
    return _linear(w.transposed, b, len(dims(x)))


def _over_axes(x: Value, w: Weight, b: Weight | None, inputs: int, outputs: tuple[int, ...]) -> Rule:
    """A Linear from the last `inputs` axes to axes of these sizes, as in Keras's attention."""
    if b:
        fits = b.shape[-len(outputs) :] == outputs and prod(b.shape) == prod(outputs)
        require(fits and len(b.shape) - len(outputs) <= len(dims(x)) - inputs, "the bias is broadcast")
    made = _linear(w.reshape(-1, prod(outputs)).transposed, b and b.reshape(-1), 1)

    def rule(x: Tensor) -> Any:
        y = made(x.flatten(-inputs) if inputs > 1 else x)
        return y.unflatten(-1, outputs) if outputs[1:] else y

    return rule


def _into_heads(x: Term, w: Term, b: Term, the: Any) -> Term:
    return (op.Reshape(op.MatMul(x, w).named(the.product), the.shape).named(the.y) + b).named(the.total)


@recognises(_into_heads)
def matmul_into_heads(
    x: Value, w: Weight, b: Weight, shape: Seen, product: Seen, y: Seen, total: Seen
) -> Rule:
    heads: Any = dims(y)[len(dims(x)) - 1 :]
    require(len(w.shape) == len(heads) == 2 and heads == b.shape[-2:], "it does not make heads")
    require(same_dims(dims(x)[:-1], dims(y)[:-2]) and prod(heads) == w.shape[1], "the leading axes change")
    require_own_bias(product, total)
    return _over_axes(x, w, b, 1, heads)


def _einsum(x: Term, w: Term, b: Term, the: Any) -> Term:
    return biased(op.Einsum(x, w, equation=the.equation).named(the.product), b, the.total)


@recognises(_einsum)
def einsum(x: Value, w: Weight, b: Weight | None, equation: str, product: Seen, total: Seen | None) -> Rule:
    found = re.fullmatch(r"([a-zA-Z.]*)(\w{1,4}),(?:\2(\w+)|(\w)\2)->\1(\w+)", equation.replace(" ", ""))
    require(found and found[5] in (found[3], found[4]), "it does not multiply the last axes by a matrix")
    assert found
    letters, inputs = found[1].replace("...", "") + found[2] + found[5], len(found[2])
    require(len(set(letters)) == len(letters), "it takes a diagonal")
    require(len(w.shape) == inputs + len(found[5]), "the weight does not fit")
    require_own_bias(product, total)
    if len(w.shape) == 2:
        require(w.shape[0 if found[3] else 1] > 1, "the weight may be broadcast")
        return _linear(w.transposed if found[3] else w, b, len(dims(x)))
    require(found[3] and dims(x)[-inputs:] == w.shape[:inputs], "the weight may be broadcast")
    require(len(w.value.uses) == 1, "a flattened copy would not be the same weight")
    return _over_axes(x, w, b, inputs, w.shape[inputs:])


def _gemm(x: Term, w: Term, b: Term, given: Term) -> Term:
    return op.Gemm(x, w, b, others=given) | op.Gemm(x, w, 0.0, others=given)


def _from_gemm(w: Weight, b: Weight | None, given: dict[str, Any]) -> RecognisedLayer:
    require(len(w.shape) == 2 and not given["transA"], "it does not multiply rows by a matrix")
    require(given["alpha"] == 1 and (given["beta"] == 1 or not b), "it is scaled")
    return _linear(w if given["transB"] else w.transposed, b, 2)


def _over_rows(x: Term, w: Term, b: Term, the: Any) -> Term:
    def restored(product: Term) -> Term:
        return op.Reshape(product, the.other_shape, allowzero=...).named(the.y)

    rows = Shared(op.Reshape(x, the.shape, allowzero=...).named(the.rows))
    return restored(_gemm(rows, w, b, the.given)) | biased(restored(op.MatMul(rows, w)), b, the.total)


@recognises(_over_rows)
def product_over_rows(
    x: Value,
    w: Weight,
    b: Weight | None,
    given: Any,
    shape: Seen,
    other_shape: Seen,
    rows: Seen,
    y: Seen,
    total: Seen | None,
) -> Rule:
    """How GPT-2 and Keras apply a matrix to the last of several axes."""
    require(len(w.shape) == len(dims(rows)) == 2, "it does not multiply rows by a matrix")
    require_own_bias(y, total)
    made = _from_gemm(w, b, given) if given else _linear(w.transposed, b, len(dims(x)))
    inputs, outputs = made.spec.settings["in_features"], made.spec.settings["out_features"]
    require(dims(x)[-1:] == (inputs,), "the rows are not those of the last axis")
    require(same_dims((*dims(x)[:-1], outputs), dims(y)), "the leading axes do not come back")
    return made


@recognises(_gemm)
def gemm(x: Value, w: Weight, b: Weight | None, given: Any) -> Rule:
    return _from_gemm(w, b, given)
