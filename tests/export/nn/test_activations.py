import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn

from tests.export.judge import agrees, drawn, export, pick, run
from tests.export.nn.helpers import images, perturbed


@drawn
def test_activations(data):
    a = pick(data, 0.25, 1, 2.5)

    def all_of_them(x):
        plain = F.relu, F.relu6, F.selu, F.silu, F.mish, F.hardsigmoid, F.hardswish, F.logsigmoid, F.softsign
        scaled = F.leaky_relu, F.elu, F.celu, F.softplus, F.softshrink, F.hardshrink
        return [
            *[function(x) for function in (*plain, F.tanhshrink, F.gelu, F.rrelu, torch.relu)],
            *[function(x, a) for function in scaled],
            F.celu(x, -4 * a),
            F.gelu(x, approximate="tanh"),
            F.hardtanh(x, -a, 3),
            F.softplus(x, 2, a),
            F.threshold(x, a, -7),
            F.relu(x * 2, inplace=True),
            F.elu_(x * 2, a),
            F.glu(x, 1),
        ]

    agrees(all_of_them, [x * pick(data, 1, 6) for x in images(data, pick(data, 0, 2), channels=4)], since=9)


@pytest.mark.parametrize(
    ("function", "opset", "operator"),
    [(F.celu, 12, "Celu"), (F.hardswish, 14, "HardSwish"), (F.mish, 18, "Mish"), (F.gelu, 20, "Gelu")],
)
def test_fused_operator_is_used_as_soon_as_it_exists(function, opset, operator):
    assert agrees(lambda x: function(x), [torch.randn(5)], since=9)[opset] == [operator]


@drawn
def test_prelu(data):
    agrees(perturbed(nn.PReLU(pick(data, 1, 2))), images(data, pick(data, 0, 1, 2)))


@drawn
def test_softmax(data):
    examples = images(data, pick(data, 0, 1, 2))
    dim = data.draw(st.integers(-examples[0].ndim, examples[0].ndim - 1))
    agrees(
        lambda x: (x.softmax(dim), F.log_softmax(x, dim, dtype=torch.float64), F.softmin(x, dim)),
        examples,
    )


def test_dropout_leaves_no_node_in_eval_mode():
    layers = nn.Dropout(), nn.Dropout2d(), nn.AlphaDropout(), nn.FeatureAlphaDropout(), nn.ReLU()
    assert agrees(nn.Sequential(*layers).eval(), [torch.randn(2, 3, 4, 4)])[7] == ["Relu"]


def test_dropout_that_is_always_on_still_drops():
    x = torch.ones(10_000)
    (y,) = run(export(lambda x: F.dropout(x, 0.75), x), x)
    assert y.unique().tolist() == [0, 4]
    assert y.mean() == pytest.approx(1, abs=0.1)


def test_gumbel_softmax_draws_with_the_given_odds():
    logits = torch.tensor([0.1, 0.2, 0.7]).log().expand(10_000, 3)
    (y,) = run(export(lambda x: F.gumbel_softmax(x, hard=True), logits), logits)
    assert y.mean(0).tolist() == pytest.approx([0.1, 0.2, 0.7], abs=0.03)
