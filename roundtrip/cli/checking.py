"""`roundtrip check` and `roundtrip diff`."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import roundtrip
from roundtrip.cli.options import File, Inputs, Json, read_inputs
from roundtrip.cli.terminal import DIFFERENT, finite, say, say_json, working

if TYPE_CHECKING:
    from torch import nn

    from roundtrip.verifying import Report

_MOST_DIFFERENCES = 50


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

    Without --inputs, inputs are made up. The exit status is 1 if a step fails.

    Example: roundtrip check model.onnx --inputs batch.npz
    """
    with working("Loading"):
        model = roundtrip.load(file)
    example = _by_parameter(model, read_inputs(inputs)) if inputs else None
    steps = []
    for name, title, report in _steps(model, file, example, tolerance):
        errors = {output: finite(error) for output, error in report.errors.items()}
        steps.append({"step": name, **vars(report), "errors": errors})
        if not as_json:
            say("\n          ".join([f"{'ok    ' if report.ok else 'FAILED'}  {title}", *report.details()]))
    ok = all(step["ok"] for step in steps)
    if as_json:
        say_json({"ok": ok, "steps": steps})
    raise typer.Exit(0 if ok else DIFFERENT)


def _by_parameter(model: "nn.Module", given: Any) -> Any:
    """The arguments of `forward`, from tensors in the order or under the names of the file's inputs."""
    from roundtrip.exporters.capture.objects import from_tree
    from roundtrip.program.graph import leaves
    from roundtrip.program.interface import interface_of
    from roundtrip.program.scope import TensorSpec

    interface = interface_of(model)
    assert interface is not None
    names = [spec.name for spec in leaves(interface.inputs, TensorSpec)]
    tensors = given if isinstance(given, dict) else dict(zip(names, given))
    if len(given) != len(names) or set(tensors) != set(names):
        found = list(given) if isinstance(given, dict) else f"{len(given)} arrays"
        raise typer.BadParameter(f"the model takes {names}, but --inputs has {found}.")

    def tensor(spec: Any) -> Any:
        return tensors[spec.name].to(spec.dtype) if type(spec) is TensorSpec else spec

    return from_tree(interface.inputs, tensor)


def _steps(
    model: "nn.Module", file: str, example: Any, tolerance: float | None
) -> Iterator[tuple[str, str, "Report"]]:
    from roundtrip.verifying import Report

    with working("Running in torch and onnxruntime"):
        report = roundtrip.verify(model, file, example, tolerance=tolerance)
    yield "import", "the loaded model agrees with onnxruntime", report
    with tempfile.TemporaryDirectory() as folder:
        again = Path(folder, "again.onnx")
        try:
            with working("Exporting again"):
                roundtrip.save(model, again)
                report = roundtrip.verify(model, again, example, tolerance=tolerance)
        except roundtrip.RoundtripError as error:
            report = Report(False, problem=str(error))
        yield "export", "exported again, it agrees with onnxruntime", report
        if again.exists():
            with working("Loading the export"):
                differences = roundtrip.compare(model, again)
            report = Report(not differences, problem="\n".join(differences[:_MOST_DIFFERENCES]) or None)
            yield "reload", "that export loads back identical", report


def diff(first: File, second: File, as_json: Json = False) -> None:
    """List how two files differ in structure and weights. The exit status is 1 if they do.

    Example: roundtrip diff model.onnx tuned.onnx
    """
    with working("Comparing"):
        differences = roundtrip.compare(first, second)
    if as_json:
        say_json({"identical": not differences, "differences": differences})
    else:
        say("\n".join(differences) or "The models are identical.")
    raise typer.Exit(DIFFERENT if differences else 0)
