"""Each layer as its producers spell it: the layer, the inputs, the constants and the nodes.

A constant is a shape, for random weights, or its values.
"""

# ruff: noqa: E501
import math
from dataclasses import dataclass, field

import numpy as np
import onnx.parser
from onnx import numpy_helper


@dataclass
class Spelling:
    # A layer's class, or something that `forward` has to call.
    layer: str
    nodes: str
    constants: dict = field(default_factory=dict)
    inputs: dict = field(default_factory=lambda: {"x": (2, 4, 4)})
    opset: int = 17

    def model(self):
        def declared(name, shape):
            kind = "int64" if name == "ids" else "bool" if name == "keep" else "float"
            return f"{kind}[{','.join(map(str, shape))}] {name}"

        inputs = ", ".join(declared(*item) for item in self.inputs.items())
        header = f'<ir_version: 10, opset_import: ["": {self.opset}]>'
        model = onnx.parser.parse_model(
            f"{header} g ({inputs}) => (float[] y) {{ {self.nodes.replace(';', ' ')} }}"
        )
        random = np.random.default_rng(1)
        for name, given in self.constants.items():
            values = random.uniform(0.2, 1, given) if isinstance(given, tuple) else np.array(given)
            values = values.astype(np.float32) if values.dtype.kind == "f" else values
            model.graph.initializer.append(numpy_helper.from_array(values, name))
        return model

    def feeds(self):
        random = np.random.default_rng(2)
        made = {name: 2 * random.standard_normal(shape, np.float32) for name, shape in self.inputs.items()}
        if "ids" in made:
            made["ids"] = random.integers(-4, 4, self.inputs["ids"])
        if "keep" in made:
            made["keep"] = (made["keep"] > 0) | np.eye(4, dtype=bool)
        return made


IMAGE = {"x": (2, 4, 4, 4)}
QKV = {"q": (2, 4, 4, 4), "k": (2, 4, 4, 4), "v": (2, 4, 4, 4)}
GELU = {"root": math.sqrt(2), "one": 1.0, "half": 0.5}
TANH = {"a": 0.044715, "c": math.sqrt(2 / math.pi), "one": 1.0, "half": 0.5, "three": 3.0}
SIX = {"three": 3.0, "zero": 0.0, "six": 6.0}
GAP = {"high": 0.5, "low": -0.5, "zero": 0.0}
NORM = {"two": 2.0, "eps": 1e-2, "w": (4,), "b": (4,), "one": 1.0}
CENTRED = "m = ReduceMean<axes=[-1]>(x); d = Sub(x, m); p = Pow(d, two); v = ReduceMean<axes=[-1]>(p); e = Add(v, eps); s = Sqrt(e);"
SCORES = "t = Transpose<perm=[0,1,3,2]>(k); s = MatMul(q, t); z = Div(s, two);"
RECURRENT = {"x": (3, 2, 4)}

