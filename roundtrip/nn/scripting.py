"""A loaded model's checks of its inputs, as a pre-hook that `torch.jit.script` can compile."""

import linecache
from functools import lru_cache
from hashlib import sha256
from types import MethodType
from typing import Any

import torch
from torch import nn

from roundtrip.nn.checks import FixedSizes, InputNames


class InputChecks:
    """Runs `InputNames` and `FixedSizes` for a `forward` with `count` parameters."""

    def __init__(self, names: InputNames, sizes: FixedSizes, count: int) -> None:
        self.names, self.sizes, self.count = names, sizes, count

    @property
    def check_inputs(self) -> MethodType:
        """The hook. TorchScript takes only functions and methods, and pickle finds a method by this name."""
        lines, named = [], dict[str, str]()
        for position, _, _, axis, size in self.sizes.rules:
            # Only numbers go into the source, and no text from a file.
            tensor, found = f"inputs[{position:d}]", f"inputs[{position:d}].size({axis:d})"
            wanted = named.setdefault(size, found) if isinstance(size, str) else f"{size:d}"
            message = f"axis {axis} of input {position} has to be {wanted}"
            lines.append(f"    assert {tensor}.dim() <= {axis} or {found} == {wanted}, {message!r}\n")
        head = f"def check_inputs(module, inputs: tuple[{', '.join(['Tensor'] * self.count)}]) -> None:\n"
        return MethodType(_with_script(head + ("".join(lines) or "    pass\n")), self)


@lru_cache(maxsize=256)
def _with_script(source: str) -> Any:
    """The hook's function. Python runs that, and TorchScript follows `__wrapped__` to this source."""

    def check_inputs(self: InputChecks, module: nn.Module, args: Any, kwargs: Any) -> Any:
        args, kwargs = self.names(module, args, kwargs)
        self.sizes(module, args, kwargs)
        return args, kwargs

    file = f"<roundtrip {sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace: dict[str, Any] = {"__name__": "roundtrip.generated", "Tensor": torch.Tensor}
    exec(compile(source, file, "exec"), namespace)
    vars(check_inputs)["__wrapped__"] = namespace["check_inputs"]
    return check_inputs
