"""A node with no rule is no obstacle if it feeds only results that nothing reads."""

import pytest
import torch

import roundtrip
from roundtrip.errors import UnsupportedError
from tests.importing.graphs import assert_agrees, parse

# In each, `{}` is an operator, and only `dead` depends on it.
GRAPHS = {
    "function": """{{ dead, y = local.Both(x) }}
        <domain: "local", opset_import: ["": 18, "com.microsoft": 1]>
        Both (a) => (b, c) {{ i = {}(a) b = Relu(i) c = Neg(a) }}""",
    "If": """{{ dead, y = If(c) <
        then_branch = t () => (float[2, 2] a, float[2, 2] b) {{ a = {}(x) b = Neg(x) }},
        else_branch = e () => (float[2, 2] a, float[2, 2] b) {{ a = Abs(x) b = Abs(x) }}> }}""",
    "Loop": """{{ n = Constant<value_int=2>() dead, other, y = Loop(n, c, x, x, x) <body = b
        (int64 i, bool go, float[2, 2] p, float[2, 2] q, float[2, 2] r)
        => (bool on, float[2, 2] p2, float[2, 2] q2, float[2, 2] r2) {{
            on = Identity(go) p2 = {}(p) q2 = Add(q, q) r2 = Add(q, r) }}> }}""",
    "Scan": """{{ dead, y = Scan(x) <num_scan_inputs=1, scan_output_directions=[0, 1], body = b
        (float[2] row) => (float[2, 2] a, float[2] b) {{ a = {}(x) b = Neg(row) }}> }}""",
}


def file_of(name, operator, result="y"):
    return parse(f"g (float[2, 2] x, bool c) => (float[] {result}) " + GRAPHS[name].format(operator))


@pytest.mark.parametrize("name", GRAPHS)
def test_a_dead_result_needs_no_rule(name):
    model = roundtrip.load(file_of(name, "com.microsoft.Inverse"))
    for condition in (True, False)[: 1 + (name == "If")]:
        assert_agrees(file_of(name, "Abs"), model, torch.randn(2, 2), torch.tensor(condition))
    with pytest.raises(UnsupportedError, match=r"Inverse .*: 1 node"):
        roundtrip.load(file_of(name, "com.microsoft.Inverse", "dead"))
