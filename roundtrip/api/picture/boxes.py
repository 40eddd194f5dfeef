"""What a picture shows, before it has any geometry."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["module", "weighted", "layer", "operation", "value", "port"]


@dataclass(eq=False)
class Box:
    """A module that is opened up, a layer with or without weights, some tensor operations, a named input or
    output, or the port through which a module's data enters or leaves."""

    kind: Kind
    name: str = ""
    title: str = ""
    detail: str = ""
    # The activation of a fused layer.
    activation: str = ""
    repeats: int = 1
    tooltip: str = ""
    # The boxes whose results this one reads. They come before it in their parent's `inside`.
    sources: list[Box] = field(default_factory=list)
    inside: list[Box] = field(default_factory=list)