SPELLINGS = {
    "linear": Spelling("Linear", "p = MatMul(x, w); y = Add(b, p)", {"w": (4, 4), "b": (4,)}),
    "gemm": Spelling(
        "Linear",
        "y = Gemm<transB=1, alpha=1.0, beta=1.0, transA=0>(x, w, b)",
        {"w": (4, 4), "b": (4,)},
        {"x": (4, 4)},
    ),
    "gemm over rows": Spelling(
        "Linear",
        "r = Reshape(x, rows); g = Gemm(r, w, b); y = Reshape(g, back)",
        {"w": (4, 4), "b": (4,), "rows": [-1, 4], "back": [2, 4, 4]},
    ),
    "keras dense": Spelling(
        "Linear",
        "r = Reshape(x, rows); p = MatMul(r, w); s = Reshape(p, back); y = Add(s, b)",
        {"w": (4, 4), "b": (4,), "rows": [-1, 4], "back": [2, 4, 4]},
    ),
    "einsum": Spelling(
        "Linear", 'p = Einsum<equation="abc,cd->abd">(x, w); y = Add(p, b)', {"w": (4, 4), "b": (4,)}
    ),
    "embedding": Spelling("Embedding", "y = Gather<axis=0>(w, ids)", {"w": (4, 4)}, {"ids": (2, 5)}),
    "one-hot embedding": Spelling(
        "Embedding",
        "e = Equal(ids, labels); h = Cast<to=1>(e); y = MatMul(h, w)",
        {"w": (3, 4), "labels": [0, 1, 2]},
        {"ids": (2, 5, 1)},
    ),
    "one-hot embedding with a bias": Spelling(
        "self.embedding(",
        "e = Equal(ids, labels); h = Cast<to=1>(e); p = MatMul(h, w); y = Add(p, b)",
        {"w": (3, 4), "b": (4,), "labels": [0, 1, 2]},
        {"ids": (2, 5, 1)},
    ),
    "paddle conv": Spelling(
        "Conv2d",
        "c = Conv<pads=[1,1,1,1], strides=[1,1], dilations=[1,1]>(x, w); y = Add(c, b)",
        {"w": (4, 4, 3, 3), "b": (1, 4, 1, 1)},
        IMAGE,
    ),
    "same conv": Spelling(
        "Conv2d",
        'y = Conv<auto_pad="SAME_UPPER", strides=[2,1]>(x, w)',
        {"w": (4, 4, 3, 2)},
        {"x": (2, 4, 6, 5)},
    ),
    "keras conv1d": Spelling(
        "Conv1d",
        "u = Unsqueeze(x, at); t = Transpose<perm=[0,3,1,2]>(u); c = Conv<pads=[0,1,0,1], strides=[1,1]>(t, w); r = Transpose<perm=[0,2,3,1]>(c); s = Squeeze(r, at); y = Add(s, b)",
        {"w": (4, 4, 1, 3), "b": (4,), "at": [1]},
    ),
    "conv3d": Spelling(
        "Conv3d", "y = Conv<group=2>(x, w, b)", {"w": (4, 2, 2, 2, 2), "b": (4,)}, {"x": (1, 4, 3, 3, 3)}
    ),
    "conv transpose": Spelling(
        "ConvTranspose2d",
        "c = ConvTranspose<strides=[2,2], pads=[1,0,0,1], output_padding=[1,0]>(x, w); y = Add(c, b)",
        {"w": (4, 4, 3, 3), "b": (4, 1, 1)},
        IMAGE,
    ),
    "max pool": Spelling(
        "MaxPool2d",
        "y = MaxPool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,0], ceil_mode=1, dilations=[1,1]>(x)",
        {},
        IMAGE,
    ),
    "average pool": Spelling(
        "AvgPool2d",
        "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=0, count_include_pad=1>(x)",
        {},
        IMAGE,
    ),
    "mean pool": Spelling("AdaptiveAvgPool2d", "y = ReduceMean<axes=[-1,-2], keepdims=1>(x)", {}, IMAGE),
    "batch norm": Spelling(
        "BatchNorm1d", "y = BatchNormalization<epsilon=0.01>(x, w, b, m, v)", dict.fromkeys("wbmv", (4,))
    ),
    "layer norm": Spelling(
        "LayerNorm", "y = LayerNormalization<axis=-1>(x, w, b)", dict.fromkeys("wb", (4,))
    ),
    "torch layer norm": Spelling("LayerNorm", CENTRED + "n = Div(d, s); o = Mul(n, w); y = Add(o, b)", NORM),
    "keras layer norm": Spelling(
        "LayerNorm",
        CENTRED
        + "r = Reciprocal(s); i = Mul(r, w); a = Mul(x, i); c = Mul(m, i); f = Sub(b, c); y = Add(a, f)",
        NORM,
    ),
    "flax layer norm": Spelling(
        "LayerNorm",
        "s1 = ReduceSum<keepdims=0>(x, axes); m = Mul(s1, share); xx = Mul(x, x); s2 = ReduceSum<keepdims=0>(xx, axes); m2 = Mul(s2, share);"
        "mm = Mul(m, m); v = Sub(m2, mm); p = Max(zero, v); vr = Reshape(p, kept); e = Add(vr, eps); s = Sqrt(e); r = Reciprocal(s);"
        "i = Mul(r, w); mr = Reshape(m, kept); d = Sub(x, mr); o = Mul(d, i); y = Add(o, b)",
        {
            "axes": [1],
            "share": 0.25,
            "zero": 0.0,
            "kept": [2, 1, 4],
            "eps": 1e-2,
            "w": (1, 4, 1),
            "b": (1, 4, 1),
        },
    ),
    "rms norm": Spelling(
        "RMSNorm",
        "p = Pow(x, two); v = ReduceMean<axes=[-1]>(p); e = Add(v, eps); s = Sqrt(e); r = Div(one, s); n = Mul(x, r); y = Mul(w, n)",
        NORM,
    ),
    "instance norm": Spelling(
        "InstanceNorm2d", "y = InstanceNormalization<epsilon=0.01>(x, w, b)", dict.fromkeys("wb", (4,)), IMAGE
    ),
    "group norm": Spelling(
        "GroupNorm",
        "g = Reshape(x, by); n = InstanceNormalization(g, ones, zeros); s = Shape(x); r = Reshape(n, s); o = Mul(r, w); y = Add(o, b)",
        {"by": [0, 2, -1], "ones": [1.0, 1.0], "zeros": [0.0, 0.0], "w": (4, 1, 1), "b": (4, 1, 1)},
        IMAGE,
    ),
    "gelu": Spelling(
        "GELU", "a = Div(x, root); e = Erf(a); s = Add(e, one); m = Mul(x, s); y = Mul(m, half)", GELU
    ),
    "gpt gelu": Spelling(
        "GELU",
        "h = Mul(x, half); p = Pow(x, three); m = Mul(p, a); s = Add(x, m); i = Mul(s, c); t = Tanh(i); o = Add(t, one); y = Mul(h, o)",
        TANH,
    ),
    "jax gelu": Spelling(
        "GELU",
        "p = Mul(a, x); p2 = Mul(x, p); p3 = Mul(x, p2); s = Add(x, p3); i = Mul(c, s); t = Tanh(i); o = Add(one, t); h = Mul(half, o); y = Mul(x, h)",
        TANH,
    ),
    "silu": Spelling("SiLU", "s = Sigmoid(x); y = Mul(s, x)"),
    "mish": Spelling("Mish", "s = Softplus(x); t = Tanh(s); y = Mul(x, t)"),
    "paddle hardswish": Spelling(
        "Hardswish", "a = Add(x, three); c = Clip(a, zero, six); m = Mul(x, c); y = Div(m, six)", SIX
    ),
    "torch hardswish": Spelling("Hardswish", "s = HardSigmoid<alpha=0.16666667, beta=0.5>(x); y = Mul(x, s)"),
    "paddle hardsigmoid": Spelling("HardSigmoid", "y = HardSigmoid<alpha=0.2, beta=0.5>(x)"),
    "relu6": Spelling("ReLU6", "y = Clip(x, zero, six)", SIX),
    "prelu": Spelling("PReLU", "y = PRelu(x, w)", {"w": (4, 1)}),
    "selu": Spelling("SELU", "y = Selu<gamma=1.05070099>(x)"),
    "leaky relu": Spelling("LeakyReLU", "m = Mul(half, x); y = Max(x, m)", GELU),
    "softplus": Spelling(
        "Softplus",
        "m = Mul(x, two); s = Softplus(m); d = Div(s, two); g = Greater(m, one); y = Where(g, x, d)",
        {"two": 2.0, "one": 1.0},
    ),
    "hardshrink": Spelling(
        "Hardshrink", "g = Greater(x, high); l = Less(x, low); o = Or(g, l); y = Where(o, x, zero)", GAP
    ),
    "softshrink": Spelling(
        "Softshrink",
        "a = Abs(x); g = Greater(a, high); s = Sign(x); m = Mul(s, high); d = Sub(x, m); z = Mul(x, zero); y = Where(g, d, z)",
        GAP,
    ),
    "dropout": Spelling("Dropout", "y = Dropout(x, half)", GELU),
    "flatten": Spelling(".flatten(1)", "y = Reshape(x, shape)", {"shape": [-1, 16]}),
    "flatten within": Spelling(".flatten(1, 2)", "y = Reshape(x, shape)", {"shape": [0, -1, 4]}, IMAGE),
    "unsqueeze": Spelling(".unsqueeze(-1)", "y = Reshape(x, shape)", {"shape": [-1, 4, 4, 1, 1]}),
    "softmax": Spelling(
        "torch.softmax",
        "m = ReduceMax<axes=[1]>(x); d = Sub(x, m); e = Exp(d); s = ReduceSum(e, axes); y = Div(e, s)",
        {"axes": [1]},
    ),
    "log softmax": Spelling(
        "precise_log_softmax(",
        "m = ReduceMax<axes=[1]>(x); d = Sub(x, m); e = Exp(d); s = ReduceSum(e, axes); l = Log(s); y = Sub(d, l)",
        {"axes": [1]},
    ),
    "attention": Spelling(
        "F.scaled_dot_product_attention",
        SCORES + "a = Add(z, mask); p = Softmax<axis=-1>(a); y = MatMul(p, v)",
        {"two": 2.0},
        QKV | {"mask": (2, 1, 4, 4)},
    ),
    "filled attention": Spelling(
        "F.scaled_dot_product_attention",
        SCORES + "a = Where(keep, z, low); p = Softmax<axis=3>(a); y = MatMul(p, v)",
        {"two": 3.0, "low": -3e38},
        QKV | {"keep": (4, 4)},
    ),
    "lstm": Spelling(
        "LSTM",
        'o, h, c = LSTM<hidden_size=2, direction="bidirectional", input_forget=0>(x, w, r, b); t = Transpose<perm=[0,2,1,3]>(o); y = Reshape(t, shape)',
        {"w": (2, 8, 4), "r": (2, 8, 2), "b": (2, 16), "shape": [0, 0, -1]},
        RECURRENT,
    ),
    "gru": Spelling(
        "GRU",
        'o, h = GRU<hidden_size=2, linear_before_reset=1, direction="reverse">(x, w, r, b, "", h0); y = Add(o, h)',
        {"w": (1, 6, 4), "r": (1, 6, 2), "b": (1, 12)},
        RECURRENT | {"h0": (1, 2, 2)},
    ),
    "rnn": Spelling(
        "RNN",
        'o = RNN<hidden_size=2, activations=["Relu"]>(x, w, r); y = Squeeze(o, at)',
        {"w": (1, 2, 4), "r": (1, 2, 2), "at": [1]},
        RECURRENT,
    ),
    "lstm cell": Spelling(
        "LSTMCell",
        "a = Gemm<transB=1>(x, w); b = Gemm<transB=1>(h, r); s = Add(a, b); i, f, g, o = Split<axis=1>(s); si = Sigmoid(i); sf = Sigmoid(f); tg = Tanh(g);"
        "so = Sigmoid(o); kept = Mul(sf, c); new = Mul(si, tg); c2 = Add(kept, new); t = Tanh(c2); y = Mul(so, t)",
        {"w": (8, 3), "r": (8, 2)},
        {"x": (2, 3), "h": (2, 2), "c": (2, 2)},
    ),
}
