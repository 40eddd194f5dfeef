"""Code that a trace alone gets wrong comes back right, or is refused with its line."""

import pkgutil
import warnings

import onnxruntime
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import roundtrip
from roundtrip.errors import CallError, ExportError
from roundtrip.testing import assert_roundtrip
from roundtrip.tracer.check import CheckFailed
from tests.devices.pretend import pretend_device
from tests.saving.hard_models import HARD
from tests.saving.test_code import Net, check

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested tensors|inputs have requires_grad)")

KEPT = [name for name, hard in HARD.items() if not hard.refusal]


def saved(hard, **options):
    model, x = hard.make(), torch.randn(hard.shape)
    with warnings.catch_warnings(record=True, action="always") as caught:
        proto = roundtrip.to_onnx(model, x, **options)
    news = "".join(
        str(warning.message) for warning in caught if warning.category is roundtrip.RoundtripWarning
    )
    assert hard.warning in news if hard.warning else not news
    return model, proto


def allowed_shapes(proto, example):
    dims = proto.graph.input[0].type.tensor_type.shape.dim
    others = [example, (1, 1, 4), (3, 7, 4), (1, 3, 4), (4, 2, 4)]
    return dict.fromkeys(tuple(dim.dim_value or size for dim, size in zip(dims, other)) for other in others)


def result(model, x, training, grad):
    torch.manual_seed(1)
    model.zero_grad()
    with torch.set_grad_enabled(grad):
        output = model.train(training)(x)
    if training and grad:
        output.sin().sum().backward()
    return output, [weight.grad for weight in model.parameters()]


@pytest.mark.parametrize("name", KEPT)
def test_the_tracer_alone_gets_it_right(name):
    model, proto = saved(HARD[name], check=False)
    back, runtime = roundtrip.load(proto), onnxruntime.InferenceSession(proto.SerializeToString())
    assert roundtrip.to_onnx(back) == proto
    assert [m.training for m in back.modules()] == [m.training for m in model.eval().modules()]
    for shape in allowed_shapes(proto, HARD[name].shape):
        x = torch.randn(shape)
        if "stays on" not in name:
            (found,) = runtime.run(None, {runtime.get_inputs()[0].name: x.numpy()})
            torch.testing.assert_close(torch.tensor(found), result(model, x, False, False)[0])
        for mode in [(False, False), (False, True), (True, True), (True, False)]:
            torch.testing.assert_close(result(back, x, *mode), result(model, x, *mode), rtol=0, atol=0)
    # What was cached from the weights has to follow them.
    for weight in (*model.parameters(), *back.parameters()):
        weight.data.mul_(2)
    torch.testing.assert_close(result(back, x, False, False), result(model, x, False, False), rtol=0, atol=0)


@pytest.mark.parametrize("name", KEPT)
def test_the_check_passes_it(name):
    saved(HARD[name])


@pytest.mark.parametrize("name", sorted(HARD.keys() - KEPT))
def test_it_is_refused_with_its_line(name):
    with pytest.raises(ExportError, match=rf"(?s){HARD[name].refusal}.*hard_models.py:\d+\n") as refusal:
        saved(HARD[name], check=False)
    if "training=False" in str(refusal.value):
        saved(HARD[name], training=False)


def undo_the_fix(hard, monkeypatch):
    target, change = hard.undo
    # pytest would resolve `roundtrip.tracer.capture` to the function, not the module.
    owner, _, name = target.rpartition(".")
    monkeypatch.setattr(pkgutil.resolve_name(owner), name, change(pkgutil.resolve_name(target)))


@pytest.mark.parametrize("name", [name for name, hard in HARD.items() if hard.undo])
def test_without_the_tracers_fix_the_check_refuses_it(name, monkeypatch):
    undo_the_fix(HARD[name], monkeypatch)
    model, x = HARD[name].make(), torch.randn(HARD[name].shape)
    with warnings.catch_warnings(action="ignore"):
        roundtrip.to_onnx(model, x, check=False)
        with pytest.raises(CheckFailed):
            roundtrip.to_onnx(model, x)


def test_the_check_names_the_first_call_that_differs():
    model = Net(lambda m, x: m.a(x).relu() * (2 if x.__class__ is torch.Tensor else 3) + 1)
    message = (
        r"(?s)is `mul\(tensor, 2\)`, where the saved model makes `mul\(tensor, 3\)`.*test_hard_models.py:\d+"
    )
    with pytest.raises(ExportError, match=message):
        roundtrip.to_onnx(model, torch.randn(2, 4))


