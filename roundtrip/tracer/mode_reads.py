"""Noting whether a run in eval mode could have gone another way in train mode."""

import sys
from typing import Any

from torch import nn

from roundtrip.tracer.introspection import torch_state
from roundtrip.tracer.run import Run
from roundtrip.tracer.undo import override

_DRAWING = frozenset({"Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "MultiheadAttention"})
# In both modes these take and give the same types, and call no other module.
_ALIKE_OUTSIDE = _DRAWING | {"BatchNorm1d", "BatchNorm2d", "BatchNorm3d"}


def watch_mode(run: Run) -> None:
    """Call the tracer's `on_mode_use` whenever the model's code reads or sets a `training` flag."""
    tracer = run.tracer

    def read(module: nn.Module) -> Any:
        if "training" not in vars(module):
            raise AttributeError("training")
        if run.is_tracing():
            is_torch = str(sys._getframe(1).f_globals.get("__name__")).startswith("torch.nn.modules.")
            if not (is_torch and _stays_inside(run, module)):
                tracer.on_mode_use()
        return vars(module)["training"]

    def write(module: nn.Module, training: Any) -> None:
        if run.is_tracing():
            tracer.on_mode_use()
        vars(module)["training"] = training

    override(nn.Module, "training", flag := property(read, write))
    if any(vars(cls).get("training", flag) is not flag for cls in run.traced.classes):
        tracer.on_mode_use()


def _stays_inside(run: Run, module: nn.Module) -> bool:
    """Whether it is a stock layer that is running, and whose mode matters to none of its callers."""
    frames = run.tracer.frames
    call = frames[-1].call
    layer = run.traced.specs[call.path].layer
    with torch_state.without_modes():
        # Train mode is refused for a model that sets the seed and then draws.
        if layer in _DRAWING and run.generators.was_seeded():
            return False
    return (
        frames[-1].module is module
        and call.stock
        and layer in _ALIKE_OUTSIDE
        # An edit may generate the code of the root or of a hooked layer from its steps.
        and module is not run.traced.model
        and not run.traced.has_hooks(call.path)
        # Control flow has rules for writes and draws.
        and all(frame.steps is frame.call.steps for frame in frames)
    )
