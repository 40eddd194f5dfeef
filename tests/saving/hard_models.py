"""Models that a trace alone gets wrong. Each comes with the way to undo what the tracer does about it."""

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.saving.test_code import Net

CAPTURE = "roundtrip.tracer"
GENERATOR = np.random.default_rng(0)


@dataclass
class Hard:
    make: Callable
    # What to patch so that the tracer gets it wrong again: a dotted name, and a function of its old value.
    undo: tuple[str, Callable] | None
    # A pattern for the refusal, or for the warning about an axis that is fixed.
    refusal: str = ""
    warning: str = ""
    shape: tuple = (2, 5, 4)


def nothing(result=None):
    return lambda old: lambda *args, **kwargs: result


def without(*names):
    return lambda old: {name: item for name, item in old.items() if name not in names}


def replacing(**items):
    return lambda old: old | items


def without_patch(name):
    return f"{CAPTURE}.run.EXTRA_PATCHES", lambda old: [patch for patch in old if patch.__name__ != name]


def pass_through(tracer, function, *args):
    return function(*args)


class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
        self.features = {}
        self.body[1].register_forward_hook(lambda m, i, o: self.features.update(hidden=o))
        with torch.no_grad():
            self(torch.randn(2, 5, 4))

    def forward(self, x):
        self.body(x)
        return self.features["hidden"].flatten(1)


class ClosureDropout(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.drop = lambda x: F.dropout(x, 0.5, self.training)

    def forward(self, x):
        return self.drop(self.layer(x))


def on_a_copy(old):
    """Trace a copy of the root module, as if closures did not point at the original."""

    def start(self, result_types, mode):
        run = old(self, result_types, mode)
        model = self.traced.model
        if isinstance(model, Features):
            hook = next(iter(model.body[1]._forward_hooks))
            model.body[1]._forward_hooks[hook] = lambda *_: None
        else:
            model.drop = lambda x: F.dropout(x, 0.5, False)
        return run

    return start


def same_memory(m, x):
    def attend(q, k):
        return m.a(q) if q.data_ptr() == k.data_ptr() else m.a(q) + m.b(k)

    return attend(x, x) * attend(x, x.sin()) - attend(x[:, :1], x[:, 0:1]) + attend(x[..., :4], x.flip(0))


def catches_a_view(m, x):
    try:
        return m.a(x).transpose(0, 1).view(-1, 4)
    except RuntimeError:
        return m.b(x).reshape(-1, 4)


def catches_a_mismatch(m, x):
    try:
        return m.a(x) @ torch.ones(3, 3)
    except RuntimeError:
        return m.b(x)
    except Exception:
        return x


def catches_at_other_sizes(m, x):
    try:
        return m.a(x) + x[:, ::2].repeat(1, 2, 1)
    except RuntimeError:
        return m.b(x)


def last_five(m, x):
    tail = m.a(x)[:, x.size(1) - 5 :]
    return tail.reshape(x.size(0), -1) / tail.size(1)


def clamped_by_sign(old):
    return lambda s, size, part: 5 - size if hasattr(part.start, "expr") else old(s, size, part)


def hook_if_training(m, x):
    z = m.b(y := m.a(x))
    if y.requires_grad:
        y.register_hook(lambda gradient: -gradient)
    return z


def masked_gradient():
    model = Net(lambda m, x: m.a(x))
    model.a.weight.register_hook(lambda gradient: gradient.tril())
    return model


def seeded_noise(m, x):
    torch.manual_seed(0)
    return m.a(x) + torch.randn(4)


class AlwaysDropout(nn.Dropout):
    def train(self, mode=True):
        return super().train(True)


class CachedTable(nn.Module):
    """As in LeViT."""

    def __init__(self):
        super().__init__()
        self.layer, self.biases, self.cache = nn.Linear(4, 4), nn.Parameter(torch.randn(3)), {}
        self.register_buffer("places", torch.tensor([0, 1, 2, 1]))
        with torch.no_grad():
            self.eval()(torch.ones(4))

    def train(self, mode=True):
        if mode:
            self.cache = {}
        return super().train(mode)

    def forward(self, x):
        x = self.layer(x)
        if self.training:
            return x + self.biases[self.places]
        if "table" not in self.cache:
            self.cache["table"] = self.biases[self.places]
        return x + self.cache["table"]


class PrecomputedTable(CachedTable):
    def train(self, mode=True):
        self.cache = {} if mode else {"table": self.biases.detach()[self.places]}
        return nn.Module.train(self, mode)


def warms_up(m, x):
    m.clock.step += 1
    return m.a(x) if m.clock.step < 4 else m.b(x)


def patched_convolution():
    layer = nn.Conv1d(5, 2, 1)
    layer._conv_forward = lambda x, weight, bias: F.conv1d(x, weight.sign(), bias)
    return nn.Sequential(layer)


class PaddedEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(4))
        nn.init.normal_(self.encoder.norm.bias)

    def forward(self, x):
        lengths = x.size(1) - torch.arange(x.size(0)) % x.size(1)
        return self.encoder(x, src_key_padding_mask=torch.arange(x.size(1)) >= lengths[:, None])


def recomputing(reentrant):
    def forward(m, x):
        y = checkpoint(m.block, m.a(x), use_reentrant=reentrant)
        return checkpoint(lambda y, z: m.b(y).sin() * z, y, x, use_reentrant=reentrant)

    return Net(forward, block=nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Dropout()))


def writes_through_reshape(m, x):
    y = m.a(x).transpose(0, 1)
    y.reshape(-1, 4).mul_(2)
    return y


