"""What the strategies give. A case is made by running its own source, so what it prints reproduces it."""

import linecache
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import onnx
import torch
from torch import nn

from roundtrip.errors import ExportError
from roundtrip.testing.assertions import assert_imports, assert_roundtrip

IMPORTS = ["import torch", "import torch.nn.functional as F", "from torch import nn"]
IMPORTS += ["from torch.nn.utils import prune", "import roundtrip"]


class Layer:
    """A constructor's call, kept as source code. The arguments are literals or other `Layer`s.

    >>> roundtrip.testing.Layer(nn.GRU, 4, hidden_size=2).called("{}(x)[0]")
    nn.GRU(4, hidden_size=2)
    """

    def __init__(self, constructor: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self.constructor, self.args, self.kwargs = constructor, args, kwargs
        self.call = "{}(x)"

    def called(self, call: str) -> "Layer":
        """Say how to get one tensor from it: an expression in `x`, with `{}` for the layer."""
        self.call = call
        return self

    def foreign(self) -> dict[str, Any]:
        """The constructors in it that are not torch's, by name."""
        found = {} if "." in self._name() else {self._name(): self.constructor}
        for argument in (*self.args, *self.kwargs.values()):
            found |= argument.foreign() if isinstance(argument, Layer) else {}
        return found

    def _name(self) -> str:
        name = self.constructor.__name__
        homes = {"nn": nn, "torch": torch, "nn.modules.linear": nn.modules.linear}
        found = (f"{path}.{name}" for path, home in homes.items() if vars(home).get(name) is self.constructor)
        return next(found, name)

    def __repr__(self) -> str:
        arguments = [*map(repr, self.args), *(f"{key}={value!r}" for key, value in self.kwargs.items())]
        return f"{self._name()}({', '.join(arguments)})"


@dataclass(repr=False)
class _Drawn:
    # The arguments of `forward`, or the graph's inputs.
    inputs: tuple[torch.Tensor, ...]
    # The same at other sizes of the dynamic axes.
    others: list[tuple[torch.Tensor, ...]]
    # Defines all the other fields.
    source: str

    def _explain(self, error: Exception, call: str) -> None:
        error.add_note(f"To reproduce:\n\n{self.source}\nroundtrip.testing.{call}\n")

    def __repr__(self) -> str:
        return f"<{type(self).__name__}\n{self.source}\n>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Hypothesis would print a dataclass field by field, with every number in it."""
        printer.text(repr(self))


@dataclass(repr=False)
class Case(_Drawn):
    """A model in eval mode, inputs for it, and keywords for `save`."""

    model: nn.Module
    options: dict[str, Any]

    @classmethod
    def from_source(cls, lines: list[str], foreign: dict[str, Any]) -> "Case":
        """`foreign` has the user's classes. They are handed in, since a local one cannot be imported."""
        body = "\n".join(lines)
        imports = [f"from {item.__module__} import {name}" for name, item in foreign.items() if name in body]
        names = execute([*IMPORTS, body], foreign)
        source = "\n".join([*IMPORTS, *imports, "", body])
        return cls(names["inputs"], names["others"], source, names["model"], names["options"])

    def check(self, opset: int | None = None) -> nn.Module:
        """`assert_roundtrip`, at a newer opset if that one is too old. A failure carries the code for it."""
        try:
            return assert_roundtrip(self.model, self.inputs, others=self.others, opset=opset, **self.options)
        except Exception as error:
            lowest = re.search(r"The lowest opset that works is (\d+)", str(error))
            if not (isinstance(error, ExportError) and lowest and int(lowest[1]) > (opset or 0)):
                self._explain(
                    error, f"assert_roundtrip(model, inputs, others=others, opset={opset}, **options)"
                )
                raise
        return self.check(int(lowest[1]))


@dataclass(repr=False)
class GraphCase(_Drawn):
    """An ONNX model that roundtrip did not write, and inputs for it."""

    proto: onnx.ModelProto

    def check(self) -> nn.Module:
        """`assert_imports`. A failure carries the code for it."""
        try:
            return assert_imports(self.proto, self.inputs, others=self.others)
        except Exception as error:
            self._explain(error, "assert_imports(proto, inputs, others=others)")
            raise


def execute(lines: Iterable[str], names: dict[str, Any]) -> dict[str, Any]:
    """Run code that a strategy wrote, leaving the random state alone. Returns what it defines."""
    source = "\n".join(lines) + "\n"
    file = f"<case {sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    names = {"__name__": "case", **names}
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        exec(compile(source, file, "exec"), names)
    return names
