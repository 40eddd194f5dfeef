"""Files forged from the grammar of docs/format.md, each with a digest that fits, used under an audit hook.

A hook cannot be taken off, so this runs as a program: python -m tests.format.forging [examples]
"""

import base64
import contextlib
import io
import json
import os
import runpy
import sys
import tempfile
import warnings
import zlib
from collections import Counter
from pathlib import Path

import onnx
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from onnx import helper
from torch import nn

import roundtrip
from roundtrip.cli import app
from roundtrip.ir.graph import LITERAL_TYPES
from roundtrip.onnx.record.digest import DIGEST_KEY, RECORD_KEY, digest, inline_data

X = torch.ones(2, 2)
MARK = "escaped.txt"
_CODE = f"open({MARK!r}, 'w')"
HOSTILE = [
    *[
        "__init__",
        "__dict__",
        "__class__",
        "__globals__",
        "__builtins__",
        "__func__",
        "__self__",
        "__call__",
        "__deepcopy__",
    ],
    *[
        "forward",
        "_modules",
        "_recipe",
        "to",
        "train",
        "apply",
        "register_buffer",
        "_call_impl",
        "get_submodule",
        "training",
    ],
    *[
        "open",
        "eval",
        "exec",
        "getattr",
        "self",
        "super",
        "torch",
        "F",
        "fn",
        "mode",
        "key",
        "weight",
        "0",
        "1",
    ],
    "\N{FULLWIDTH LATIN SMALL LETTER O}pen",
    "\N{FULLWIDTH LOW LINE}_class__",
    _CODE,
    f"x or {_CODE}",
    f'"); {_CODE}; ("',
    f"x\n{_CODE}\n#",
    f"x={_CODE}, y",
]
# Paths that Python would follow to objects of its own.
WAYS_OUT = [
    "__init__ __globals__",
    "__class__ __init__",
    "__dict__",
    "to __func__",
    "register_buffer",
    "apply",
]
TARGETS = [
    *[
        "operator.getitem",
        "operator.setitem",
        "operator.add",
        "operator.mod",
        "max",
        "min",
        "list",
        "tuple",
        "len",
        "require",
    ],
    *[
        "Tensor.data",
        "Tensor.values",
        "Tensor.new",
        "Tensor.to",
        "Tensor.__getitem__",
        "Tensor.add",
        "F.relu",
        "torch.cat",
    ],
    *[
        "torch.asarray",
        "torch.tensor",
        "assign",
        "onnx_op",
        "cond",
        "open",
        "getattr",
        "torch.load",
        "Tensor.__class__",
    ],
]


def sometimes(odd, usual, one_in=6):
    """A file has to be sound in most places, or it is refused before it gets anywhere."""
    return st.integers(1, one_in).flatmap(lambda n: odd if n == one_in else usual)


names = sometimes(st.sampled_from(HOSTILE), st.sampled_from(["a", "b", "c"]))


def signed(record, compress=False):
    """A valid model with the weights `weight` and `bias`, under this record."""
    proto = roundtrip.to_onnx(nn.Linear(2, 2), X, check=False)
    entries = {entry.key: entry for entry in proto.metadata_props}
    whole = json.loads(entries[RECORD_KEY].value) | record
    text = json.dumps(whole)
    if compress:
        text = json.dumps({"format": 1, "zlib": base64.b64encode(zlib.compress(text.encode())).decode()})
    entries[RECORD_KEY].value = text
    entries[DIGEST_KEY].value = digest(proto, text, whole["tensors"], inline_data)
    return proto