def net(forward, **members):
    return functools.partial(Net, forward, **members)


def heads():
    layers = nn.ModuleDict({str(length): nn.Linear(4, 4) for length in range(1, 12)})
    return Net(lambda m, x: m.heads[str(x.shape[1])](x), heads=layers)


QUERY_HANDLERS = f"{CAPTURE}.tracer.QUERY_HANDLERS"
NO_DRAWS = f"{CAPTURE}.capture._Capture._find_draws", nothing()
NO_SPECIALISING = f"{CAPTURE}.branches._specialise_for_uses", nothing(False)
NO_CATCHING = f"{CAPTURE}.try_blocks.is_caught", nothing(False)

HARD = {
    "feature hook": Hard(Features, (f"{CAPTURE}.capture._Capture._start", on_a_copy)),
    "closure on the mode": Hard(ClosureDropout, (f"{CAPTURE}.capture._Capture._start", on_a_copy)),
    "type": Hard(
        net(lambda m, x: m.a(x) if type(x) is torch.Tensor else m.b(x)),
        (f"{CAPTURE}.run.tests_types", nothing(False)),
    ),
    "requires_grad": Hard(
        net(lambda m, x: (y := m.a(x)) * (2 if y.requires_grad else 3)),
        (QUERY_HANDLERS, replacing(requires_grad=pass_through)),
    ),
    "an input's requires_grad": Hard(
        net(lambda m, x: m.a(x) if x.requires_grad else m.b(x)),
        (QUERY_HANDLERS, replacing(requires_grad=pass_through)),
    ),
    "data_ptr": Hard(net(same_memory), (QUERY_HANDLERS, replacing(data_ptr=lambda *_: 0))),
    "try round a view": Hard(net(catches_a_view), NO_CATCHING, warning="catches an error"),
    "try round a mismatch": Hard(
        net(catches_a_mismatch),
        (f"{CAPTURE}.shapes.registry.KernelError.as_torch_raises_it", lambda old: lambda error: error),
        warning="catches an error",
    ),
    "try at other sizes": Hard(
        net(catches_at_other_sizes), NO_CATCHING, warning="catches an error", shape=(2, 6, 4)
    ),
    "size as a key": Hard(heads, NO_SPECIALISING, warning="makes text of it"),
    "rank after squeeze": Hard(
        net(lambda m, x: (y := m.a(x)) * y.squeeze().dim()), NO_SPECIALISING, warning="how many axes"
    ),
    "slice from either end": Hard(
        net(last_five), (f"{CAPTURE}.shapes.indexing._slice_length", clamped_by_sign), shape=(2, 4, 4)
    ),
    "grad mode": Hard(
        net(lambda m, x: m.a(x) if torch.is_grad_enabled() else m.b(x)), without_patch("_watch_grad_mode")
    ),
    "padded encoder": Hard(PaddedEncoder, without_patch("_as_in_inference")),
    "seed": Hard(net(seeded_noise), (f"{CAPTURE}.run.Run._check_seed", nothing()), refusal="sets the seed"),
    "global generator": Hard(
        net(lambda m, x: m.a(x) * GENERATOR.random()), NO_DRAWS, refusal="random number outside torch"
    ),
    "python's generator": Hard(
        net(lambda m, x: m.a(x) * random.triangular()), NO_DRAWS, refusal="random number outside torch"
    ),
    "new generator": Hard(
        net(lambda m, x: m.a(x) * np.random.default_rng().random()),
        (f"{CAPTURE}.carried_state.may_vary", nothing(False)),
        refusal="another number from outside torch",
    ),
    "dropout that stays on": Hard(
        lambda: nn.Sequential(nn.Linear(4, 4), AlwaysDropout()),
        (
            f"{CAPTURE}.capture.Modes",
            lambda old: lambda kept_eval, _, *rest: old(kept_eval, [], *rest),
        ),
    ),
    "cached table": Hard(CachedTable, (f"{CAPTURE}.capture.emptied_caches", nothing([]))),
    "table made by eval": Hard(PrecomputedTable, (f"{CAPTURE}.capture.emptied_caches", nothing([]))),
    "step counter in an object": Hard(
        net(warms_up, clock=SimpleNamespace(step=0)),
        (f"{CAPTURE}.capture._Capture._confirm_unread", nothing()),
        refusal="attribute `clock`",
    ),
    "patched _conv_forward": Hard(
        patched_convolution, (f"{CAPTURE}.traced_model._is_method", nothing(False))
    ),
    "hook on a weight": Hard(
        masked_gradient,
        (f"{CAPTURE}.capture.refuse_gradient_hooks", nothing()),
        refusal="changes its gradient",
    ),
    "hook behind a condition": Hard(
        net(hook_if_training),
        (QUERY_HANDLERS, replacing(requires_grad=pass_through)),
        refusal="hook on a gradient",
    ),
    "checkpoint": Hard(
        lambda: recomputing(False),
        (f"{CAPTURE}.to_program.graphs.GraphRecorder._checkpointed", lambda old: lambda s, n, *_: n),
    ),
    "reentrant checkpoint": Hard(
        lambda: recomputing(True),
        (f"{CAPTURE}.to_program.graphs.GraphRecorder._checkpointed", lambda old: lambda s, n, *_: n),
    ),
    "number of chunks": Hard(
        net(lambda m, x: torch.stack([part.mean(1) for part in m.a(x).chunk(3, 1)])),
        (QUERY_HANDLERS, without("chunk")),
        warning="another number of chunks",
    ),
    "write through reshape": Hard(net(writes_through_reshape), None, warning="into a view at some sizes"),
}
