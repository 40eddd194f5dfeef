"""A custom module in the making. Each step is tried on real tensors, and kept only if torch accepts it."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from roundtrip.codegen.statements import indent

_MOST_ELEMENTS = 1500
_LARGEST_VALUE = 1e3


@dataclass
class DraftStep:
    """Source lines. Those of `forward` read `x` and leave their result in it."""

    forward: list[str]
    init: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)

    def __add__(self, other: "DraftStep") -> "DraftStep":
        return DraftStep(self.forward + other.forward, self.init + other.init, self.classes + other.classes)


class ModuleDraft:
    """`probes` has the value of `x` for each size of input. `names` is what the lines can see."""

    def __init__(self, probes: list[Tensor], names: dict[str, Any], numbers: Iterator[int]) -> None:
        self.names, self.numbers = names, numbers
        self.module = nn.Module()
        self.variables: list[dict[str, Any]] = [{"x": probe} for probe in probes]
        self.steps = DraftStep([])
        # How each child has been called, so that it can be called again.
        self.calls: dict[str, list[str]] = {}

    @property
    def x(self) -> Tensor:
        return self.variables[0]["x"]  # type: ignore[no-any-return]

    def name(self, stem: str) -> str:
        return f"{stem}{next(self.numbers)}"

    def inner(self) -> "ModuleDraft":
        """A draft of a module that would be called next."""
        return ModuleDraft([variables["x"] for variables in self.variables], self.names, self.numbers)

    def attempt(self, step: DraftStep) -> bool:
        """Add the step, if it gives a modest float tensor at every size, of one shape in both modes."""
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                # InstanceNorm only warns of the wrong number of channels.
                warnings.filterwarnings("error", "input's size")
                exec("\n".join(step.classes), self.names)
                exec("\n".join(step.init), self.names | {"self": self.module})
                code = compile("\n".join(step.forward), "<step>", "exec")
                self.module.train()
                trained = [self._run(code, variables)["x"] for variables in self.variables[:1]]
                self.module.eval()
                results = [self._run(code, variables) for variables in self.variables]
        except (RuntimeError, ValueError, TypeError, LookupError, AssertionError, ZeroDivisionError, Warning):
            return False
        tensors = trained + [variables["x"] for variables in results]
        if not all(map(is_modest, tensors)) or tensors[0].shape != tensors[1].shape:
            return False
        if len({tensor.ndim for tensor in tensors}) > 1:
            return False
        self.variables = results
        self.steps += step
        return True

    def as_class(self, name: str, parameters: str, result: str) -> list[str]:
        """The source of the class, after that of those which it uses."""
        init = ["def __init__(self):", *indent(["super().__init__()", *self.steps.init]), ""]
        forward = [f"def forward(self, {parameters}):", *indent([*self.steps.forward, f"return {result}"])]
        return [
            *self.steps.classes,
            f"class {name}(nn.Module):",
            *indent(init * bool(self.steps.init) + forward),
            "",
        ]

    def _run(self, code: Any, variables: dict[str, Any]) -> dict[str, Any]:
        # A step may write into its input before it fails.
        names = self.names | {name: item.clone() for name, item in variables.items()} | {"self": self.module}
        exec(code, names)
        return {name: item for name, item in names.items() if isinstance(item, Tensor)}


def is_modest(x: Tensor) -> bool:
    fits = x.dtype == torch.float32 and 0 < x.ndim <= 5 and 0 < x.numel() <= _MOST_ELEMENTS
    return fits and bool(x.abs().max() < _LARGEST_VALUE)
