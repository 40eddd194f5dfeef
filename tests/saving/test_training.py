"""Training as written: custom backwards, reparametrised weights, and models that do not train."""

import copy
import inspect
import math
import pickle
import random
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.nn.utils import parametrizations, prune

import roundtrip
from roundtrip import edit
from roundtrip.errors import CallError, ExportError
from roundtrip.testing import assert_roundtrip
from tests.saving.test_code import Net

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
X = torch.linspace(-2, 3, 12).view(3, 4)


def function(forward, backward=None, **more):
    methods = {"forward": forward, "backward": backward, **more}
    return type("Custom", (Function,), {k: staticmethod(f) for k, f in methods.items() if f}).apply


def saving(ctx, result, *tensors, **attributes):
    ctx.save_for_backward(*tensors)
    vars(ctx).update(attributes)
    return result


class Swish(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * torch.sigmoid(x)

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        gate = torch.sigmoid(x)
        return gradient * (gate * (1 + x * (1 - gate)))


class Quantise(Function):
    @staticmethod
    def forward(x, step, levels=7):
        rounded = (x / step).clamp(-levels, levels).round()
        return rounded * step, rounded, rounded.long(), "unused"

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.save_for_backward(inputs[0], outputs[1])
        ctx.mark_non_differentiable(outputs[1])
        ctx.shape, ctx.count = inputs[0].shape, inputs[0].numel()

    @staticmethod
    @once_differentiable
    def backward(ctx, gradient, *others):
        x, rounded = ctx.saved_tensors
        passed = gradient.clone()
        passed[x.abs() > 1] = 0
        for_step = (gradient * rounded).sum() / math.sqrt(ctx.count) if ctx.needs_input_grad[1] else None
        return passed.view(ctx.shape), for_step, None


class Affine(Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, weight, bias):
        if x.requires_grad or weight.requires_grad:
            ctx.save_for_backward(x, weight, bias)
        return F.linear(x, weight, bias)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, gradient):
        x, weight, bias = ctx.saved_tensors
        return gradient @ weight, 2 * gradient.t() @ x, None if bias is None else gradient.sum(0)


def in_place(ctx, x):
    ctx.mark_dirty(x)
    ctx.save_for_backward(x.clamp_(min=0))
    return x


def only_first(ctx, gradient):
    assert not ctx.needs_input_grad[1]
    return gradient * 3, None


def observing(ctx, gradient):
    ctx.largest.copy_(gradient.abs().max() + ctx.largest / 2)
    return gradient / ctx.largest, None


rounding = function(lambda ctx, x: x.round(), lambda ctx, g: g)
reverse = function(lambda ctx, x, by: saving(ctx, x, by=by), lambda ctx, g: (g.neg() * ctx.by, None))
exponent = function(lambda ctx, x: saving(ctx, y := x.exp(), y), lambda ctx, g: g * ctx.saved_tensors[0])
dirty = function(in_place, lambda ctx, g: g * (ctx.saved_tensors[0] + 1))
pair = function(lambda ctx, a, b: (a + b, a - b), lambda ctx, g, h: (g * h, None))
noisy = function(lambda ctx, x: x + 1, lambda ctx, g: g + torch.randn_like(g))
fussy = function(lambda ctx, x, scale: x * scale, only_first)
observer = function(lambda ctx, x, largest: saving(ctx, x + 0, largest=largest), observing)


def with_dirty(m, x):
    dirty(y := m.a(x))
    return y


def with_closure(m, x):
    y = m.a(x)
    return function(lambda ctx, z: z.sign(), lambda ctx, g: g * y * m.b.bias / x.shape[0])(y)


def under_autocast(m, x):
    with torch.autocast("cpu"):
        return Swish.apply(m.a(x)).float()


def with_hooks(m, x):
    y = m.a(x)
    if y.requires_grad:
        y.register_hook(lambda gradient: -gradient / x.shape[0])
        (z := m.b(y)).register_hook(lambda gradient: print(gradient.mean()))
        return z + y
    return m.b(y) + y