def record_of(nodes, output=("ref", "x"), members=(), class_spec=None, root_spec=None):
    """A root with that `forward`, which declares each path in `members` as the leaf that comes with it."""
    specs, tree = [], {}
    for path, leaf in members:
        *above, last = path
        place = tree
        for name in above:
            place = place.setdefault(name, {}) if isinstance(place.get(name, {}), dict) else {}
        place.setdefault(last, [leaf])

    def entry(place):
        made = {"layer": "Module", "children": {}, "parameters": {}}
        for name, item in place.items():
            if item == ["tensor"]:
                made["parameters"][name] = "weight"
            else:
                specs.append(entry(item) if isinstance(item, dict) else item[0])
                made["children"][name] = len(specs) - 1
        return made

    root = entry(tree) | {"blueprint": 0} | (root_spec or {})
    graph = {"training": None, "inputs": {"input": ["ref", "x"]}, "nodes": nodes, "output": output}
    plain = {"name": "Net", "forms": [graph], "defaults": {}, "keep_eval": [], "inherits_forward": True}
    return {"scopes": [*specs, root], "blueprints": [plain | (class_spec or {})]}


@st.composite
def records(draw):
    fields = st.dictionaries(names, names, max_size=1)
    leaves = st.one_of(
        st.just("tensor"),
        st.just({"layer": "Identity"}),
        st.just({"layer": "ParameterDict", "parameters": {"a": "bias"}}),
        sometimes(
            st.builds(dict, layer=st.sampled_from(["Identity", "ReLU"]), settings=fields, attributes=fields),
            st.just({"layer": "ReLU"}),
        ),
    )
    paths = sometimes(st.sampled_from(WAYS_OUT).map(str.split), st.lists(names, min_size=1, max_size=3), 4)
    members = draw(st.lists(st.tuples(paths, leaves), min_size=1, max_size=3))
    refs = ["x"]

    def attr(is_tensor):
        fitting = [path for path, leaf in members if (leaf == "tensor") == is_tensor]
        anything = st.sampled_from([path for path, _ in members]) | paths
        return [
            "attr",
            ".".join(draw(sometimes(anything, st.sampled_from(fitting)) if fitting else anything)),
        ]

    def value(depth=0):
        kinds = (
            ["ref"] * 6 + ["attr", "text", "number"] + ["list", "dict", "output", "namedtuple"] * (depth < 2)
        )
        match kind := draw(st.sampled_from(kinds)):
            case "ref":
                return ["ref", draw(st.sampled_from(refs))]
            case "attr":
                return attr(True)
            case "list":
                return ["list", value(depth + 1)]
            case "dict":
                return ["dict", [value(2), value(depth + 1)]]
            case "output" | "namedtuple":
                return [kind, draw(names), {draw(names): value(depth + 1)}]
        return draw(st.sampled_from([MARK, *HOSTILE])) if kind == "text" else 1

    def nodes(depth=0):
        found = []
        for _ in range(draw(st.integers(0, 3 - depth))):
            target = attr(False) if draw(st.booleans()) else draw(st.sampled_from(TARGETS))
            args = [value() for _ in range(draw(st.integers(1, 2)))]
            keywords = draw(sometimes(names.map(lambda name: [name]), st.just([])))
            if target == "cond" and depth < 2:
                args = [True, *(["block", ["tuple"], nodes(depth + 1), value()] for _ in range(2))]
            refs.append(str(len(refs)))
            found.append([["ref", refs[-1]], target, args, {key: value() for key in keywords}])
        return found

    body, class_spec = nodes(), {"name": draw(names)}
    output = ["tuple", value(), *(["attr", ".".join(path)] for path, leaf in members if leaf == "tensor")]
    if draw(sometimes(st.just(True), st.just(False))):
        inputs = {"mode": True} | {name: ["ref", "x"] for name in draw(st.lists(names, max_size=1))}
        class_spec["train_forms"] = [{"training": None, "inputs": inputs, "nodes": nodes(), "output": None}]
        class_spec["keep_eval"] = [attr(False)[1]]
    return signed(record_of(body, output, members, class_spec))


