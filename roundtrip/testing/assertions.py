"""The promises of `save` and `load`, as one assertion."""

import copy
from collections.abc import Sequence
from typing import Any

import onnx
import torch
from torch import nn

from roundtrip.comparing import compare
from roundtrip.exporters.capture.inputs import split_example
from roundtrip.loading import load
from roundtrip.observing import tensors_in
from roundtrip.saving import to_onnx
from roundtrip.verifying import verify


def assert_roundtrip(
    model: nn.Module, example: Any, *, others: Sequence[Any] = (), **options: Any
) -> nn.Module:
    """Check that a model comes back identical and that onnxruntime agrees. Returns the loaded model.

    `others` are more examples, at other sizes, to check it on. `options` go to `save`.

    >>> back = roundtrip.testing.assert_roundtrip(nn.Linear(4, 2), torch.randn(3, 4), others=[torch.randn(1, 4)])
    """
    proto = to_onnx(model, example, **options)
    onnx.checker.check_model(proto, full_check=True)
    back = load(proto)
    assert compare(model, back) == [], compare(model, back)
    assert list(back.state_dict()) == list(model.state_dict())
    assert to_onnx(back).SerializeToString() == proto.SerializeToString(), "saving again gives other bytes"
    for inputs in (example, *others):
        for training in (False, True)[: 1 if options.get("training") is False else 2]:
            expected, found = _run(model, inputs, training, False), _run(back, inputs, training, True)
            torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
        report = verify(model, proto, inputs)
        assert report.ok, report
    return back


def _run(model: nn.Module, example: Any, training: bool, loaded: bool) -> dict[str, Any]:
    model = copy.deepcopy(model).train(training)
    args, kwargs = split_example(copy.deepcopy(example))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        outputs = tensors_in(model(*args, **kwargs))
        if losses := [x.float().sin().sum() for x in outputs if x.requires_grad and training]:
            sum(losses).backward()
    return {
        "outputs": outputs,
        "state": dict(model.state_dict()),
        "gradients": {name: p.grad for name, p in model.named_parameters()},
    }
