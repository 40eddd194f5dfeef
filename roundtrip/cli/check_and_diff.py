"""`roundtrip check` and `roundtrip diff`."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import roundtrip
from roundtrip.cli.file_info import opsets_text, read_facts, value_text
from roundtrip.cli.options import File, Inputs, Json, read_inputs
from roundtrip.cli.terminal import DIFFERENT, FAILED, finite, say, say_json
from roundtrip.progress import progress

if TYPE_CHECKING:
    from torch import nn

    from roundtrip.api.verify import Report

_MOST_DIFFERENCES = 50
_STEPS = {
    "import": "the loaded model agrees with onnxruntime",
    "export": "exported again, it agrees with onnxruntime",
    "reload": "that export loads back identical",
}
_VERDICTS = {True: "ok", False: "FAILED", None: "UNKNOWN"}


def check(
    file: File,
    inputs: Inputs = None,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="Relative to an output's magnitude. Default: 1e-4 for float32."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Load a file, compare it with onnxruntime, export it again, and name the first layer that diverges.

    Without --inputs, inputs are made up. The exit status is 1 if a step fails, and 2 if one cannot be run.

    Example: roundtrip check model.onnx --inputs batch.npz
    """
    from roundtrip.onnx.runtime import import_onnxruntime

    import_onnxruntime()
    with progress("Loading"):
        model = roundtrip.load(file)
    example = _by_parameter(model, read_inputs(inputs)) if inputs else None
    steps = []
    for name, report, was_run in _steps(model, file, example, tolerance):
        ok, errors = report.ok if was_run else None, {key: finite(x) for key, x in report.errors.items()}
        steps.append({"step": name, **vars(report), "ok": ok, "errors": errors})
        if not as_json:
            say("\n           ".join([f"{_VERDICTS[ok]:9}{_STEPS[name]}", *report.details()]))
    verdicts = {step["ok"] for step in steps}
    if as_json:
        say_json({"ok": verdicts == {True}, "steps": steps})
    raise typer.Exit(DIFFERENT if False in verdicts else FAILED if None in verdicts else 0)


def _by_parameter(model: "nn.Module", given: Any) -> Any:
    """The arguments of `forward`, from tensors in the order or under the names of the file's inputs."""
    from roundtrip.ir.graph import leaves
    from roundtrip.ir.interface import interface_of
    from roundtrip.ir.program import TensorSpec
    from roundtrip.tracer.containers import from_tree

    interface = interface_of(model)
    assert interface is not None
    names = [spec.name for spec in leaves(interface.inputs, TensorSpec)]
    tensors = given if isinstance(given, dict) else dict(zip(names, given))
    if len(given) != len(names) or set(tensors) != set(names):
        found = list(given) if isinstance(given, dict) else f"{len(given)} arrays"
        raise typer.BadParameter(f"the model takes {names}, but --inputs has {found}.")

    def tensor(spec: Any) -> Any:
        if type(spec) is not TensorSpec:
            return spec
        converted = (original := tensors[spec.name]).to(spec.dtype)
        if not converted.is_floating_point() and not converted.to(original).equal(original):
            raise typer.BadParameter(f"--inputs has values for {spec.name!r} that {spec.dtype} cannot hold.")
        return converted

    return from_tree(interface.inputs, tensor)


def _steps(
    model: "nn.Module", file: str, example: Any, tolerance: float | None
) -> Iterator[tuple[str, "Report", bool]]:
    """Each step's name, its report, and whether it could be run."""
    from roundtrip.api.verify import Report

    def verified(source: str | Path) -> tuple[Report, bool]:
        try:
            with progress("Running in torch and onnxruntime"):
                return roundtrip.verify(model, source, example, tolerance=tolerance), True
        except roundtrip.RoundtripError as error:
            return Report(False, problem=str(error)), False

    yield "import", *verified(file)
    with tempfile.TemporaryDirectory() as folder:
        again = Path(folder, "again.onnx")
        try:
            with progress("Exporting again"):
                roundtrip.save(model, again)
        except roundtrip.RoundtripError as error:
            yield "export", Report(False, problem=str(error)), True
            return
        yield "export", *verified(again)
        with progress("Loading the export"):
            differences = roundtrip.compare(model, again)
        problem = "\n".join(differences[:_MOST_DIFFERENCES]) or None
        yield "reload", Report(not differences, problem=problem), True


def diff(first: File, second: File, as_json: Json = False) -> None:
    """List how two files differ in signature, structure and weights. The exit status is 1 if they do.

    Example: roundtrip diff model.onnx tuned.onnx
    """
    with progress("Comparing"):
        differences = [*_signature_differences(first, second), *roundtrip.compare(first, second)]
    if as_json:
        say_json({"identical": not differences, "differences": differences})
    else:
        say("\n".join(differences) or "The models are identical.")
    raise typer.Exit(DIFFERENT if differences else 0)


def _signature_differences(*files: str) -> Iterator[str]:
    left, right = map(read_facts, files)
    for key, show in [("opsets", opsets_text), ("inputs", _values_text), ("outputs", _values_text)]:
        if left[key] != right[key]:
            yield f"({key}): {show(left[key])} against {show(right[key])}"
    for key in left["metadata"] | right["metadata"]:
        if left["metadata"].get(key) != right["metadata"].get(key):
            yield f"(metadata): {key} differs"


def _values_text(values: Any) -> str:
    return ", ".join(map(value_text, values))
