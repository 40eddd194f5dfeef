"""Whatever a file says, it runs no Python of its own choosing."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import roundtrip
from roundtrip import RoundtripWarning
from roundtrip.codegen.syntax_check import check_methods
from roundtrip.errors import ExportError
from roundtrip.nn import Output
from tests.format.forging import MARK, X, record_of, signed

IDENTITY = {"layer": "Identity"}
REF = ["ref", "x"]


def call(target, *args, out="y", **kwargs):
    return [["ref", out], target, list(args), kwargs]


def reaching(*path, leaf=IDENTITY):
    return record_of([call(["attr", ".".join(path)], REF)], members=[(path, leaf)])


def block(*nodes):
    return ["block", ["tuple"], list(nodes), ["tuple", ["ref", "inner"], ["ref", "inner"]]]


def passing(*nodes, output=None):
    """The root gives its module `b` to its module `a`, whose `forward` has these nodes."""
    members = [(["a"], {"layer": "Module", "blueprint": 1}), (["b"], {"layer": "ParameterDict"})]
    record = record_of([call(["attr", "a"], input=["attr", "b"])], members=members)
    return record | {"blueprints": record["blueprints"] + record_of(list(nodes), output)["blueprints"]}


FORGED = {
    "'__func__' cannot be the name": reaching("to", "__func__"),
    "'__init__' cannot be the name": reaching("__init__"),
    "every such module has a 'register_buffer'": reaching("register_buffer"),
    "'to' cannot be the name": reaching("to", leaf="tensor"),
    "as a module, which it is not": reaching("a", leaf="tensor"),
    "as a tensor, which it is not": record_of(
        [call("operator.getitem", ["attr", "a"], "__class__")], members=[(["a"], {"layer": "ParameterDict"})]
    ),
    "passes on 'b' as a tensor": passing(call("operator.getitem", REF, "__class__")),
    "passes on 'b' as a tensor, which": passing(output=REF),
    "passes on 'b' as a tensor, which it": passing(call("call_module", REF, REF)),
    "does not say which parameter": record_of([call("call_module", "open")]),
    "stands where only a literal may": record_of([], ["dict", [["attr", "__class__"], 1]]),
    "is not a value": record_of([call("max", ["list", 1], block())]),
    "`max` has no argument 'key'": record_of([call("max", ["list", MARK], key=REF)]),
    "`Tensor.new` has no argument 'cdata'": record_of([call("Tensor.new", REF, cdata=8)]),
    "does not say which operator": record_of([call("onnx_op", "Relu", REF, opset=14, outputs="open")]),
    "is not a setting": record_of([], members=[(["a"], IDENTITY | {"settings": {"open(": 1}})]),
    "'_call_impl' cannot be the name": record_of([], root_spec={"attributes": {"_call_impl": None}}),
    "'_apply' cannot be the name": record_of([], root_spec={"plain": {"_apply": None}}),
    "'a.b' cannot be the name of a plain": record_of([], root_spec={"reads": {"a.b": [0]}}),
    "which is no float": record_of([], root_spec={"plain": {"a": "text"}, "reads": {"a": [0]}}),
    "takes more than a mode": record_of(
        [],
        class_spec={
            "train_forms": [
                {"training": None, "inputs": {"mode": True, "open": REF}, "nodes": [], "output": None}
            ]
        },
    ),
    # Inside the block this result is a variable called `open`. Outside, that would be Python's.
    "would use 'open'": record_of(
        [call("cond", True, *[block(call(["attr", "open"], REF, out="inner"))] * 2)],
        ["ref", "inner"],
        [(["open"], IDENTITY)],
    ),
}


@pytest.mark.parametrize("reason", FORGED)
def test_a_way_out_of_the_model_sets_the_record_aside(reason):
    with pytest.warns(RoundtripWarning, match=f"{reason}.*rebuilt from its nodes"):
        model = roundtrip.load(signed(FORGED[reason]))
    assert model(X).shape == (2, 2)


def test_forged_files_under_an_audit_hook():
    command = [sys.executable, "-m", "tests.format.forging", "240"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    outcomes = json.loads(done.stdout.splitlines()[-1])
    assert min(outcomes["forged ran"], outcomes["forged set aside"], outcomes["named ran"]) > 20


@pytest.mark.parametrize(
    "line",
    [
        "import os",
        "return open('a')",
        "return x.__class__",
        "return x(1)",
        "return self.undeclared",
        "return torch",
        "return torch.load(x)",
        "torch.relu = x",
        "return getattr(self, x)",
        "return getattr(*x, 'block')",
        "return getattr",
        "return [y for y in x]",
        "return lambda: x",
        "return f'{x}'",
        "len = x",
    ],
)
def test_the_syntax_of_a_model_is_closed(line):
    def methods(body):
        return ast.parse(f"class Net:\n    def forward(self, x):\n        {body}").body[0].body

    check_methods(methods("return F.relu(self.block(x)).view(len(x), -1)"), {"block"})
    with pytest.raises(ValueError, match="its code would"):
        check_methods(methods(line), {"block"})


def test_a_field_is_not_one_of_pythons_protocols():
    output = Output(__array_interface__={"data": (8, False)})
    assert not hasattr(output, "__array_interface__")


def test_a_child_that_a_method_hides_is_kept_where_a_container_runs_it(tmp_path):
    model = nn.Sequential()
    model.pop = nn.Linear(2, 2)
    assert torch.equal(roundtrip.load(roundtrip.to_onnx(model, X))(X), model(X))


def test_a_name_that_load_would_refuse_is_refused_at_save():
    model = nn.Sequential()
    model.add_module("__inner__", nn.Linear(2, 2))
    with pytest.raises(ExportError, match="'__inner__' cannot be the name"):
        roundtrip.to_onnx(model, X)


def many_classes():
    """One long class spec, compiled anew for each of many modules."""
    record = record_of([call("F.relu", REF, out=str(at)) for at in range(2000)])
    record["scopes"] = [
        {"layer": "Module", "blueprint": 0, "constants": {f"c{at}": "bias"}} for at in range(500)
    ]
    return record


def many_constructors():
    settings = [{"d_model": 2, "nhead": 1, "dim_feedforward": at} for at in range(5000)]
    return {"scopes": [{"layer": "TransformerEncoderLayer", "settings": item} for item in settings]}


@pytest.mark.parametrize("record", [many_classes, many_constructors])
def test_a_short_record_cannot_ask_for_long_work(record):
    with pytest.warns(RoundtripWarning, match="far more code than a file of this size"):
        roundtrip.load(signed(record(), compress=True))


@pytest.mark.parametrize(
    ("method", "called"),
    [
        (name, name)
        for name in ("__getattr__", "_apply", "to", "torch", "training", "a(self): pass\n#", "child")
    ]
    + [("encode", "cpu")],
)
def test_a_method_cannot_take_the_place_of_anything(method, called):
    record = reaching("child")
    own = record["blueprints"][record["scopes"][-1]["blueprint"]]
    own["methods"] = {method: {"forms": own["forms"], "defaults": {}}}
    record["calls"] = [{"method": called, "inputs": {}}]
    with pytest.warns(RoundtripWarning, match="cannot be the name|names two|a method that the model lacks"):
        roundtrip.load(signed(record))
