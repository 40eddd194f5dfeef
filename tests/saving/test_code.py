"""Ways in which people write `forward`."""

import math
import types
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import roundtrip
from roundtrip.testing import assert_roundtrip

Pair = namedtuple("Pair", "left right")


@dataclass
class Scores:
    logits: torch.Tensor
    extra: tuple
    nothing: None = None


class Net(nn.Module):
    """Its `forward` is the function that it is given."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, x):
        return self.function(self, x)


def check(model, shapes=((2, 5, 4), (3, 7, 4), (1, 1, 4)), **options):
    first, *others = (torch.randn(shape) for shape in shapes)
    return assert_roundtrip(model, first, others=others, **options)


def frozen_branch(m, x):
    with torch.no_grad():
        y = m.a(x)
    return m.b(x) + y


def full_precision(m, x):
    with torch.autocast("cpu", enabled=False):
        return m.a(x.float())


def written_through_view(m, x):
    y = m.a(x)
    y[:, 0] = 1
    y.transpose(0, 1)[..., :2] *= 3
    return y


def copy_is_not_a_view(m, x):
    y = m.a(x)
    z = y.unflatten(2, (2, 2)).transpose(2, 3).contiguous()
    z += 1
    return y, z


def checks_its_input(m, x):
    if x.shape[1] > 100:
        raise ValueError("too long")
    return m.a(x)


def harmless_branch(m, x):
    if x.shape[0] == 1:
        print("one row")
    return m.a(x)


FORWARDS = {
    "len": lambda m, x: m.a(x).view(len(x), -1),
    "int": lambda m, x: m.a(x)[:, : int(x.shape[1] * 0.5) + 1],
    "sqrt": lambda m, x: m.a(x) / math.sqrt(x.size(1)),
    "power": lambda m, x: m.a(x) * x.size(1) ** -0.5,
    "ceil": lambda m, x: m.a(x)[:, : math.ceil(x.shape[1] / 2)],
    "min": lambda m, x: m.a(x)[:, : min(x.shape[1], 6)],
    "max": lambda m, x: m.a(x) / max(x.shape[1], 6),
    "isinstance": lambda m, x: m.a(x) if isinstance(x.shape[0], int) else m.b(x),
    "size arithmetic": lambda m, x: m.a(x).reshape(x.shape[:-1] + (2, 2)) / x.numel(),
    "product": lambda m, x: m.a(x).reshape(math.prod(x.shape[:2]), 4),
    "tensor of sizes": lambda m, x: m.a(x) * torch.tensor(x.shape[1], dtype=x.dtype),
    "mode": lambda m, x: F.dropout(m.a(x), 0.5, m.training) + (m.b(x) if m.training else 0),
    "shared layer": lambda m, x: m.a(m.a(x).relu()),
    "layer made in forward": lambda m, x: nn.Softmax(-1)(m.a(x)),
    "direct forward": lambda m, x: m.a.forward(x),
    "a child's weight": lambda m, x: F.linear(m.a(x), m.a.weight.T),
    "numpy constant": lambda m, x: m.a(x) + torch.from_numpy(np.arange(4, dtype="float32")) * np.float64(2),
    "constant read back": lambda m, x: m.a(x) * sum(torch.linspace(0, 1, 3).tolist()),
    "named results": lambda m, x: m.a(x).max(-1).values + torch.topk(x, 2)[0].sum(-1),
    "namedtuple": lambda m, x: Pair(m.a(x), [m.b(x), 3]),
    "dataclass": lambda m, x: Scores(m.a(x), (x, None)),
    "dict": lambda m, x: OrderedDict(first=m.a(x), second={"inner": m.b(x)}),
    "masked": lambda m, x: m.a(x)[x > 0],
    "item": lambda m, x: m.a(x) * (x > 0).sum().item(),
    "layer drop that is off": lambda m, x: x if m.training and torch.rand([]) < 0.0 else m.a(x),
    "checkpoint": lambda m, x: checkpoint(m.a, x, use_reentrant=False),
    "not a number": lambda m, x: m.a(x).masked_fill(x > 1, float("-inf")).clamp(min=-2) - -1.0,
    **{f.__name__: f for f in (frozen_branch, full_precision, written_through_view, copy_is_not_a_view)},
    **{f.__name__: f for f in (checks_its_input, harmless_branch)},
}


@pytest.mark.parametrize("name", FORWARDS)
def test_forward_is_kept_at_every_size(name):
    check(Net(FORWARDS[name]))


@pytest.mark.parametrize("name", ["len", "sqrt", "harmless_branch", "size arithmetic", "masked"])
def test_an_example_of_size_one_leaves_the_axis_dynamic(name):
    check(Net(FORWARDS[name]), [(1, 1, 4), (3, 7, 4)])


def test_the_models_own_check_comes_back():
    with pytest.raises(roundtrip.RoundtripError, match="size"):
        check(Net(checks_its_input))(torch.randn(1, 101, 4))


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: sum((m.a if at % 2 else m.b)(x[:, at]) for at in range(x.shape[1])),
        lambda m, x: m.a(x) if x.shape[1] < 1000 else m.b(x[0]),
        lambda m, x: m.a(x) if x.shape[1] % 2 else (x, x),
        lambda m, x: m.a(x).squeeze(1).sum(-2),
        lambda m, x: torch.cat([part.flip(0) for part in m.a(x).sum((0, 2)).split(2)]),
    ],
)
def test_an_axis_that_the_code_depends_on_is_specialised_and_enforced(forward):
    model, x = Net(forward), torch.randn(2, 5, 4)
    with pytest.warns(roundtrip.RoundtripWarning, match=r"axis 1 of `x` is fixed at 5.*test_code.py:\d+"):
        back = check(model, [(2, 5, 4), (1, 5, 4)])
    with pytest.raises(roundtrip.RoundtripError, match="fixed at 5"):
        back(torch.randn(2, 6, 4))
    with pytest.raises(roundtrip.RoundtripError, match="cannot keep axis 1"):
        roundtrip.to_onnx(model, x, shapes=[("batch", "length", 4)])


def test_autocast_region_is_kept():
    def forward(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            y = m.a(x)
        return m.b(y.float())

    model, x = Net(forward), torch.randn(2, 4)
    assert torch.equal(roundtrip.load(roundtrip.to_onnx(model, x))(x), model(x))


def test_region_without_autocast_holds_under_the_callers_autocast():
    x = torch.randn(2, 5, 4)
    back = check(Net(full_precision))
    with torch.autocast("cpu"):
        assert back(x).dtype == torch.float32


def test_dtypes_that_were_read_follow_the_model_and_spelt_ones_stay():
    def forward(m, x):
        dtype = x.dtype
        wide = m.a(x).to(torch.float32)
        return wide, m.b(wide.to(dtype) + torch.ones(4, dtype=x.dtype, device=x.device))

    back = check(Net(forward)).double()
    assert [y.dtype for y in back(torch.randn(2, 5, 4).double())] == [torch.float32, torch.float64]
    assert back.to("meta")(torch.empty(2, 5, 4, device="meta", dtype=torch.float64))[1].is_meta


class Attend(nn.Module):
    def forward(self, query, key, scale=1.0, mask=None):
        scores = query @ key.transpose(-1, -2) * scale
        return scores if mask is None else scores.masked_fill(mask, 0)


def test_each_call_form_is_kept_and_others_raise():
    def forward(m, x):
        y = m.attend(x, x)
        return y + m.attend(m.a(x), x, mask=y > 0, scale=0.5)

    back = check(Net(forward, attend=Attend()))
    a, b = torch.randn(2, 2, 3, 4)
    assert torch.equal(back.attend(a, b), Attend()(a, b))
    with pytest.raises(roundtrip.RoundtripError, match="was not saved"):
        back.attend(a, b, scale=3.0)


def test_one_module_on_inputs_of_two_ranks():
    pool = Net(lambda m, x: x.mean(1) if x.ndim == 3 else m.a(x))
    check(Net(lambda m, x: m.pool(m.pool(x)), pool=pool))


def test_tensors_passed_through_attributes_and_lists():
    def stash(m, x):
        m.loss = m.a(x).square().mean()
        return m.b(x) + m.context

    def forward(m, x):
        m.inner.context = m.a(x)
        return m.inner(x) * m.inner.loss

    model = Net(forward, inner=Net(stash))
    back, x = roundtrip.load(roundtrip.to_onnx(model, torch.randn(2, 4))), torch.randn(3, 4)
    assert not hasattr(model.inner, "loss")
    assert torch.equal(back(x), model(x))


def test_buffers_that_training_updates():
    def forward(m, x):
        x = m.b(x)
        if m.training:
            m.mean = 0.9 * m.mean + 0.1 * x.detach().mean((0, 1))
            m.steps += 1
        return m.a(x - m.mean)

    model = Net(forward)
    model.register_buffer("mean", torch.randn(4))
    model.register_buffer("steps", torch.tensor(3), persistent=False)
    check(model)


def test_a_cache_of_constants_is_no_state():
    def forward(m, x):
        if m.cache is None:
            m.cache = torch.arange(4.0)
        return m.a(x) + m.cache

    model = Net(forward, cache=None)
    check(model)


def test_plain_tensor_attributes_follow_to():
    back = check(Net(lambda m, x: m.a(x) + m.offset, offset=torch.randn(4)))
    assert list(back.buffers()) == []
    assert back.double().offset.dtype == torch.float64


def test_a_train_override_is_kept():
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[1].eval()
            return self

    back = check(Frozen(nn.Linear(4, 4), nn.BatchNorm1d(5), nn.Dropout()), [(2, 5, 4)])
    assert [module.training for module in back.train()] == [True, False, True]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.spectral_norm,
        lambda layer: (layer.register_forward_hook(lambda m, x, y: y * 2), layer)[1],
        lambda layer: (layer.register_forward_pre_hook(lambda m, x: x[0] + 1), layer)[1],
    ],
)
def test_reparametrised_and_hooked_layers(wrap):
    check(nn.Sequential(wrap(nn.Linear(4, 3)), nn.ReLU()))


def test_a_hook_that_only_watches_leaves_a_stock_layer():
    model = nn.Sequential(nn.Linear(4, 3))
    model[0].register_forward_hook(lambda m, x, y: print(y.mean()))
    assert type(check(model)[0]) is nn.Linear


def test_ties_views_formats_and_flags():
    model = Net(lambda m, x: m.b(m.a(x)), unused=nn.Conv2d(2, 3, 3).to(memory_format=torch.channels_last))
    model.b.weight = model.a.weight
    model.alias = model.a
    model.part = nn.Parameter(model.unused.bias.data[1:], requires_grad=False)
    back = check(model)
    assert back.alias is back.a
    assert back.b.weight is back.a.weight
    assert back.part.data_ptr() == back.unused.bias[1:].data_ptr()
    assert back.unused.weight.stride() == model.unused.weight.stride()


@pytest.mark.parametrize("name", ["class", "a b", 'say "hi"\n', "é", "__x", "0"])
def test_odd_names_stay_text(name):
    check(Net(lambda m, x: m.parts[name](x), parts=nn.ModuleDict({name: nn.Linear(4, 2)})))


def test_stock_transformer():
    class Translate(nn.Module):
        def __init__(self):
            super().__init__()
            self.core = nn.Transformer(4, 2, 2, 1, 8, batch_first=True)

        def forward(self, x):
            return self.core(x, x, tgt_mask=nn.Transformer.generate_square_subsequent_mask(x.shape[1]))

    assert type(check(Translate()).core) is nn.Transformer


def test_a_decoder_layer_keeps_the_activation_that_it_really_runs():
    layer = nn.TransformerDecoderLayer(4, 2, 8, activation=nn.SiLU(), batch_first=True)
    check(Net(lambda m, x: m.decoder(x, x), decoder=nn.TransformerDecoder(layer, 1)))


def test_a_cell_leaves_a_batch_of_one_dynamic():
    model = Net(lambda m, x: m.cell(x[:, 0], m.cell(x[:, 0])), cell=nn.RNNCell(4, 4))
    check(model, [(1, 5, 4), (3, 2, 4)])


def test_a_subclass_that_never_ran_keeps_its_settings_and_raises():
    class Scaled(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) * 2

    back = check(Net(lambda m, x: m.a(x), unused=Scaled(9, 4, padding_idx=0)))
    assert (back.unused.num_embeddings, back.unused.padding_idx) == (9, 0)
    with pytest.raises(roundtrip.RoundtripError, match="was not saved"):
        back.unused(torch.ones(2).long())


def test_branches_that_matter_only_together_are_kept():
    def forward(m, x):
        many, long = x.shape[0] > 1, x.shape[1] > 1
        return m.a(x) if many or long else m.b(x)

    check(Net(forward))


def asserts_on_values(m, x):
    assert not x.isnan().any(), f"there is a NaN in {x}"
    assert (x < 100).all() and x.min().item() > -100
    if x.max() > 50:
        print("large")
    if x.isinf().any():
        raise ValueError("infinite")
    return m.a(x)


@pytest.mark.parametrize(
    "forward",
    [
        asserts_on_values,
        lambda m, x: torch.distributions.Normal(m.a(x), x.exp()).log_prob(x),
        lambda m, x: m.a(x) + torch.autograd.Variable(torch.ones(x.size(0), 1, 4)),
        lambda m, x: m.a(x) / np.sqrt(x.size(1)),
    ],
)
def test_assertions_and_older_idioms(forward):
    check(Net(forward))


def test_tests_of_type_hold_while_sizes_are_kept_dynamic():
    def forward(m, x):
        scale = 2 if type(m.a.in_features) is int and issubclass(bool, int) else 3
        return m.a(x)[:, : int(x.shape[1] / 2) + 1] * scale * len(x) + torch.ones(4, dtype=float)

    check(Net(forward))


def test_a_helper_object_is_left_as_it_was():
    def forward(m, x):
        if m.cache.table is None:
            m.cache.table = torch.arange(4.0)
        return m.a(x) + m.cache.table

    model = Net(forward)
    model.cache = types.SimpleNamespace(table=None)
    back, x = roundtrip.load(roundtrip.to_onnx(model, torch.ones(2, 4))), torch.randn(3, 4)
    assert model.cache.table is None
    assert torch.equal(back(x), model(x))