def shake(ctx, x):
    ctx.save_for_backward(gate := x.sum())
    return x * 2 if gate > 1 else x


def checked(ctx, gradient):
    assert gradient.isfinite().all()
    return gradient * 2 if len(gradient) > 4 else gradient


shaking = function(shake, lambda ctx, g: g * 3 if ctx.saved_tensors[0].item() > 1 else -g)

FORWARDS = {
    "hooks": with_hooks,
    "branch on values": lambda m, x: shaking(m.a(x)) + shaking(-m.a(x)),
    "branch on sizes": lambda m, x: function(lambda ctx, x: x + 1, checked)(m.a(x)),
    "straight through": lambda m, x: F.linear(rounding(m.a(x)), rounding(m.b.weight * 4)),
    "swish": lambda m, x: m.b(Swish.apply(m.a(x))),
    "reversal": lambda m, x: m.b(reverse(m.a(x), 0.5)) + reverse(x, x.shape[0]),
    "setup_context": lambda m, x: sum(Quantise.apply(m.a(x), m.b.bias[0].abs())[:3]),
    "custom_fwd": lambda m, x: Affine.apply(Affine.apply(x, m.a.weight, m.a.bias), m.b.weight, None),
    "saved output": lambda m, x: exponent(m.a(x)),
    "dirty": with_dirty,
    "several": lambda m, x: torch.mul(*pair(m.a(x), m.b(x))),
    "random": lambda m, x: noisy(m.a(x)),
    "frozen input": lambda m, x: fussy(m.a(x), torch.full((4,), 2.0)),
    "closure": with_closure,
    "checkpoint": lambda m, x: torch.utils.checkpoint.checkpoint(
        lambda x: Swish.apply(m.a(x)), x, use_reentrant=False
    ),
    "autocast": under_autocast,
}


def gradients(model, x, order=1):
    torch.manual_seed(0)
    x = x.clone().requires_grad_()
    loss = model(x).sin().sum()
    if order == 2:
        loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    return torch.autograd.grad(loss, [x, *model.parameters()], materialize_grads=True)


def assert_same_gradients(a, b, x=X, order=1):
    torch.testing.assert_close(gradients(a, x, order), gradients(b, x, order), rtol=0, atol=0)


@pytest.mark.parametrize("name", FORWARDS)
def test_a_function_keeps_its_backward(name):
    back = assert_roundtrip(model := Net(FORWARDS[name]), X, others=[X[:1], X.repeat(2, 1)])
    assert_same_gradients(back.eval(), model.eval(), X.repeat(2, 1))


@pytest.mark.parametrize("name", ["swish", "saved output"])
def test_second_derivatives(name):
    model = Net(FORWARDS[name])
    assert_same_gradients(roundtrip.load(roundtrip.to_onnx(model, X)), model, order=2)


def test_custom_bwd_follows_the_callers_autocast():
    model = Net(FORWARDS["custom_fwd"])
    back = roundtrip.load(roundtrip.to_onnx(model, X))
    for each in (model, back):
        each.forward = torch.autocast("cpu")(each.forward)
    assert_same_gradients(back, model)


def test_a_forward_hook_that_puts_a_hook_on_a_gradient():
    def doubles(layer, args, result):
        if result.requires_grad:
            result.register_hook(lambda gradient: gradient * 2)

    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    model[0].register_forward_hook(doubles)
    assert_same_gradients(roundtrip.load(roundtrip.to_onnx(model, X)), model)


def test_copies_and_source_keep_it(tmp_path):
    model = Net(FORWARDS["swish"])
    back = roundtrip.load(roundtrip.to_onnx(model, X, training=False))
    assert "def backward(" in inspect.getsource(back.forward)
    written = runpy.run_path(str(roundtrip.to_source(back, tmp_path)))["load"]()
    for other in (copy.deepcopy(back), pickle.loads(pickle.dumps(back)), written):
        assert_same_gradients(other, model)
    assert_same_gradients(back.double(), model.double(), X.double())