def test_a_difference_in_train_mode_leaves_eval_mode_to_be_saved():
    model = Net(lambda m, x: m.a(x) * (2 if m.training and x.__class__ is torch.Tensor else 3))
    with pytest.raises(ExportError, match="training=False"):
        roundtrip.to_onnx(model, torch.randn(2, 4))
    back = roundtrip.load(roundtrip.to_onnx(model, x := torch.randn(2, 4), training=False))
    assert torch.equal(back(x), model.eval()(x))
    with pytest.raises(CallError, match="train mode"):
        back.train()(x)


def test_another_path_with_the_same_numbers_passes():
    model = Net(lambda m, x: m.wide(x) * 2 if x.__class__ is torch.Tensor else m.wide(x) + m.wide(x))
    model.wide = nn.Linear(4, 8192)
    check(model)


def test_a_large_layer_is_computed_where_the_model_reads_its_values():
    def forward(m, x):
        y = m.wide(x)
        assert y.abs().max() < 100 and (y != 0).all()
        return y

    check(Net(forward, wide=nn.Linear(4, 8192)))


def test_a_difference_after_a_large_layer_is_found():
    def forward(m, x):
        y = m.wide(x)
        return y if x.__class__ is torch.Tensor else torch.cat([y[:, 1:], y[:, :1]], 1)

    with pytest.raises(CheckFailed):
        roundtrip.to_onnx(Net(forward, wide=nn.Linear(4, 8192)), torch.randn(2, 4))


def test_an_example_that_the_model_fails_on_is_refused():
    model = Net(lambda m, x: m.a(x).transpose(0, 1).view(-1))
    with pytest.raises(ExportError, match=r"(?s)fails on the example.*check=False"):
        roundtrip.to_onnx(model, torch.randn(2, 5, 4))


def test_an_example_of_meaningless_ids_is_replaced():
    roundtrip.to_onnx(nn.Embedding(5, 2), torch.full((2, 3), 99))


def accumulates(m, x):
    m.total += x.mean(0)
    m.calls = m.calls + 1
    return m.total / m.calls


def test_a_buffer_that_eval_mode_writes_is_an_input_and_an_output():
    model, x = Net(accumulates), torch.randn(3, 4)
    model.register_buffer("total", torch.randn(4))
    model.register_buffer("calls", torch.tensor(1))
    proto = roundtrip.to_onnx(model, x)
    back, runtime = assert_roundtrip(model, x), onnxruntime.InferenceSession(proto.SerializeToString())
    assert roundtrip.verify(model, proto, x)
    assert [output.name for output in proto.graph.output] == ["output", "next.total", "next.calls"]
    state = {}
    for _ in range(3):
        found, *values = runtime.run(None, {"x": x.numpy(), **state})
        state = dict(zip(["total", "calls"], values))
        torch.testing.assert_close([torch.tensor(found), back(x)], [model(x)] * 2)


def test_a_buffer_that_grows_is_refused():
    def forward(m, x):
        m.seen = torch.cat([m.seen, x])
        return m.seen.mean(0)

    model = Net(forward)
    model.register_buffer("seen", torch.zeros(1, 4))
    with pytest.raises(ExportError, match="reads the buffer `seen`, and gives it another shape"):
        roundtrip.to_onnx(model, torch.randn(3, 4))


def test_a_counter_and_a_timer_that_only_log_are_no_state():
    def forward(m, x):
        m.calls += 1
        if m.calls % 100 == 0:
            print(f"{m.calls} calls, the last on {x.shape[0]} rows")
        return m.a(x)

    model = Net(forward, calls=0)
    check(model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_still_recomputes_and_follows_the_list(reentrant):
    def forward(m, x):
        x = m.a(x)
        for block in m.blocks:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3))
    back, calls = check(Net(forward, blocks=blocks)), []
    del back.blocks[1]
    back.blocks[0].register_forward_pre_hook(lambda *_: calls.append(1))
    back.train()(torch.randn(2, 5, 4)).sum().backward()
    assert len(calls) == 2


def test_an_assertion_on_values_comes_back():
    def forward(m, x):
        assert (x < 100).all()
        if x.isnan().any():
            raise ValueError("NaN")
        assert not torch.equal(x, x * 0)
        return m.a(x)

    back = check(Net(forward))
    for value in (200, torch.nan, 0):
        with pytest.raises(CallError):
            back(torch.full((2, 5, 4), float(value)))


def test_an_error_that_depends_on_values_cannot_be_caught():
    def forward(m, x):
        try:
            return m.table(x)
        except IndexError:
            return m.table(x * 0)

    def direct(m, x):
        try:
            return m.table.weight[x]
        except IndexError:
            return m.table.weight[x * 0]

    for function in (forward, direct):
        with pytest.raises(ExportError, match="catches an error"):
            roundtrip.to_onnx(Net(function, table=nn.Embedding(5, 2)), torch.ones(2, 3).long())


