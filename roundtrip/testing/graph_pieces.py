"""Pieces of ONNX graph, spelt as other exporters spell them. Each takes a value and gives one."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from onnx import TensorProto

if TYPE_CHECKING:
    from roundtrip.testing.graph_strategies import GraphWriter

Piece = Callable[["GraphWriter", str], str]
PIECES: list[Piece] = []


def piece(function: Piece) -> Piece:
    PIECES.append(function)
    return function


@piece
def activation(op: "GraphWriter", x: str) -> str:
    plain = "Relu Sigmoid Tanh Softplus Softsign HardSwish Mish Erf Sin Abs Neg Identity Dropout"
    return op.either(
        [
            lambda: op.node(op.pick(plain.split()), x),
            lambda: op.node(op.pick(["LeakyRelu", "Elu", "Selu", "Celu"]), x, alpha=op.pick([None, 0.25])),
            lambda: op.HardSigmoid(x, alpha=op.pick([None, 1 / 6]), beta=op.pick([None, 0.25])),
            lambda: op.Gelu(x, approximate=op.pick([None, "tanh"])),
            lambda: op.Clip(x, min=op.pick([0.0, -1.0, None]), max=op.pick([6.0, 0.5, None])),
            lambda: op.PRelu(x, op.weight(1)),
            lambda: op.node(op.pick(["Softmax", "LogSoftmax"]), x, axis=op.pick([None, -1, 1])),
        ]
    )


@piece
def spelt_activation(op: "GraphWriter", x: str) -> str:
    """Some constants are near misses, which must not be taken for the usual formula."""
    half, three = op.pick([0.5, 0.5, 0.51]), op.pick([3.0, 3.0, 2.0])

    def tanh_gelu() -> str:
        inner = op.Mul(op.Add(x, op.Mul(op.Pow(x, three), 0.044715)), 0.7978846)
        return op.Mul(op.Mul(x, half), op.Add(op.Tanh(inner), 1.0))

    def softmax() -> str:
        powers = op.Exp(op.Sub(x, op.ReduceMax(x, axes=[-1])))
        return op.Div(powers, op.ReduceSum(powers, axes=[op.pick([-1, -1, 1])]))

    return op.either(
        [
            lambda: op.Mul(x, op.Sigmoid(x)),
            lambda: op.Mul(op.Mul(x, op.Add(op.Erf(op.Div(x, 1.4142135)), 1.0)), half),
            lambda: op.Div(op.Mul(x, op.Clip(op.Add(x, three), min=0.0, max=6.0)), 6.0),
            lambda: op.Mul(x, op.HardSigmoid(x, alpha=op.pick([1 / 6, 0.2]))),
            lambda: op.Mul(x, op.Tanh(op.Softplus(x))),
            tanh_gelu,
            softmax,
        ]
    )


@piece
def linear(op: "GraphWriter", x: str) -> str:
    width, outputs = op.shape[-1], op.pick([3, op.shape[-1], 1])
    if len(op.shape) == 2 and op.pick([True, False]):
        transposed = op.pick([1, 0])
        weight = op.weight(*(outputs, width)[:: 1 if transposed else -1])
        bias = [op.weight(*op.pick([(outputs,), (1, outputs), (1,)]), role="bias")] * op.pick([1, 0])
        alpha, beta = op.pick([None, 0.5]), op.pick([None, 2.0])
        return op.Gemm(x, weight, *bias, transB=transposed, alpha=alpha, beta=beta)
    transposed = op.pick([False, True])
    y = op.MatMul(x, op.Transpose(op.weight(outputs, width)) if transposed else op.weight(width, outputs))
    return op.Add(y, op.weight(*op.pick([(outputs,), (1,)]), role="bias")) if op.pick([True, False]) else y


@piece
def convolution(op: "GraphWriter", x: str) -> str:
    channels, axes = op.shape[1], len(op.shape) - 2
    group, kernel = op.pick([1, channels]), [op.pick([1, 2, 3]) for _ in range(axes)]
    outputs, transposed = group * op.pick([1, 2, 3]), op.pick([False, False, True])
    sizes = (channels, outputs // group) if transposed else (outputs, channels // group)
    padding: dict[str, Any] = op.pick(
        [{}, {"pads": op.ints(2 * axes, 0, 1)}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}]
    )
    dilations = None if "auto_pad" in padding else op.pick([None, [2] * axes])
    bias = op.pick(["own", "added", "none"])
    inputs = [op.weight(*sizes, *kernel)] + ([op.weight(outputs, role="bias")] if bias == "own" else [])
    # With SAME, onnxruntime and the specification differ on a transposed stride that exceeds its kernel.
    strides = [op.pick([1, min(size, 2) if transposed and "auto_pad" in padding else 2]) for size in kernel]
    settings = {"group": group, "strides": strides, "dilations": dilations, **padding}
    y = op.node("ConvTranspose" if transposed else "Conv", x, *inputs, kernel_shape=kernel, **settings)
    if bias == "added":
        return op.Add(y, op.Reshape(op.weight(outputs, role="bias"), shape=[1, -1] + [1] * axes))
    return y


@piece
def norm(op: "GraphWriter", x: str) -> str:
    def affine(size: int) -> list[str]:
        return [op.weight(size), op.weight(size, role="bias")]

    def statistics() -> list[str]:
        return [op.weight(channels, role="running_mean"), op.weight(channels, role="running_var")]

    channels, epsilon = op.shape[1], op.pick([None, 0.125])
    # Where `load` cannot know the size, it gives an nn.InstanceNorm, and that refuses a single value.
    per_image = op.InstanceNormalization if max(op.smallest[2:], default=1) > 1 else op.LayerNormalization
    return op.either(
        [
            lambda: op.BatchNormalization(x, *affine(channels), *statistics(), epsilon=epsilon),
            lambda: per_image(x, *affine(channels), epsilon=epsilon),
            lambda: op.LayerNormalization(x, *affine(op.shape[-1])[: op.pick([2, 1])], epsilon=epsilon),
            lambda: op.LpNormalization(x, axis=op.pick([-1, 1]), p=op.pick([2, 1])),
            lambda: op.LRN(x, size=3, alpha=0.5),
        ]
    )


@piece
def spelt_norm(op: "GraphWriter", x: str) -> str:
    axes = op.pick([[-1], [-1], [1], [-2, -1]])
    centred = op.Sub(x, op.ReduceMean(x, axes=axes)) if op.pick([True, False]) else x
    squares = op.Pow(centred, 2.0) if op.pick([True, False]) else op.Mul(centred, centred)
    spread = op.Sqrt(op.Add(op.ReduceMean(squares, axes=op.pick([axes, axes, [-1]])), 0.125))
    y = op.Div(centred, spread) if op.pick([True, False]) else op.Mul(centred, op.Reciprocal(spread))
    shape = op.pick([op.shape[-1:], op.per_channel])
    return op.Add(op.Mul(y, op.weight(*shape)), op.weight(*shape, role="bias")) if op.pick([1, 0]) else y


@piece
def pooling(op: "GraphWriter", x: str) -> str:
    axes = len(op.shape) - 2
    kind = op.pick(["MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"])
    if kind.startswith("Global"):
        return op.node(kind, x)
    window = {
        # onnxruntime gives a result even for a window that does not fit, against the specification.
        "kernel_shape": [min(op.pick([2, 3]), size) for size in op.smallest[2:]],
        "strides": op.ints(axes, 1, 2),
        "pads": op.ints(2 * axes, 0, 1),
    }
    counted = op.pick([None, 1]) if kind == "AveragePool" else None
    return op.node(kind, x, **window, count_include_pad=counted)


@piece
def reduction(op: "GraphWriter", x: str) -> str:
    kind = op.pick(["Mean", "Sum", "Max", "Min", "L1", "L2", "LogSumExp", "SumSquare"])
    return op.node(f"Reduce{kind}", x, axes=op.pick([[-1], [1], [2, 3]]), keepdims=op.pick([None, 0]))


@piece
def rearranging(op: "GraphWriter", x: str) -> str:
    rank = len(op.shape)

    def by_own_sizes() -> str:
        batch = op.Unsqueeze(op.Gather(op.Shape(x), np.array(0), axis=0), axes=[0])
        return op.Reshape(x, op.Concat(batch, np.array(op.pick([[-1], [2, -1], [1, -1, 1]])), axis=0))

    return op.either(
        [
            lambda: op.Transpose(x, perm=[0, *range(2, rank), 1]),
            lambda: op.Flatten(x, axis=op.pick([1, 2])),
            lambda: op.Reshape(x, shape=op.pick([[0, -1], [0, 0, -1], [-1, op.shape[-1]]])),
            lambda: op.Unsqueeze(x, axes=[op.pick([1, rank])]),
            lambda: op.Slice(
                x, starts=[op.pick([1, -2])], ends=[op.pick([99, -1])], axes=[op.pick([1, rank - 1])]
            ),
            lambda: op.Slice(x, starts=[-1], ends=[-99], axes=[rank - 1], steps=[op.pick([-1, -2])]),
            lambda: op.Gather(x, np.array(op.pick([0, [-1, 0], [[0], [1]]])), axis=op.pick([1, -1])),
            lambda: op.Pad(
                x,
                pads=[0] * (rank - 1) + [1] + [0] * (rank - 1) + [op.pick([1, 0])],
                mode=op.pick([None, "edge", "reflect"]),
            ),
            lambda: op.Tile(x, repeats=[1] * (rank - 1) + [2]),
            lambda: op.SpaceToDepth(x, blocksize=2),
            lambda: op.DepthToSpace(x, blocksize=2, mode=op.pick([None, "CRD"])),
            lambda: op.CumSum(x, np.array(-1), exclusive=op.pick([0, 1]), reverse=op.pick([0, 1])),
            by_own_sizes,
        ]
    )


@piece
def resizing(op: "GraphWriter", x: str) -> str:
    scales = [1.0, 1.0] + [op.pick([2.0, 1.5, 0.5])] * (len(op.shape) - 2)
    grid = op.pick([None, "asymmetric", "align_corners"])
    return op.Resize(x, scales=scales, mode=op.pick([None, "linear"]), coordinate_transformation_mode=grid)


@piece
def arithmetic(op: "GraphWriter", x: str) -> str:
    """With a constant, or with any earlier value: that makes residuals, and second readers."""
    other = op.either([op.earlier, op.earlier, lambda: op.weight(*op.per_channel), lambda: op.weight()])
    kind = op.pick(["Add", "Mul", "Sub", "Max", "Sum", "Concat", "Where", "PRelu"])
    if kind == "Where":
        return op.Where(op.Greater(x, 0.25), x, other)
    return op.node(kind, x, other, axis=op.pick([1, -1]) if kind == "Concat" else None)


@piece
def attention(op: "GraphWriter", x: str) -> str:
    rank, width = len(op.shape), op.shape[-1]
    query, key, value = (op.MatMul(x, op.weight(width, width, role=role)) for role in "qkv")
    scores = op.MatMul(query, op.Transpose(key, perm=[*range(rank - 2), rank - 1, rank - 2]))
    scores = op.node(op.pick(["Div", "Mul"]), scores, 2.0)
    scores = op.Add(scores, op.weight(op.shape[-2], role="mask")) if op.pick([False, True]) else scores
    return op.MatMul(op.Softmax(scores, axis=op.pick([rank - 1, rank - 1, rank - 2])), value)


@piece
def embedding(op: "GraphWriter", x: str) -> str:
    ids = op.Cast(op.Greater(x, 0.25), to=op.pick([TensorProto.INT64, TensorProto.INT32]))
    return op.Gather(op.weight(3, 2), ids)


@piece
def recurrence(op: "GraphWriter", x: str) -> str:
    kind, gates = op.pick([("LSTM", 4), ("GRU", 3), ("RNN", 1)])
    direction = op.pick(["forward", "reverse", "bidirectional"])
    sides = 2 if direction == "bidirectional" else 1
    weights = [op.weight(sides, 2 * gates, op.shape[-1], role="w"), op.weight(sides, 2 * gates, 2, role="r")]
    weights += [op.weight(sides, 4 * gates, role="bias")] * op.pick([1, 0])
    reset = op.pick([1, None]) if kind == "GRU" else None
    return op.node(kind, x, *weights, hidden_size=2, direction=direction, linear_before_reset=reset)


@piece
def choice(op: "GraphWriter", x: str) -> str:
    test = op.Greater(op.ReduceSum(x, keepdims=0), 0.25)
    then, otherwise = (op.branch(lambda: op.pick([activation, spelt_activation])(op, x)) for _ in range(2))
    return op.If(test, then_branch=then, else_branch=otherwise)