def test_a_backward_may_write_a_buffer():
    model = Net(lambda m, x: observer(m.a(x), m.largest))
    model.register_buffer("largest", torch.ones(()))
    proto = roundtrip.to_onnx(model, X)
    assert model.largest == 1
    assert len(proto.graph.output) == 1
    assert_same_gradients(back := roundtrip.load(proto), model)
    assert back.largest == model.largest != 1


class Counting(Function):
    calls = 0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        Counting.calls += 1
        return gradient / Counting.calls


@pytest.mark.parametrize(
    ("apply", "message"),
    [
        (function(lambda ctx, x: x + 1, lambda ctx, g: torch.from_numpy(g.numpy() * 2)), "out of torch"),
        (Counting.apply, "the last one"),
    ],
)
def test_a_backward_that_cannot_be_traced_is_refused_or_raises(apply, message):
    model = Net(lambda m, x: apply(m.a(x)))
    with pytest.raises(ExportError, match=rf"(?s)`backward` of.*{message}.*training=False"):
        roundtrip.to_onnx(model, X)
    back = assert_roundtrip(model, X, training=False)
    assert Counting.calls == 0
    with pytest.raises(CallError, match="backward"):
        back(X).sum().backward()


def test_a_function_without_a_backward_has_none_when_loaded():
    back = roundtrip.load(roundtrip.to_onnx(Net(lambda m, x: function(lambda ctx, x: x + 1)(m.a(x))), X))
    with pytest.raises(CallError, match="backward"):
        back.train()(X).sum().backward()


def test_the_check_compares_gradients():
    sly = function(lambda ctx, x: x + 1, lambda ctx, g: g * (2 if g.__class__ is torch.Tensor else 3))
    with pytest.raises(ExportError, match=r"(?s)the gradient of `a.weight` has other values.*training=False"):
        roundtrip.to_onnx(Net(lambda m, x: sly(m.a(x))), X)


def needs_targets(m, x, targets=None):
    if m.training and targets is None:
        raise ValueError("no targets")
    return m.a(x)


@pytest.mark.parametrize("given", [{"example": X}, {"shapes": [("batch", 4)]}])
@pytest.mark.parametrize("forward", [needs_targets, lambda m, x: m.a(x) * (1 - None if m.training else 1)])
def test_a_model_that_fails_in_train_mode_saves_and_fails_there(forward, given):
    model = nn.Sequential(nn.Dropout(), Net(forward)).eval()
    back = roundtrip.load(proto := roundtrip.to_onnx(model, **given))
    assert torch.equal(back(X), model(X))
    assert roundtrip.to_onnx(back) == proto
    with pytest.raises(CallError, match="train mode"):
        back.train()(X)


def test_a_model_that_fails_in_train_mode_at_one_size_keeps_its_refusal():
    model = Net(lambda m, x: m.norm(x) * (random.triangular() if m.training else 1), norm=nn.BatchNorm1d(4))
    with pytest.raises(ExportError, match="training=False"):
        roundtrip.to_onnx(model, X[:1])


reshaping = function(lambda ctx, x: x.round(), lambda ctx, g: g.reshape(-1, 8) * 2)


class Chain(nn.Module):
    def __init__(self, apply):
        super().__init__()
        self.first, self.norm, self.head = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)
        self.function = apply

    def forward(self, x):
        return self.head(self.function(self.norm(self.first(x))))


@pytest.mark.parametrize("apply", [Swish.apply, reshaping])
def test_edits_keep_the_backward(apply):
    back = roundtrip.load(roundtrip.to_onnx(Chain(apply), X))
    edit.resize(back, "first", 6)
    edit.drop(back, "norm")
    edit.replace_head(back, 2)
    same = Swish.apply if apply is not reshaping else function(lambda ctx, x: x.round(), lambda ctx, g: g * 2)
    assert_same_gradients(back, Net(lambda m, x: m.b(same(m.a(x))), a=back.first, b=back.head))


