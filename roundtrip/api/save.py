"""`save` and `to_onnx`: trace a model, check the trace, and write it as ONNX."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from traceback import walk_tb
from typing import Any

import onnx
import torch
from torch import nn

from roundtrip.codegen.build import ModuleBuilder, build
from roundtrip.errors import ExportError, RoundtripError, RoundtripWarning
from roundtrip.exporters.lower.serialise import Lowered
from roundtrip.exporters.lower.weight_names import naming_of
from roundtrip.exporters.pipeline import DEFAULT_OPSET, lower
from roundtrip.exporters.precision import LOWEST_OPSETS, Precision, check_request, reduced
from roundtrip.exporters.precision.feeds import calibration_feeds, example_feeds
from roundtrip.exporters.target import LOWEST_OPSET, Target, check_target
from roundtrip.gc_pause import paused_collection
from roundtrip.ir.graph import leaves, map_tree
from roundtrip.ir.members import check_names
from roundtrip.ir.program import Header, Interface, Program, TensorSpec
from roundtrip.ir.tape import fold_fixed_numbers, without_symbols
from roundtrip.onnx import io
from roundtrip.onnx.metadata import OWN_KEYS
from roundtrip.onnx.record import add_record
from roundtrip.onnx.record.writer import named_tensors
from roundtrip.progress import progress
from roundtrip.tracer import Captured, capture_calls
from roundtrip.tracer import check as checking
from roundtrip.tracer.attributes import Attributes
from roundtrip.tracer.calls import Methods
from roundtrip.tracer.carried_state import with_attribute_state
from roundtrip.tracer.inputs import Dtypes, Shapes
from roundtrip.tracer.model_state import is_library
from roundtrip.tracer.to_program.bound_methods import keep_only, owner_of
from roundtrip.tracer.traced_model import as_module
from roundtrip.tracer.tracer import Refusal
from roundtrip.tracer.undo import undoes

Model = nn.Module | Callable[..., Any]


def save(
    model: Model,
    path: io.Destination,
    example: Any = None,
    *,
    examples: Sequence[Any] = (),
    methods: Methods | None = None,
    shapes: Shapes | None = None,
    dtypes: Dtypes | None = None,
    opset: int | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    metadata: Mapping[str, str] | None = None,
    training: bool | None = None,
    check: bool = True,
    precision: Precision | None = None,
    calibration: Iterable[Any] | None = None,
    target: Target | None = None,
    external_data: bool | str = False,
) -> None:
    """Write a module, one of its methods or a plain function as ONNX that `load` brings back identical.

    The model, its mode and the random state stay as they are. If it is refused, so does the file.

    Args:
        path: A path or a binary file.
        example: A tensor, a tuple of arguments or a dict of keywords. A loaded model needs none.
        examples: Several of those. Among examples of one form, the axes that differ are dynamic and the
            rest fixed. The graph is for the first form, and the loaded model takes them all.
        methods: By name, an example for each further method that is to come back, or a list of them.
        shapes: For each input tensor, in order or by name: an int for a fixed axis, a name or None for
            a dynamic one. By default all are dynamic that can be, and a warning names the others.
        dtypes: The inputs' types, in order or by name, where there is no example to show them.
        opset: By default a loaded model's own, or else one that current runtimes load.
        input_names: Names for the graph's inputs, in order.
        output_names: Names for the graph's outputs, in order.
        metadata: Text to keep in the file, added to what a loaded model has.
        training: False to save a model whose train mode cannot be kept. The modules in question then
            raise in train mode.
        check: False to skip running the model, which confirms that the file does the same.
        precision: "float16", "int8" or "int4", for a smaller, lossy copy to ship. Its inputs and outputs keep
            their types. It has no record, and loads as another tool's file does.
        calibration: Examples or a DataLoader, on which "int8" measures the activations' ranges once.
            Without it, they are measured in each run.
        target: "onnxruntime" to allow that runtime's own operators, which speed up a decoder with a cache.
            By default a loaded model's own, or else "onnx", for any runtime.
        external_data: True to put the weights in a second file even under 2 GB, or a name for that file.

    Raises:
        ExportError: The model would not come back identical, or cannot have that `precision`.

    >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU())
    >>> roundtrip.save(model, "m.onnx", torch.randn(1, 3, 32, 32), input_names=["image"])
    """
    given = [*([] if example is None else [example]), *examples]
    with progress("Saving"):
        proto, tensors = _export(
            *(model, given, methods, shapes, dtypes, opset, input_names, output_names, metadata),
            *(training, check, precision, calibration, target),
        )
        io.write(proto, tensors, path, external_data)


def to_onnx(
    model: Model,
    example: Any = None,
    *,
    examples: Sequence[Any] = (),
    methods: Methods | None = None,
    shapes: Shapes | None = None,
    dtypes: Dtypes | None = None,
    opset: int | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    metadata: Mapping[str, str] | None = None,
    training: bool | None = None,
    check: bool = True,
    precision: Precision | None = None,
    calibration: Iterable[Any] | None = None,
    target: Target | None = None,
) -> onnx.ModelProto:
    """What `save` would write, in memory.

    >>> proto = roundtrip.to_onnx(nn.Linear(4, 2), shapes=[("batch", 4)])
    >>> [node.op_type for node in proto.graph.node]
    ['Gemm']
    """
    given = [*([] if example is None else [example]), *examples]
    proto, tensors = _export(
        *(model, given, methods, shapes, dtypes, opset, input_names, output_names, metadata),
        *(training, check, precision, calibration, target),
    )
    return io.assemble(proto, tensors)


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except (RoundtripError, Warning, MemoryError):
        raise
    except Exception as error:
        modules = (str(frame.f_globals.get("__name__")) for frame, _ in walk_tb(error.__traceback__))
        if not all(is_library(name) or name.startswith(("onnx", "google")) for name in modules):
            raise  # It is from a rule of the user's, who needs its traceback.
        reason = without_symbols(f"{type(error).__name__}: {error}".partition("\n")[0], {})
        raise ExportError(
            f"cannot save the model: roundtrip has failed on it ({reason}). That is a fault of roundtrip's.\n"
            "`roundtrip.trace(model, [example])` finds the module that it comes from."
        ) from error


@paused_collection()
@_as_refusal()
def _export(
    model: Model,
    examples: Sequence[Any],
    methods: Methods | None,
    shapes: Shapes | None,
    dtypes: Dtypes | None,
    opset: int | None,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    metadata: Mapping[str, str] | None,
    training: bool | None,
    check: bool,
    precision: Precision | None,
    calibration: Iterable[Any] | None,
    target: Target | None,
) -> tuple[onnx.ModelProto, dict[str, torch.Tensor]]:
    check_request(precision, calibration is not None, bool(methods), opset)
    check_target(target, opset)
    for key, value in (metadata or {}).items():
        if not (_is_text(key) and _is_text(value)) or key in OWN_KEYS:
            raise ExportError(
                f"the metadata under {key!r} cannot be kept. Give text, under a key of your own."
            )
    trace: Callable[..., Captured] = (
        _captured_method if inspect.ismethod(model) or owner_of(model) else _captured
    )
    # A lossy copy has no train mode to lose.
    given = model, examples, methods, shapes, dtypes, False if precision else training, check
    captured = trace(*given)
    try:
        lowered = _lowered(captured, opset, input_names, output_names, metadata, precision, target)
    except ExportError:
        if not captured.sizes.plan.spares_axes:
            raise
        # What has no nodes at this opset may be a loop, or a side that the example's sizes do not take.
        captured = trace(*given, keep_control_flow=False)
        lowered = _lowered(captured, opset, input_names, output_names, metadata, precision, target)
    if specialised := _specialised(captured):
        warnings.warn("; ".join(specialised) + ".", RoundtripWarning, stacklevel=5)
    if precision is None:
        return lowered.proto, lowered.tensors
    batches = None if calibration is None else calibration_feeds(captured, calibration)
    return reduced(lowered, precision, example_feeds(captured, examples[:1] if check else ()), batches)


def _lowered(
    captured: Captured,
    opset: int | None,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    metadata: Mapping[str, str] | None,
    precision: Precision | None,
    target: Target | None,
) -> Lowered:
    """The graph with its metadata. That includes the record, unless the graph is to lose precision."""
    calls = [captured, *captured.further]
    program = captured.program
    naming, paths = naming_of(program), named_tensors(program.root)
    assert program.interface is not None
    interface = _named(program.interface, input_names, output_names, set(map(naming.of, paths)))
    keeps_sizes = interface.keeps_sizes and not any(call.has_folded_sizes for call in calls)
    chosen, metadata = target or interface.target, interface.metadata | dict(metadata or {})
    program.interface = replace(interface, metadata=metadata, keeps_sizes=keeps_sizes, target=chosen)
    if captured.sizes.keeps_fixed and captured.reads_sizes:
        fold_fixed_numbers(captured.tape.root.steps)
    if opset is None:
        opset = max(interface.opset or DEFAULT_OPSET, LOWEST_OPSETS[precision] if precision else 0)
        opset = max(opset, LOWEST_OPSET if chosen == "onnxruntime" else 0)
    check_target(chosen, opset)
    inputs = leaves(interface.inputs, TensorSpec)
    lowered = lower(
        captured.tape, inputs, list(interface.outputs), opset, naming, with_vars=False, target=chosen
    )
    _write_header(lowered.proto, interface.header)
    if precision is None:
        add_record(program, lowered.proto, lowered.tensors, lowered.permutations, naming.of)
    else:
        onnx.helper.set_model_props(lowered.proto, program.interface.metadata)
    return lowered


def _specialised(captured: Captured) -> list[str]:
    notices = list(captured.specialised)
    for call in captured.further:
        method = call.traced.method
        where = "in a further example" if method == "forward" else f"in `{method}`"
        # The loaded model checks the conditions among sizes, and only the graph cannot.
        notices += [f"{notice} ({where})" for notice in call.specialised if not notice.startswith("the file")]
    return notices


def _captured_method(
    bound: Model,
    examples: Sequence[Any],
    methods: Methods | None,
    shapes: Shapes | None,
    dtypes: Dtypes | None,
    training: bool | None,
    check: bool,
    keep_control_flow: bool = True,
) -> Captured:
    """Trace and check the method on its whole model. Then trace a model of just the part that it reads."""
    if methods:
        raise ExportError("`methods` needs the whole model. Save that, or leave `methods` out.")
    model, name = owner_of(bound) or (bound, "forward")
    whole = _captured(
        model, examples, {}, shapes, dtypes, training, check, method=name, keep_control_flow=keep_control_flow
    )
    keep_only(whole.program, name)
    part = _captured(build(whole.program), (), None, None, None, training, check=False)
    return replace(part, specialised=_specialised(whole))


@undoes
def _captured(
    model: Model,
    examples: Sequence[Any],
    methods: Methods | None,
    shapes: Shapes | None,
    dtypes: Dtypes | None,
    training: bool | None,
    check: bool,
    eval_only: bool = False,
    keep_sizes: bool = True,
    keep_control_flow: bool = True,
    method: str = "forward",
) -> Captured:
    module = as_module(model)
    trace = partial(capture_calls, module, examples, shapes, dtypes, training, methods=methods, method=method)
    trace = partial(trace, eval_only=eval_only, keep_sizes=keep_sizes, keep_control_flow=keep_control_flow)
    again = partial(
        _captured,
        module,
        examples,
        methods,
        shapes,
        dtypes,
        check=check,
        method=method,
        keep_control_flow=keep_control_flow,
    )
    try:
        attributes = Attributes(module, partial(with_attribute_state, module, trace))
    except Refusal as refusal:
        error = refusal.input_error
        if check and training is not False and (error is None or not refusal.paths):
            # There is no train mode to lose if the model has none that works.
            with suppress(Refusal):
                captured = again(False, eval_only=eval_only, keep_sizes=keep_sizes)
                lost = [call for call in (captured, *captured.further) if not call.trains]
                if lost and all(map(checking.fails_in_training, lost)):
                    return captured
        # With further methods, it is not known here whose example failed.
        is_alone = len(examples) > 0 and not methods and method == "forward"
        if check and error is not None and is_alone and all(checking.runs_on(module, x) for x in examples):
            refusal.obstacle = f"it cannot be traced here. {error}"
            refusal.advice = "The model itself runs on the example. Write that line with other torch calls."
        raise
    attributes.describe()
    captured = attributes.captured
    if empty := [name for name, tensor in named_tensors(captured.program.root).items() if tensor.is_meta]:
        raise ExportError(
            f"cannot save `{empty[0]}`: it is on the meta device, and has no values. Load them first."
        )
    checking.settle_weights(captured)
    _check_builds(captured.program)
    try:
        if check:
            checking.check(captured)
    except checking.CheckFailed as failure:
        calls = [captured, *captured.further]
        if any(call.sizes.keeps_fixed for call in calls):
            # The code may treat a proxy differently from a plain number, so trace with plain ones.
            return again(training, eval_only=eval_only, keep_sizes=False)
        if any(call.sizes.plan.spares_axes for call in calls):
            # The code may count a loop's rounds in a way that tracing does not show, or fail on a side.
            return again(training, eval_only=eval_only, keep_sizes=False, keep_control_flow=False)
        if not failure.training or training is not False:
            raise
        return again(training, eval_only=True)
    return captured


def _write_header(proto: onnx.ModelProto, header: Header) -> None:
    graph = onnx.GraphProto(name=header.graph_name, doc_string=header.graph_doc_string or None)
    # A field that is set to its default would still be written.
    given: dict[str, Any] = {
        key: getattr(header, key) or None for key in ("doc_string", "domain", "model_version")
    }
    proto.MergeFrom(onnx.ModelProto(graph=graph, **given))


def _is_text(item: Any) -> bool:
    """A file name can hold halves of surrogate pairs, which have no encoding."""
    return isinstance(item, str) and item.encode(errors="replace").decode() == item


def _check_builds(program: Program) -> None:
    """Raise now for any class that `load` could not build."""
    builder = ModuleBuilder()
    for path, spec in program.root.walk():
        try:
            check_names(spec)
            builder.class_of(spec)
        except (ValueError, SyntaxError) as error:
            raise ExportError(
                f"cannot save `{path or 'the model'}`: {error}. Give it a plainer form."
            ) from error


def _named(
    interface: Interface,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    taken: set[str],
) -> Interface:
    """The interface with the user's names. The other names are made unique, also among the weights'."""
    groups = {"input": leaves(interface.inputs, TensorSpec), "output": list(interface.outputs)}
    given = {"input": input_names, "output": output_names}
    chosen = {kind: list(names or ()) for kind, names in given.items()}
    for kind, names in chosen.items():
        if len(names) > len(groups[kind]) or isinstance(given[kind], str):
            raise ExportError(
                f"`{kind}_names` has to be a list of at most {len(groups[kind])} names, one an {kind}."
            )
        for name in names:
            if not name or name in taken:
                raise ExportError(f"the {kind} name {name!r} is empty or already in use. Choose another.")
            taken.add(name)
    for kind, specs in groups.items():
        for spec in specs[len(chosen[kind]) :]:
            name = spec.name
            while name in taken:
                name = f"{name}_{kind}"
            taken.add(name)
            chosen[kind].append(name)
    queue = iter(chosen["input"] + chosen["output"])
    trees = (interface.inputs, interface.outputs)
    inputs, outputs = map_tree(lambda x: replace(x, name=next(queue)) if type(x) is TensorSpec else x, trees)
    return replace(interface, inputs=inputs, outputs=outputs)
