"""Models to write source for. Each case gives a loaded model, and the calls to make."""

from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import onnx.parser
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import roundtrip
from tests.recognise.judging import exported, perturbed, without_names
from tests.recognise.spellings import SPELLINGS
from tests.recognise.test_nesting import Block, Language, language_file, residual_network, text
from tests.recognise.test_patterns import Attending, Recurrent

CASES = {}
# Each would do something other than name a module, if it reached the source as it is.
ODD_NAMES = ["a.b", "a_b", "a-b", "forward", "class", "self", "torch", 'x"', "x'", "x\ny", '"""', "\\", "é"]
ODD_NAMES += ["__x", "l", "x); raise SystemExit #", "{x}", "0", "load"]


def case(function):
    CASES[function.__name__] = function
    return function


def ours(model, *calls, **options):
    return roundtrip.load(roundtrip.to_onnx(perturbed(model), calls[0]), **options), calls


def theirs(model, *inputs):
    return roundtrip.load(exported(perturbed(model), *inputs)), [inputs]


def parsed(source, *calls):
    return roundtrip.load(
        onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> {source}')
    ), calls


@case
def our_transformer():
    return ours(Language([Block(), Block(), Block()], tied=True), text(), text(1, 3), fuse=True)


@case
def our_stock_layers():
    images = nn.Conv2d(3, 4, (3, 1), padding="same", padding_mode="reflect"), nn.BatchNorm2d(4), nn.PReLU(4)
    pools = nn.MaxPool2d((2, 2), dilation=(1, 1)), nn.Upsample(scale_factor=2), nn.LayerNorm((6, 6))
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(36, 2, 8, batch_first=True), 2)
    model = nn.Sequential(*images, *pools, nn.Flatten(2), encoder, nn.Dropout(), nn.GRU(36, 3))
    model[0].weight.requires_grad = False
    return ours(model.to(memory_format=torch.channels_last), (torch.randn(2, 3, 6, 6),))


@dataclass
class Result:
    scores: torch.Tensor
    pair: tuple


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        shared = nn.Linear(4, 4)
        self.first, self.unused = nn.Sequential(OrderedDict(a=shared, b=nn.Tanh())), nn.Linear(1, 1)
        self.table = nn.ModuleDict({"again": shared, "norm": nn.LayerNorm(4, bias=False)})
        self.scales = nn.ParameterList([torch.randn(4), torch.randn(())])
        self.steps, self.mask = nn.Buffer(torch.tensor(0)), nn.Buffer(torch.rand(4) > 0.5, persistent=False)
        self.plain = torch.randn(4)

    def forward(self, x):
        x = self.table["norm"](self.table["again"](self.first(x))) * self.scales[0] - self.scales[1]
        if self.training:
            self.steps += 1
            x = F.dropout(x, 0.3)
        with torch.no_grad():
            level = x.mean()
        hidden = self.mask == False  # noqa: E712
        return Result(
            x.masked_fill(hidden, -1) + self.plain, namedtuple("Pair", "a b")(level, x.shape[0] * x)
        )


@case
def our_assorted_code():
    return ours(Assorted(), (torch.randn(3, 4),), (torch.randn(1, 4),))


class Tables(nn.Module):
    """None of its tensors but the layer's is in its `state_dict`."""

    def __init__(self, shift):
        super().__init__()
        self.layer = nn.Linear(20, 20)
        self.long = nn.Buffer(torch.randn(20) + shift, persistent=False)
        self.same = nn.Buffer(torch.linspace(0, 1, 20), persistent=False)
        self.short = nn.Buffer(torch.tensor([[0.1], [-torch.inf], [shift / 3]]), persistent=False)
        self.order, self.level = torch.randperm(20), torch.full((20,), 1 / 3, dtype=torch.float64)

    def forward(self, x):
        x = torch.maximum(self.layer(x) * self.long + self.same, self.short)
        return x[:, self.order] + (x * self.level).to(x.dtype)


@case
def our_constants():
    model = nn.Sequential(Tables(1), Tables(2))
    return roundtrip.load(roundtrip.to_onnx(model, shapes=[(3, 20)])), [(torch.randn(3, 20),)]


@case
def our_mixed_precision():
    model, [(x,)] = our_constants()
    model.bfloat16()[1].extra = nn.Linear(2, 2).double()
    return model, [(x.bfloat16(),)]


@case
def our_layers_with_buffers_for_weights():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * F.linear(x, self.weight, self.bias)

    model = nn.Sequential(nn.Linear(2, 2), Doubled(2, 2), nn.Linear(2, 2))
    for layer, persistent in zip(model, (True, True, False)):
        del layer.weight
        layer.weight = nn.Buffer(torch.randn(2, 2), persistent=persistent)
    return ours(model, (torch.randn(3, 2),))