def test_other_edits_and_views_keep_it(tmp_path):
    model = Net(lambda m, x: m.b(Swish.apply(m.a(x))))
    back = roundtrip.load(proto := roundtrip.to_onnx(model, shapes=[(3, 4)]))
    assert_same_gradients(roundtrip.load(proto, fuse=True), model)
    assert roundtrip.verify(back, proto, X).ok
    roundtrip.summary(back), roundtrip.picture(back)
    edit.set_shapes(back, [("batch", 4)])
    assert_same_gradients(back, model, X[:2])
    edit.prune(back, 0.5)
    assert back.b.in_features == 2
    assert_same_gradients(back, Net(model.function, a=back.a, b=back.b), X[:2])
    edit.cut(back, end="a")
    assert "backward" not in inspect.getsource(back.forward)


class SpectralNorm(nn.Module):
    """A wrapper in the manner of GAN projects, with the vectors as frozen parameters of the inner layer."""

    def __init__(self, module):
        super().__init__()
        self.module, weight = module, module._parameters.pop("weight")
        for name, size in zip("uv", weight.flatten(1).shape):
            module.register_parameter(f"weight_{name}", nn.Parameter(torch.randn(size), requires_grad=False))
        module.weight_bar = weight

    def forward(self, *args):
        u, v, weight = (getattr(self.module, f"weight_{name}") for name in ("u", "v", "bar"))
        matrix = weight.view(len(u), -1)
        v.data = F.normalize(matrix.data.t().mv(u.data), dim=0)
        u.data = F.normalize(matrix.data.mv(v.data), dim=0)
        self.module.weight = weight / u.dot(matrix.mv(v)).expand_as(weight)
        return self.module.forward(*args)


def pruned(layer):
    prune.l1_unstructured(layer, "weight", 0.3)
    prune.ln_structured(layer, "weight", 1, n=2, dim=0)
    return prune.random_unstructured(layer, "bias", 1)


WRAPS = {
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "parametrised weight_norm": parametrizations.weight_norm,
    "parametrised spectral_norm": parametrizations.spectral_norm,
    "prune": pruned,
    "by hand": SpectralNorm,
}
PARENTS = {
    "root": lambda layer: layer,
    "stock": lambda layer: nn.Sequential(layer, nn.Tanh()),
    "custom": lambda layer: Net(lambda m, x: m.inner(m.a(x)).tanh(), inner=layer),
    "called twice": lambda layer: Net(lambda m, x: m.inner(m.inner(x).tanh()), inner=layer),
    "nested": lambda layer: Net(lambda m, x: m.inner(m.a(x)), inner=nn.Sequential(layer, nn.Tanh())),
}


@pytest.mark.parametrize("parent", PARENTS)
@pytest.mark.parametrize("wrap", WRAPS)
def test_reparametrised_layers(wrap, parent):
    assert_roundtrip(PARENTS[parent](WRAPS[wrap](nn.Linear(4, 4))), X, others=[X[:2]])


def test_a_parametrised_layer_whose_forward_reads_its_settings():
    assert_roundtrip(parametrizations.spectral_norm(nn.Conv1d(3, 2, 2, stride=2)), X[None])


def test_saving_takes_no_step_of_the_power_iteration():
    model = parametrizations.spectral_norm(nn.Linear(4, 4, bias=False))
    model.parametrizations.weight.original.data.normal_()
    before = copy.deepcopy(model.state_dict())
    roundtrip.to_onnx(model, X)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("path", ["linear1", "self_attn.out_proj"])
def test_a_stock_layer_that_reads_a_computed_weight(path):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    parametrizations.weight_norm(layer.get_submodule(path))
    back = roundtrip.load(roundtrip.to_onnx(layer, shapes=[("batch", "length", 4)]))
    assert_same_gradients(back.train(), layer.train(), X.expand(2, 3, 4))
