"""The weights of a model whose `eval()` changes them, such as one that merges LoRA weights there."""

import torch
from torch import nn

from roundtrip.exporters.capture import Captured
from roundtrip.exporters.capture.check.real_run import RealRun
from roundtrip.exporters.capture.undo import undoes
from roundtrip.exporters.capture.unwrapping import set_mode
from roundtrip.exporters.tape import Value, flat_steps
from roundtrip.program.graph import leaves


@undoes
def settle_weights(captured: Captured) -> None:
    """Give the Program and the tape the values that `eval()` leaves. The model keeps its own."""
    if not captured.switches_weights:
        return
    subject, run = captured.subject, RealRun(captured.subject.state)
    trained = {id(weight) for weight in subject.model.parameters() if weight.requires_grad}
    with torch.inference_mode(False), run:
        set_mode(subject.model, False)
    new: dict[int, torch.Tensor] = {}
    for path, scope in subject.scopes.items():
        for tensors in (scope.parameters, scope.buffers):
            for name, old in tensors.items():
                now = run.current(getattr(subject.modules[path], name, None))
                if isinstance(old, nn.Parameter) and (
                    now is not old or now.requires_grad != (id(old) in trained)
                ):
                    now = nn.Parameter(now.detach(), now.requires_grad)
                if old is not None and now is not old:
                    tensors[name] = new.setdefault(id(old), now)
    for value in leaves([(s.args, s.kwargs) for s in flat_steps(captured.tape.root.steps)], Value):
        value.tensor = new.get(id(value.tensor), value.tensor)