def test_a_squeeze_that_nothing_depends_on_leaves_the_batch_dynamic():
    check(Net(lambda m, x: m.b(m.a(x).mean(1, keepdim=True).squeeze()).softmax(-1)))


def test_a_view_of_a_folded_constant():
    grid = lambda: torch.arange(16.0).view(2, 2, 2, 2).permute(0, 2, 1, 3).contiguous().view(-1, 4)  # noqa: E731
    check(Net(lambda m, x: m.a(x) @ grid()))


def test_weight_norm_under_a_custom_parent():
    with warnings.catch_warnings(action="ignore"):
        check(Net(lambda m, x: m.normed(m.normed(x)), normed=nn.utils.weight_norm(nn.Linear(4, 4))))


def test_a_patch_of_torchs_own_class_is_kept(monkeypatch):
    model, x = nn.Sequential(nn.Linear(4, 2)), torch.randn(3, 4)
    with monkeypatch.context() as patch:
        patch.setattr(nn.Linear, "forward", lambda self, x: x @ self.weight.T.sign())
        proto, expected = roundtrip.to_onnx(model, x), model(x)
    assert torch.equal(roundtrip.load(proto)(x), expected)


def test_a_branch_on_the_device_keeps_the_models_own_side(monkeypatch):
    def forward(m, x):
        y = m.a(x) + torch.ones(4, device="lazy") if x.device.type == "lazy" and not x.is_cpu else m.b(x)
        return y + torch.ones(4).to("lazy")

    monkeypatch.setattr("roundtrip.tracer.traced_model._why_unsupported", lambda *_: None)
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    model, x = Net(forward), torch.randn(3, 4)
    expected = model.a(x).detach() + 1 + 1
    with pretend_device() as device:
        proto = roundtrip.to_onnx(model.to(device), x.to(device))
    assert torch.equal(roundtrip.load(proto)(x), expected)


@pytest.mark.cuda
def test_autocast_and_branches_on_a_gpu():
    def forward(m, x):
        with torch.autocast("cuda", torch.bfloat16):
            return m.a(x) if x.is_cuda else m.b(x)

    model, x = Net(forward).cuda(), torch.randn(3, 4, device="cuda")
    back = roundtrip.load(roundtrip.to_onnx(model, x), device="cuda")
    assert torch.equal(back(x), model(x))
    assert back.cpu()(x.cpu()).dtype == torch.bfloat16


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize("enabled", [True, False])
def test_autocast_for_another_device_stays_with_that_device(enabled, tmp_path):
    def forward(m, x):
        with torch.autocast("cuda", torch.float16, enabled=enabled):
            return m.a(x)

    model, x = Net(forward), torch.randn(2, 5, 4)
    back = check(model)
    with torch.autocast("cpu"):
        assert torch.equal(back(x), model(x))
    spelt = 'torch.autocast("cuda", torch.float16)' if enabled else 'torch.autocast("cuda", enabled=False)'
    assert spelt in roundtrip.to_source(back, tmp_path).read_text()


@pytest.mark.parametrize("name", ["feature hook", "size as a key"])
def test_verify_finds_what_the_example_hides(name, monkeypatch):
    hard = HARD[name]
    model, x = hard.make(), torch.randn(hard.shape)
    model(x)
    with monkeypatch.context() as patch:
        undo_the_fix(hard, patch)
        proto = roundtrip.to_onnx(model, x, check=False, training=False)
    report = roundtrip.verify(model, proto, x)
    assert not report
    assert "agree on the example" in str(report)


def sets_its_childs_weight(m, x):
    m.u.data = nn.functional.normalize(m.raw.data @ m.u.data, dim=0)
    m.bare.weight = m.raw / m.u.dot(m.raw @ m.u)
    return m.bare.forward(m.a(x))


def test_spectral_norm_as_people_write_it():
    model = Net(
        sets_its_childs_weight, bare=nn.Linear(4, 4), raw=nn.Parameter(torch.eye(4) + torch.rand(4, 4))
    )
    model.u = nn.Parameter(torch.rand(4), requires_grad=False)
    del model.bare.weight
    check(Net(lambda m, x: m.body(x), body=nn.Sequential(model)))


def masks_by_a_buffer(m, x):
    m.a.weight.data *= m.mask
    return m.a(x)


@pytest.mark.parametrize(
    "forward",
    [
        masks_by_a_buffer,
        lambda m, x: torch.autograd.Variable(m.a(x), requires_grad=True) * m.b(x),
        lambda m, x: m.a(x) * int(x.abs().clamp(1, 1)[0, 0, 0]),
    ],
)
def test_older_idioms_pass_the_check(forward):
    model, x = Net(forward), torch.randn(2, 5, 4)
    model.register_buffer("mask", torch.ones(4, 4).tril())
    assert torch.equal(roundtrip.load(roundtrip.to_onnx(model, x))(x), model(x))
