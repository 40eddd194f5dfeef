"""Plants faults one at a time, and shows that the harness catches each: `python -m tests.harness.planted`.

A fault counts as caught only by an example that passes without it. No example is chosen for a fault: each
property draws from seed 0 onwards, as it does in the long run.
"""

import inspect
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from unittest import mock

import pytest
import torch

import roundtrip.exporters.rules
import roundtrip.importers.operators  # noqa: F401
from roundtrip.exporters.lower import registry as export_table
from roundtrip.importers import registry as import_table
from roundtrip.ir.graph import Region
from tests.harness import properties

MOST_EXAMPLES = 1500


@dataclass
class Fault:
    area: str
    description: str
    # Gives the context in which the fault is there.
    plant: Callable
    found_by: properties.Property = None


def altered(path, change):
    """The function at `path` has its result go through `change`."""
    path = f"roundtrip.{path}"

    def plant():
        original = pkgutil.resolve_name(path)
        return mock.patch(path, lambda *args, **kwargs: change(original(*args, **kwargs)))

    return plant


def with_argument(function, name, value):
    @wraps(function)
    def faulty(*args, **kwargs):
        call = inspect.signature(function).bind(*args, **kwargs)
        call.apply_defaults()
        call.arguments[name] = value
        return function(*call.args, **call.kwargs)

    return faulty


def ignoring(path, name, value):
    """The function at `path` takes one argument to be `value`."""
    path = f"roundtrip.{path}"
    return lambda: mock.patch(path, with_argument(pkgutil.resolve_name(path), name, value))


def export_rule_ignoring(target, name, value):
    rule = export_table.RULES[target]
    faulty = replace(rule, function=with_argument(rule.function, name, value))
    return lambda: mock.patch.dict(export_table.RULES, {target: faulty})


def import_rule_ignoring(operator, name, value):
    rules = import_table.RULES["", operator]
    faulty = {
        at: replace(rule, function=with_argument(rule.function, name, value)) for at, rule in rules.items()
    }
    return lambda: mock.patch.dict(rules, faulty)


def without(key):
    return lambda entries: {name: item for name, item in entries.items() if name != key}


def default_dropout(read):
    settings, attributes = read
    return settings | {"p": 0.5} if "inplace" in settings and "p" in settings else settings, attributes


def drawing_once(captured):
    torch.rand(1)
    return captured


def no_training_flag(nodes):
    """What remains of a `forward` whose calls were all traced as in eval mode."""
    return [
        replace(n, kwargs=n.kwargs | {"training": False}) if n.target == "F.dropout" else n for n in nodes
    ]


def one_reader_each(counts):
    return type(counts)(set(counts))


FAULTS = [
    Fault(
        "capture",
        "no_grad and autocast regions are lost",
        altered("tracer.to_program.graphs.GraphRecorder._region", lambda _: Region()),
    ),
    Fault(
        "capture",
        "F.dropout never trains",
        altered("tracer.to_program.graphs.GraphRecorder._nodes", no_training_flag),
    ),
    Fault(
        "capture",
        "a Dropout's rate is read as the default",
        altered("ir.layers.read_settings", default_dropout),
    ),
    Fault(
        "capture",
        "every buffer is persistent",
        altered("codegen.describe._module_spec", lambda spec: replace(spec, non_persistent=set())),
    ),
    Fault(
        "capture",
        "tracing draws a random number",
        altered("tracer.capture._Capture.finish", drawing_once),
    ),
    Fault(
        "rules",
        "export: leaky_relu has the default slope",
        export_rule_ignoring("F.leaky_relu", "negative_slope", 0.01),
    ),
    Fault(
        "rules", "export: tanh-GELU is the exact one", export_rule_ignoring("F.gelu", "approximate", "none")
    ),
    Fault(
        "rules", "export: layer_norm has the default eps", export_rule_ignoring("F.layer_norm", "eps", 1e-5)
    ),
    Fault(
        "rules",
        "import: Gemm has no alpha",
        import_rule_ignoring("Gemm", "alpha", 1.0),
        properties.foreign_graph,
    ),
    Fault(
        "rules",
        "import: Softmax is over the last axis",
        import_rule_ignoring("Softmax", "axis", -1),
        properties.foreign_graph,
    ),
    Fault(
        "record",
        "a stored weight is not permuted back",
        altered("onnx.record.writer._entry", without("permute")),
    ),
    Fault("record", "channels-last is lost", altered("onnx.record.writer._entry", without("strides"))),
    Fault(
        "record",
        "frozen weights train again",
        altered("onnx.record.writer._entry", lambda entry: entry | {"requires_grad": "parameter" in entry}),
    ),
    Fault(
        "record",
        "the digest skips attributes",
        altered("onnx.record.digest._Canonical.attributes", lambda _: []),
        properties.changed_nodes_are_noticed,
    ),
    Fault(
        "fusing",
        "a second reader of a layer is overlooked",
        altered("ir.dataflow.Counter", one_reader_each),
        properties.regrouping_changes_nothing,
    ),
    Fault(
        "fusing",
        "a fused function loses its arguments",
        altered("ir.fusion.as_layer", lambda spec: spec and replace(spec, settings={})),
        properties.regrouping_changes_nothing,
    ),
    Fault(
        "fusing",
        "an unfused activation loses its settings",
        altered("ir.fusion.as_call", lambda node: node and replace(node, kwargs={})),
        properties.regrouping_changes_nothing,
    ),
    Fault(
        "edits",
        "new channels are not read by zeros",
        ignoring("edit.channels.change.resized", "roles", {}),
        properties.growing_changes_nothing,
    ),
    Fault(
        "edits",
        "a resized bias is in reverse order",
        altered("edit.channels.weights._selected", lambda x: x.flip(0) if x.ndim == 1 else x),
        properties.growing_changes_nothing,
    ),
    Fault(
        "edits",
        "pruning shifts the columns that it keeps",
        altered("edit.channels.weights._selected", lambda x: x.roll(1, 1) if x.ndim > 1 else x),
        properties.pruning_equals_zeroing,
    ),
]


def failure(found_by, seed):
    try:
        found_by.try_seed(seed)
    except (Exception, pytest.fail.Exception) as error:
        return f"{type(error).__name__}: {error}".splitlines()[0][:100]
    return None


def first_catch(fault):
    """The first seed that fails with the fault and passes without it, and how it fails."""
    found_by = fault.found_by or properties.round_trip
    for seed in range(MOST_EXAMPLES):
        with fault.plant():
            message = failure(found_by, seed)
        if message and not failure(found_by, seed):
            return f"seed {seed}, {message}"
    return None


def main(words):
    """Arguments narrow it to the faults whose area or description has one of them."""
    torch.set_num_threads(1)
    chosen = [f for f in FAULTS if not words or any(word in f"{f.area} {f.description}" for word in words)]
    caught = 0
    for fault in chosen:
        catch = first_catch(fault)
        caught += bool(catch)
        print(f"{fault.area}: {fault.description}\n    {catch or 'NOT CAUGHT'}", flush=True)
    print(f"{caught} of {len(chosen)} caught")
    return caught < len(chosen)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
