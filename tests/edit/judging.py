"""What has to hold after any edit, and after any refusal."""

import copy
from contextlib import contextmanager

import onnx
import pytest
import torch
from torch import nn

import roundtrip
from roundtrip.errors import EditError
from roundtrip.ir.interface import interface_of
from roundtrip.tracer.containers import tensors_in


def run(model, x):
    """The outputs as a list. A dict holds several inputs."""
    return tensors_in(model(*(copy.deepcopy(x).values() if isinstance(x, dict) else [x.clone()])))


def assert_sound(model, x):
    """It runs, trains, saves with no example, agrees with onnxruntime, and loads back identical."""
    proto = roundtrip.to_onnx(model)
    onnx.checker.check_model(proto, full_check=True)
    report = roundtrip.verify(model, proto, tuple(x.values()) if isinstance(x, dict) else x)
    assert report.ok, report
    back = roundtrip.load(proto)
    differences = roundtrip.compare(model, back)
    assert not differences, differences
    clone = copy.deepcopy(model)
    for training in (False, True):
        torch.testing.assert_close(_step(back, x, training), _step(clone, x, training), rtol=0, atol=0)
    for module in model.modules():
        _assert_settings_fit(module)


def _step(model, x, training):
    with torch.random.fork_rng(), torch.set_grad_enabled(training):
        torch.manual_seed(0)
        outputs = run(model.train(training), x)
        if losses := [y.sin().sum() for y in outputs if y.requires_grad and training]:
            sum(losses).backward()
    return outputs, {name: parameter.grad for name, parameter in model.named_parameters()}


def _assert_settings_fit(module):
    if isinstance(module, nn.Linear):
        assert module.weight.shape == (module.out_features, module.in_features)
    elif isinstance(module, nn.Conv1d | nn.Conv2d):
        assert module.weight.shape[:2] == (module.out_channels, module.in_channels // module.groups)
    elif isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) and module.track_running_stats:
        assert len(module.running_mean) == module.num_features
    elif isinstance(module, nn.Embedding):
        assert module.weight.shape == (module.num_embeddings, module.embedding_dim)


def _state(model):
    modules = [
        (path, module, type(module), module.training, module.extra_repr(), [*module._forward_pre_hooks])
        for path, module in model.named_modules(remove_duplicate=False)
    ]
    tensors = model.state_dict(keep_vars=True)
    identities = [(name, id(t), t.requires_grad, t._version, t.shape, t.dtype) for name, t in tensors.items()]
    return modules, identities, interface_of(model)


@contextmanager
def unchanged(model):
    held, before = model.state_dict(keep_vars=True), _state(model)
    yield
    assert _state(model) == before
    del held


@contextmanager
def refused(model, match):
    with unchanged(model), pytest.raises(EditError, match=match) as caught:
        yield caught
    assert "The model is unchanged." in str(caught.value)


def attempt(model, change):
    """The account of an edit, or None if it was refused and changed nothing."""
    before = _state(model)
    try:
        return change(model)
    except EditError:
        assert _state(model) == before
        return None


def zeroed(old, new):
    """A copy of `old` with zeros for the weights that `new` has lost. They are told by their values alone."""
    # deepcopy refuses the computed weight that a hook such as `prune`'s leaves in an attribute.
    computed = {
        id(x): x.detach() for m in old.modules() for x in vars(m).values() if torch.is_tensor(x) and x.grad_fn
    }
    clone, kept = copy.deepcopy(old, computed), dict(new.named_parameters())
    for name, parameter in clone.named_parameters():
        parameter.data *= torch.isin(parameter, kept[name])
    return clone


def assert_same_outputs(model, other, x):
    torch.testing.assert_close(run(model, x), run(other, x), rtol=1e-4, atol=1e-4)
