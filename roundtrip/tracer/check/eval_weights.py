"""The weights of a model whose `eval()` changes them, such as one that merges LoRA weights there."""

import torch
from torch import nn

from roundtrip.ir.graph import leaves
from roundtrip.ir.tape import Var, flat_steps
from roundtrip.tracer import Captured
from roundtrip.tracer.check.real_run import RealRun
from roundtrip.tracer.introspection.unwrapping import set_mode
from roundtrip.tracer.undo import undoes


@undoes
def settle_weights(captured: Captured) -> None:
    """Give the Program and the tape the values that `eval()` leaves. The model keeps its own."""
    if not captured.switches_weights:
        return
    traced, run = captured.traced, RealRun(captured.traced.state)
    trained = {id(weight) for weight in traced.model.parameters() if weight.requires_grad}
    with torch.inference_mode(False), run:
        set_mode(traced.model, False)
    new: dict[int, torch.Tensor] = {}
    for path, spec in traced.specs.items():
        for tensors in (spec.parameters, spec.buffers):
            for name, old in tensors.items():
                now = run.current(getattr(traced.modules[path], name, None))
                if isinstance(old, nn.Parameter) and (
                    now is not old or now.requires_grad != (id(old) in trained)
                ):
                    now = nn.Parameter(now.detach(), now.requires_grad)
                if old is not None and now is not old:
                    tensors[name] = new.setdefault(id(old), now)
    for value in leaves([(s.args, s.kwargs) for s in flat_steps(captured.tape.root.steps)], Var):
        value.tensor = new.get(id(value.tensor), value.tensor)
