"""The promises of `save` and `load`, as assertions. They use no `assert`, so they hold under `python -O`."""

import inspect
import os
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from roundtrip.api.compare import compare
from roundtrip.api.load import load
from roundtrip.api.save import Model, to_onnx
from roundtrip.codegen.build import build
from roundtrip.errors import RoundtripWarning
from roundtrip.importers.frontend.prepare import prepare
from roundtrip.importers.translate.flat import flat_program
from roundtrip.ir.interface import interface_of
from roundtrip.onnx import io
from roundtrip.onnx.runtime import Runtime
from roundtrip.testing.differences import (
    layer_differences,
    run_differences,
    submodule_differences,
    tree_differences,
    weight_differences,
)
from roundtrip.testing.reference import Reference
from roundtrip.testing.runtime_gaps import runtime_for
from roundtrip.testing.seeded_run import SeededRun, run, same_bits, tensors_of
from roundtrip.tracer.containers import tensors_in
from roundtrip.tracer.inputs import split_example
from roundtrip.tracer.introspection.parameters import by_name
from roundtrip.tracer.traced_model import as_module


def assert_roundtrip(
    model: Model,
    example: Any,
    *,
    others: Sequence[Any] = (),
    tolerance: float = 0,
    domains: Collection[str] = (),
    **options: Any,
) -> nn.Module:
    """Check that a model comes back identical, and that its file computes the same. Returns the loaded model.

    Args:
        example: As for `save`.
        others: More examples, at other sizes, to check it on.
        tolerance: How far the loaded model's results may be from the original's. It is for a library that
            takes another code path when it is traced; otherwise they are equal.
        domains: Those of your own operators, if the file is to have any.
        options: For `save`.

    Raises:
        AssertionError: A promise is broken. The message starts with its name.

    >>> x, single = torch.randn(3, 4), torch.randn(1, 4)
    >>> back = roundtrip.testing.assert_roundtrip(nn.Linear(4, 2), x, others=[single])
    """
    # As a plain function, a bound method keeps its whole model, which these promises are about.
    model = partial(model) if inspect.ismethod(model) else model
    module = as_module(model)
    proto = _saved(model, module, example, options)
    _require("the file", _file_faults(proto, None if interface_of(module) else domains))
    back = _loaded(proto)
    _require("tree", tree_differences(module, back))
    _require("layers", layer_differences(module, back))
    _require("weights", weight_differences(module, back))
    references = [Reference(module, inputs, proto) for inputs in (example, *others)]
    for reference in references:
        _require("outputs", run_differences(reference.run, run(back, reference.example), tolerance))
    _require("custom modules", submodule_differences(module, back, example, tolerance))
    saved = interface_of(back)
    for inputs in (example, *others) if saved and saved.training else ():
        _require("training", _training_differences(module, back, inputs, tolerance))
    _require("calls", _call_differences(module, back, options, tolerance))
    _require("compare", compare(module, back))
    if to_onnx(back).SerializeToString() != proto.SerializeToString():
        _require("fixed point", ["saving the loaded model gives other bytes"])
    _require("fusing", _changed(run(_loaded(proto, fuse=True), example), references[0].run, tolerance))

    feeds = [_feeds(module, reference.example) for reference in references]
    if runtime := None if domains else runtime_for(proto):
        for reference, tensors in zip(references, feeds):
            _require("onnxruntime", reference.differences(runtime(tensors)))
    if not domains:
        _check_stages(_without_record(proto), list(zip(references, feeds)))
    return back


def assert_imports(
    proto: onnx.ModelProto, inputs: Sequence[Tensor], *, others: Sequence[Any] = ()
) -> nn.Module:
    """Check that another tool's model loads, agrees with onnxruntime and then round-trips. Returns it.

    `inputs` has a tensor for each of the graph's inputs, and so has each item of `others`.

    >>> import onnx.parser
    >>> text = '<ir_version: 8, opset_import: ["" : 17]> g (float[n] x) => (float[n] y) { y = Relu(x) }'
    >>> model = roundtrip.testing.assert_imports(onnx.parser.parse_model(text), [torch.randn(3)])
    """
    model, runtime = _loaded(proto), Runtime(proto)
    examples = [tuple(tensors) for tensors in (inputs, *others)]
    references = [Reference(model, example) for example in examples]
    for reference in references:
        _require("import", reference.differences(runtime(reference.example)))
    _check_stages(proto, list(zip(references, examples)))
    assert_roundtrip(model, examples[0], others=examples[1:])
    return model