class Arithmetic(nn.Module):
    def forward(self, a, b, c):
        sums = a - (b - c), a - b - c, a / (b * c), a / b * c, (a + b) * c, a + (b + c), 1 - (2 - a), -(a + b)
        powers = (-a) ** 2, -(a**2), (a**b) ** c, a ** (b**c), 2 ** (a * b), a * -1.5, (a // b) % (c // 0.1)
        return *sums, *powers, ((a < b) & (b < c)) == (a + 1 > c), ~(a > b) | (a > c), (a @ b.T) * (a @ c.T)


@case
def our_arithmetic():
    return ours(Arithmetic(), tuple(torch.rand(3, 2, 2) + 0.5))


@case
def our_odd_module_names():
    names = [name for name in ODD_NAMES if "." not in name and name != "forward"]

    class Holder(nn.Module):
        def forward(self, x):
            return [layer(x) for layer in self.children()]

    model = Holder()
    for name in names:
        model.add_module(name, nn.Sequential(OrderedDict({name: nn.Linear(2, 2)})))
    return ours(model, (torch.randn(3, 2),))


@case
def our_odd_class_names():
    def forward(self, x):
        return self.inner(x).flatten(1)[:, :2] + 1

    model = nn.Linear(2, 2)
    for name in [*ODD_NAMES, "Fused", "Output", "Path", "Any", "model", "range", "dataclasses", "CallError"]:
        outer = type(name, (nn.Module,), {"forward": forward})()
        outer.inner, model = model, outer
    return roundtrip.load(roundtrip.to_onnx(model, shapes=[(3, 2)])), [(torch.randn(3, 2),)]


@case
def their_odd_names():
    nodes, weights = [], []
    for at, name in enumerate(ODD_NAMES):
        weights.append(numpy_helper.from_array(torch.randn(2, 2).numpy(), f"{name}.weight"))
        nodes.append(helper.make_node("Gemm", [name, f"{name}.weight"], [f"y{at}"], f"/{name}/Gemm"))
    ends = [ODD_NAMES, [node.output[0] for node in nodes]]
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, (3, 2)) for name in end] for end in ends]
    graph = helper.make_graph(nodes, '"""', *ends, weights)
    model = roundtrip.load(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]))
    assert len(list(model.parameters())) == len(ODD_NAMES)
    return model, [tuple(torch.randn(len(ODD_NAMES), 3, 2))]


@case
def their_transformer():
    return roundtrip.load(language_file(perturbed(Language([Block(), Block()])), False)), [text(), text(1, 3)]


@case
def their_nameless_blocks():
    x = torch.randn(2, 3, 6, 6)
    return roundtrip.load(without_names(exported(residual_network(), x))), [(x,)]


@case
def their_recurrent_layers():
    return theirs(Recurrent(), torch.randn(2, 7, 3), torch.randn(2, 7, 5))


@case
def their_attention_layers():
    padding = torch.arange(12).view(2, 6) > 9
    return theirs(Attending(), torch.randn(2, 5, 8), torch.randn(2, 6, 8), padding, torch.randn(4, 5, 3))


@case
def their_one_hot_embedding():
    spelling = SPELLINGS["one-hot embedding"]
    return roundtrip.load(spelling.model()), [(torch.from_numpy(spelling.feeds()["ids"]),)]


@case
def their_control_flow():
    source = """g (float[n] x, int64 rounds, bool flag) => (float[n] y, float[r, n] rows) {
        y, rows = Loop(rounds, "", x) <body = b (int64 i, bool go, float[n] v) => (bool on, float[n] w, float[n] row) {
            on = Identity(go)
            w = If(flag) <then_branch = t () => (float[n] a) { a = Add(v, x) }, else_branch = e () => (float[n] c) { c = Sin(v) }>
            row = Neg(w)
        }>
    }"""  # noqa: E501
    x = torch.randn(3)
    return parsed(source, (x, torch.tensor(3), torch.tensor(True)), (x, torch.tensor(0), torch.tensor(False)))


@case
def their_operators_with_no_torch_spelling():
    source = """g (float[n, 4] x, int64[2] shape, int64[1] axes)
    => (uint8[n, 4] q, float[a, b] e, float[c, d] r) {
        q, s, z = DynamicQuantizeLinear(x)
        d = DequantizeLinear(q, s, z)
        e = Expand(d, shape)
        r = ReduceSum(e, axes)
    }"""
    return parsed(source, (torch.randn(1, 4), torch.tensor([3, 1]), torch.tensor([0])))
