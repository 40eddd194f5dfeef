"""Options that several commands share, and parsing their values."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TypeVar

import typer

if TYPE_CHECKING:
    import torch

Item = TypeVar("Item")
Shape = tuple[int | str | None, ...]

File = Annotated[str, typer.Argument(help="An ONNX file, or hf://owner/repo/file.onnx.", show_default=False)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
Depth = Annotated[int | None, typer.Option(min=1, help="How many levels of modules to show. Default: all.")]
Opset = Annotated[int | None, typer.Option(help="The opset to write.")]
ExternalData = Annotated[
    bool, typer.Option("--external-data", help="Put the weights in a second file, even under 2 GB.")
]
DataName = Annotated[
    str | None, typer.Option(metavar="NAME", help="The same, with this name for the second file.")
]
Inputs = Annotated[
    Path | None,
    typer.Option(
        exists=True,
        dir_okay=False,
        help="Inputs from numpy.savez, by name or in order, or one from numpy.save.",
    ),
]
Precision = Annotated[
    Literal["float16", "int8", "int4"] | None, typer.Option(help="Write a smaller, lossy copy for shipping.")
]
Target = Annotated[
    Literal["onnx", "onnxruntime"] | None, typer.Option(help="The runtime whose own operators may be used.")
]
Calibration = Annotated[
    list[Path] | None,
    typer.Option(
        exists=True, dir_okay=False, help="A batch such as --inputs takes, to make int8 static. Repeatable."
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="[NAME=]SIZES",
        help="Once for each input, such as image=batch,3,224,224. A number is fixed; a name or ? is dynamic.",
    ),
]


def _check_output(path: Path) -> Path:
    """A slip in the order of the arguments must not cost a script or a checkpoint."""
    if path.is_file() and path.suffix.lower() != ".onnx" and path.stat().st_size:
        raise typer.BadParameter(
            f"{path} exists, and is not an .onnx file. Choose another name, or delete it."
        )
    return path


Output = Annotated[Path, typer.Argument(help="The ONNX file to write.", callback=_check_output)]


def per_input(
    texts: Sequence[str] | None, parse: Callable[[str], Item]
) -> list[Item] | dict[str, Item] | None:
    """The values of an option that is given for each input: all with NAME=, or all in order."""
    if not texts:
        return None
    parts = [text.rpartition("=") for text in texts]
    if not any(name for name, _, _ in parts):
        return [parse(value) for _, _, value in parts]
    named = {name.strip(): parse(value) for name, _, value in parts if name}
    if len(named) < len(parts):
        raise typer.BadParameter(f"{' '.join(texts)}: name each input once, or name none.")
    return named


def parse_shape(text: str) -> Shape:
    sizes = text.strip().strip("()[]").strip().removesuffix(",")
    words = re.split("x" if re.fullmatch(r"\w+(x\d+)+", sizes) else ",", sizes) if sizes else []
    shape: list[int | str | None] = []
    for word in map(str.strip, words):
        if word in ("?", "-1", "None"):
            shape.append(None)
        elif word.isdecimal() or word.isidentifier():
            shape.append(int(word) if word.isdecimal() else word)
        else:
            raise typer.BadParameter(f"{text!r} is not a shape. Write one such as batch,3,224,224.")
    return tuple(shape)


def parse_dtype(text: str) -> "torch.dtype":
    import torch

    dtype = getattr(torch, text.strip().removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype):
        raise typer.BadParameter(f"{text!r} is not a dtype. Write one such as float32 or int64.")
    return dtype


def read_inputs(path: Path) -> "tuple[torch.Tensor, ...] | dict[str, torch.Tensor]":
    import numpy as np

    from roundtrip.onnx.dtypes import from_numpy

    try:
        if path.suffix == ".npy":
            return (from_numpy(np.load(path, allow_pickle=False)),)
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            tensors = {name: from_numpy(archive[name]) for name in archive}
    except Exception as error:
        raise typer.BadParameter(
            f"{path} is not an .npz or .npy of numbers ({error}). Write it with numpy.savez."
        ) from error
    in_order = list(tensors) == [f"arr_{index}" for index in range(len(tensors))]
    return tuple(tensors.values()) if in_order else tensors
