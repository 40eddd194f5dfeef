"""`picture`: a model's modules and data flow, as SVG."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from roundtrip.api.observe import opened
from roundtrip.api.picture.flow import BoxBuilder
from roundtrip.api.picture.svg import draw
from roundtrip.api.save import Model
from roundtrip.api.summary import rows_and_program
from roundtrip.codegen.describe import describe
from roundtrip.onnx.io import Source

__all__ = ["Picture", "picture"]


@dataclass(frozen=True)
class Picture:
    """An SVG image. A notebook shows it."""

    svg: str = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.svg, encoding="utf-8")

    def _repr_svg_(self) -> str:
        return self.svg


def picture(model: Model | Source, example: Any = None, *, depth: int | None = None) -> Picture:
    """Draw the modules and the data that flows between them, with shapes. Repeated blocks are drawn once.

    Args:
        example: As for `save`. A file or a loaded model needs none.
        depth: How many levels of modules to open. By default all.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU())
    >>> roundtrip.picture(model, torch.randn(3, 4)).save("model.svg")
    """
    module = opened(model, "meta")
    # Tracing also sees the edits made since a model was loaded.
    rows, traced = rows_and_program(module, example)
    return Picture(draw(BoxBuilder(traced or describe(module), rows, depth).root()))
