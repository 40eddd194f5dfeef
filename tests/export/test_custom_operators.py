"""`roundtrip.exports`, as the manual describes it."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch import nn

import roundtrip
from roundtrip.exporters.lower.registry import RULES
from tests.export.judge import agrees, export, operators


@torch.library.custom_op("export_tests::shifted_pair", mutates_args=())
def shifted_pair(x: torch.Tensor, shift: float, count: int = 1) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.from_numpy(x.detach().numpy() + shift), x.detach().repeat(count, 1)


@shifted_pair.register_fake
def _(x, shift, count=1):
    return torch.empty_like(x), x.new_empty(x.size(0) * count, x.size(1))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return shifted_pair(self.layer(x), 0.5, count=2)


@pytest.fixture(autouse=True)
def own_rules():
    export(nn.ReLU(), torch.ones(1))
    with mock.patch.dict(RULES):
        yield


def test_an_operator_goes_out_as_standard_nodes_and_comes_back_as_itself():
    @roundtrip.exports(shifted_pair)
    def rule(op, x, shift, count=1):
        return op.Add(x, shift), op.Tile(x, [count, 1])

    model, x = Model().eval(), torch.randn(7, 4)
    assert agrees(model, [torch.randn(n, 4) for n in (2, 5, 1)])[7] == ["Gemm", "Add", "Tile"]
    back = roundtrip.load(export(model, torch.randn(2, 4)))
    assert roundtrip.compare(back, model) == []
    torch.testing.assert_close(back(x), model(x), rtol=0, atol=0)


def test_an_operator_goes_out_as_a_node_of_its_own_domain_and_comes_back():
    @roundtrip.exports(shifted_pair)
    def rule(op, x, shift, count=1):
        return op.multi("ShiftedPair", 2, x, shift=shift, times=count, domain="export.tests", version=3)

    @roundtrip.imports("ShiftedPair", domain="export.tests")
    def meaning(x: torch.Tensor, *, shift: float, times: int):
        return x + shift, x.repeat(times, 1)

    model, x = Model().eval(), torch.randn(7, 4)
    proto = export(model, torch.randn(2, 4))
    assert ("export.tests", 3) in [(item.domain, item.version) for item in proto.opset_import]
    del proto.metadata_props[:]
    torch.testing.assert_close(roundtrip.load(proto)(x), model(x))


def test_a_rule_replaces_the_built_in_one():
    roundtrip.exports(torch.sigmoid)(lambda op, x: op.Mul(op.Add(op.Tanh(op.Mul(x, 0.5)), 1), 0.5))
    assert agrees(nn.Sigmoid(), [torch.randn(3)])[20] == ["Mul", "Tanh", "Add", "Mul"]
    assert "Tanh" in operators(export(lambda x: x.sigmoid_(), torch.randn(3)))


def test_a_rule_that_returns_the_wrong_shape_is_refused():
    roundtrip.exports(shifted_pair)(lambda op, x, shift, count=1: (x, op.Tile(x, [1, count])))
    with pytest.raises(roundtrip.RoundtripError, match="its rule returns the shape"):
        export(Model(), torch.randn(2, 4), fallback=True)


def test_an_error_in_a_rule_reaches_its_author():
    roundtrip.exports(shifted_pair)(lambda op, x, shift, count=1: x.no_such_thing)
    with pytest.raises(AttributeError, match="no_such_thing"):
        export(Model(), torch.randn(2, 4))


def test_only_torch_functions_take_a_rule():
    with pytest.raises(roundtrip.RoundtripError, match="custom_op"):
        roundtrip.exports(lambda x: x)(lambda op, x: x)


def test_rules_registered_before_anything_else_replace_the_built_in_ones():
    script = """if True:
        import onnx, torch, roundtrip
        roundtrip.imports("Neg")(lambda x: x + 1)
        roundtrip.exports(torch.sin)(lambda op, x: op.Cos(x))
        text = '<ir_version: 8, opset_import: ["": 13]> g (float[1] x) => (float[1] y) { y = Neg(x) }'
        assert roundtrip.load(onnx.parser.parse_model(text))(torch.ones(1)).item() == 2
        assert roundtrip.to_onnx(lambda x: torch.sin(x), torch.ones(1)).graph.node[0].op_type == "Cos"
    """
    subprocess.run([sys.executable, "-c", script], check=True)