def _require(promise: str, differences: Iterable[str]) -> None:
    if found := list(differences):
        raise AssertionError(f"{promise}: " + "; ".join(found[:5]))


def _saved(model: Model, module: nn.Module, example: Any, options: dict[str, Any]) -> onnx.ModelProto:
    def state() -> dict[str, Tensor]:
        modes = torch.tensor([part.training for part in module.modules()])
        tensors = {name: tensor.detach().clone() for name, tensor in tensors_of(module).items()}
        return tensors | {"the random state": torch.get_rng_state(), "the mode": modes}

    before, proto, after = state(), to_onnx(model, example, **options), state()
    changed = [name for name in before if name not in after or not same_bits(before[name], after[name])]
    _require("save", (f"it changed {name}" for name in changed))
    return proto


def _loaded(proto: onnx.ModelProto, fuse: bool | None = None) -> nn.Module:
    with warnings.catch_warnings(action="error", category=RoundtripWarning):
        try:
            return load(proto.SerializeToString(), fuse=fuse)
        except RoundtripWarning as warning:
            raise AssertionError(f"load: {warning}") from warning


def _file_faults(proto: onnx.ModelProto, domains: Collection[str] | None) -> Iterator[str]:
    """With `domains` None, the model came from a file, which may have brought any."""
    data = proto.SerializeToString()
    try:
        onnx.checker.check_model(data, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        yield f"the checker says {error}"
    if domains is not None:
        used = {entry.domain for entry in proto.opset_import}
        yield from (f"it uses the domain {domain}" for domain in used - {"", *domains})
        # Short marks would turn up in weights by chance.
        for mark in (os.getcwd() + os.sep, sys.prefix + os.sep, "def forward", "torch._utils", '.py", line'):
            if len(mark) > 7 and os.fsencode(mark) in data:
                yield f"it contains {mark!r}"


def _call_differences(
    model: nn.Module, back: nn.Module, options: dict[str, Any], tolerance: float
) -> Iterator[str]:
    saved, calls = interface_of(back), {"__call__": list(options.get("examples", ()))}
    for method, given in (
        (calls | dict(options.get("methods") or {})).items() if saved and saved.calls else ()
    ):
        for example in given if type(given) is list else [given]:
            found = [
                *run_differences(
                    run(model, example, method=method), run(back, example, method=method), tolerance
                )
            ]
            found += (
                _training_differences(model, back, example, tolerance, method)
                if saved and saved.training
                else ()
            )
            yield from (f"in `{method}`, {difference}" for difference in found)


def _training_differences(
    model: nn.Module, back: nn.Module, example: Any, tolerance: float, method: str = "__call__"
) -> Iterator[str]:
    try:
        expected = run(model, example, training=True, method=method)
    except (RuntimeError, ValueError):
        # The original cannot train on this, as BatchNorm cannot on a single value.
        return
    yield from run_differences(expected, run(back, example, training=True, method=method), tolerance)


def _changed(after: SeededRun, before: SeededRun, tolerance: float = 0) -> Iterator[str]:
    """Only the results count, since the tensors may have moved to other names."""
    return run_differences(SeededRun(before.output), SeededRun(after.output), tolerance)


def _feeds(model: nn.Module, example: Any) -> tuple[Tensor, ...]:
    return tuple(tensors_in(by_name(model, *split_example(example))))


def _without_record(proto: onnx.ModelProto) -> onnx.ModelProto:
    stripped = onnx.ModelProto()
    stripped.CopyFrom(proto)
    stripped.ClearField("metadata_props")
    return stripped


def _check_stages(proto: onnx.ModelProto, examples: list[tuple[Reference, tuple[Tensor, ...]]]) -> None:
    """The nodes alone give the same results: as plain calls, as nested layers, and fused."""
    with io.read(proto) as file:
        plain = build(flat_program(prepare(file, "cpu"), file.proto).program)
    nested, fused = _loaded(proto, fuse=False), _loaded(proto, fuse=True)
    for reference, feeds in examples:
        _require("without the record", reference.differences(run(plain, feeds).tensors))
        unfused = run(nested, feeds)
        _require("recognising and nesting", reference.differences(unfused.tensors))
        _require("fusing", _changed(run(fused, feeds), unfused))