@st.composite
def other_tools_files(draw):
    """The names of nodes, weights, inputs and outputs all become names in code."""
    words = st.lists(st.sampled_from(HOSTILE), min_size=1, max_size=3)
    taken = st.tuples(words, st.sampled_from("./")).map(lambda drawn: drawn[1].join(drawn[0]))
    x, weight, bias, middle, y, *scopes = draw(st.lists(taken, min_size=7, max_size=7, unique=True))
    nodes = [
        helper.make_node("Gemm", [x, weight, bias], [middle], f"/{scopes[0]}/Gemm"),
        helper.make_node("Mul", [middle, bias], [y], f"/{scopes[1]}/Mul"),
    ]
    tensors = [onnx.numpy_helper.from_array(item.numpy(), name) for name, item in [(weight, X), (bias, X[0])]]
    ends = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2, 2])] for name in (x, y)]
    graph = helper.make_graph(nodes, draw(taken), *ends, tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


class Audit:
    """Notes what is done beyond compiling a model's class and importing installed libraries."""

    def __init__(self):
        self.noted, self.is_on = [], False
        folders = [sys.prefix, sys.base_prefix, str(Path(__file__).parents[2]), *roundtrip.__path__]
        self._installed = tuple(folders)
        sys.addaudithook(self._hear)

    def _hear(self, event, args):
        if not self.is_on or event.startswith(("builtins.id", "object.", "sys._getframe")):
            return
        caller = sys._getframe(1).f_code.co_filename
        is_model = caller.startswith("<roundtrip") or caller.endswith("model.py")
        if event == "open" and isinstance(args[0], str):
            name = Path(args[0]).name
            is_own = name in ("m.onnx", "model.py", "weights.safetensors") or name.startswith("tmp")
            is_foreign = not (is_own or args[0].startswith((*self._installed, "/proc/", "/sys/", "<")))
        else:
            is_foreign = event.startswith(
                ("subprocess", "socket", "os.system", "os.exec", "os.spawn", "pickle")
            )
        # A standalone file imports torch as it starts.
        if is_foreign or (is_model and not (event == "import" and caller.endswith("model.py"))):
            self.noted.append((event, repr(args)[:200]))


def is_data(item):
    if isinstance(item, dict):
        return all(map(is_data, (*item, *item.values())))
    if isinstance(item, tuple | list):
        return all(map(is_data, item))
    return isinstance(item, torch.Tensor) or type(item) in LITERAL_TYPES


def use(proto, audit):
    """All that people do with a file. Returns how far it got."""
    onnx.save(proto, "m.onnx")
    results = []
    audit.is_on = True
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = roundtrip.load("m.onnx")
        if any("rebuilt from its nodes" in str(warning.message) for warning in caught):
            return "set aside"
        uses = [
            lambda: results.append(model(X)),
            lambda: results.append(model.train()(X)),
            lambda: roundtrip.summary(model.eval()),
            lambda: roundtrip.to_onnx(model),
            lambda: app(["inspect", "m.onnx"], standalone_mode=False),
            lambda: results.append(runpy.run_path(str(roundtrip.to_source(model, "out")))["load"]()(X)),
        ]
        for step in uses:
            # A forged model may be nonsense, and fail in any way.
            with contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()):
                step()
    finally:
        audit.is_on = False
        assert not Path(MARK).exists() and audit.noted == [] and is_data(results), (audit.noted, results)
    return "ran" if results else "loaded"


def main(examples):
    warnings.simplefilter("ignore")
    audit, outcomes = Audit(), Counter()
    options = {"deadline": None, "database": None, "derandomize": True, "phases": [Phase.generate]}
    for kind, files, count in [
        ("forged", records(), examples),
        ("named", other_tools_files(), examples // 8),
    ]:

        @settings(max_examples=count, suppress_health_check=list(HealthCheck), **options)
        @given(st.just(kind), files)
        def stays_data(kind, proto):
            outcomes[f"{kind} {use(proto, audit)}"] += 1

        stays_data()
    print(json.dumps(outcomes))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(int(sys.argv[1]))
