"""A save, a refusal, a dry run or an interrupt leaves the model, the RNGs and libraries as they were."""

import functools
import gc
import random
import subprocess
import sys

import einops
import loralib
import pytest
import torch
import torch.utils.checkpoint
from einops.layers.torch import Rearrange
from torch import nn

import roundtrip
from roundtrip import edit
from roundtrip.errors import ExportError
from tests.harness.surroundings import interrupted, left_alone
from tests.saving.test_code import Net, check


def lora():
    model = nn.Sequential(
        loralib.Linear(4, 6, r=2), nn.Tanh(), loralib.MergedLinear(6, 4, 2, enable_lora=[True, False])
    )
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(weight)
    return model


class Averaged(nn.Module):
    """It swaps in the moving average of its weights for eval mode, and freezes its norm for training."""

    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)
        self.register_buffer("average", torch.randn(4, 4))

    def train(self, mode=True):
        if mode != self.training:
            self.swap()
        self.norm.requires_grad_(not mode)
        return super().train(mode)

    def swap(self):
        held = self.layer.weight.data.clone()
        self.layer.weight.data.copy_(self.average)
        self.average.copy_(held)

    def forward(self, x):
        return self.norm(self.layer(x))


class BackedUp(Averaged):
    def swap(self):
        if self.training:
            self.backup = self.layer.weight.data.clone()
        self.layer.weight.data = (self.average if self.training else self.backup).clone()


def refused(model, x):
    with pytest.raises(ExportError, match="opset"):
        roundtrip.to_onnx(model, x, opset=3, training=False)


USES = {
    "save": lambda model, x: roundtrip.to_onnx(model, x, training=False),
    "refusal": refused,
    "dry run": lambda model, x: edit.freeze(model, up_to="", example=x, dry_run=True),
    "verify": lambda model, x: (
        roundtrip.verify(model, roundtrip.to_onnx(model, x, training=False), x).ok or 1 / 0
    ),
    "trace": lambda model, x: roundtrip.trace(model, [x]),
    "summary": roundtrip.summary,
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("make", [lora, Averaged, BackedUp])
@pytest.mark.parametrize("use", USES)
def test_a_train_that_moves_weights_leaves_them(use, make, training):
    model, x = make().train(training), torch.randn(3, 4)
    with left_alone(model):
        USES[use](model, x)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("make", [lora, Averaged])
def test_what_train_does_to_weights_comes_back(make, training):
    model, x = make().train(training), torch.randn(3, 4)
    proto = roundtrip.to_onnx(model, x)
    back = roundtrip.load(proto)
    for mode in (False, True, True, False):
        outputs = [side.train(mode)(x) for side in (model, back)]
        torch.testing.assert_close(
            [outputs[0], model.state_dict()], [outputs[1], back.state_dict()], rtol=0, atol=0
        )
        for side, output in zip((model, back), outputs):
            side.zero_grad()
            output.sin().sum().backward()
            torch.optim.SGD(side.parameters(), 0.1).step()
    assert roundtrip.compare(model, back) == []


def test_a_lora_model_can_be_edited_and_saves_to_the_same_bytes():
    proto = roundtrip.to_onnx(lora().eval(), x := torch.randn(3, 4))
    back = roundtrip.load(proto)
    assert roundtrip.to_onnx(back) == proto
    edit.drop(back, "1")
    torch.testing.assert_close(back.train()(x), back.eval()(x))


def test_a_backup_in_a_plain_attribute_is_refused_for_training():
    with pytest.raises(ExportError, match=r"(?s)its `train` sets weights from.*training=False"):
        roundtrip.to_onnx(BackedUp().eval(), torch.randn(3, 4))


def heads(m, x):
    x = einops.rearrange(m.a(x), "b n (h d) -> b h n d", h=2)
    x = x + einops.repeat(einops.reduce(x, "b h n d -> b h d", "mean"), "b h d -> b h n d", n=x.shape[2])
    return m.back(x)


def test_einops_keeps_its_axes_dynamic_and_its_caches_sound():
    model = Net(heads, back=Rearrange("b h n d -> (b n) (h d)"))
    for _ in ("cold", "warm"):
        check(model)


def test_einops_in_a_process_that_has_never_called_it():
    code = """if True:
        import einops, torch, roundtrip
        split = lambda x: einops.rearrange(x, "b n (h d) -> b h n d", h=2)
        back = roundtrip.load(roundtrip.to_onnx(split, torch.randn(2, 3, 4)))
        for x in torch.randn(2, 3, 4), torch.randn(1, 5, 8):
            assert torch.equal(back(x), split(x))
    """
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", code], check=True)


TABLES, SEEN, CALLS = {}, [], 0


@functools.lru_cache
def positions(width):
    return torch.arange(width) / 2


def uses_globals(m, x):
    global CALLS
    CALLS += 1
    SEEN.append(x.detach())
    if "scale" not in TABLES:
        TABLES["scale"] = torch.ones(4).cumsum(0)
    return m.a(x) * TABLES["scale"] + positions(x.shape[-1])


def test_globals_and_caches_keep_no_proxies():
    model = Net(uses_globals)
    back = roundtrip.load(roundtrip.to_onnx(model, x := torch.randn(2, 4)))
    assert (TABLES, SEEN, CALLS, positions.cache_info().currsize) == ({}, [], 0, 0)
    assert torch.equal(back(x), model(x))


def test_proxies_that_escape_all_the_same_act_as_plain_values():
    class Box:
        __slots__ = ("size", "table")

    def forward(m, x):
        m.box.size, m.box.table = x.shape[0], torch.arange(4)
        return m.a(x)

    roundtrip.to_onnx(model := Net(forward, box=Box()), torch.ones(3, 4), check=False)
    assert (model.box.size + 1, {3: "found"}[model.box.size], f"{model.box.size:02}") == (4, "found", "03")
    assert torch.equal(model.box.table * 2, torch.arange(4) * 2)


def test_a_backward_pass_that_is_waiting_still_runs():
    def forward(m, x):
        m.a.weight.data.mul_(0.5)
        with torch.no_grad():
            m.b.weight.clamp_(-0.1, 0.1)
        return m.norm(m.b(m.a(x)))

    model, x = Net(forward, norm=nn.BatchNorm1d(4)), torch.randn(3, 4)
    loss = model(x).square().sum()
    with left_alone(model):
        roundtrip.to_onnx(model, x)
    loss.backward()


def busy(m, x):
    m.seen.append(x)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        scale = x.abs().sort(-1).values.mean() / int(len(x) ** 0.5)
    return torch.utils.checkpoint.checkpoint(m.block, m.a(x), use_reentrant=False) * scale


def test_a_checkpointed_model_leaves_the_callers_hooks_on():
    model, packed = Net(busy, block=nn.Sequential(nn.BatchNorm1d(4), lora()), seen=[]), []
    with torch.autograd.graph.saved_tensors_hooks(packed.append, lambda nothing: nothing):
        roundtrip.to_onnx(model, torch.randn(3, 4))
        gc.collect()
        packed.clear()
        torch.ones(1, requires_grad=True).exp()
    assert len(packed) == 1


def test_an_interrupt_at_any_moment_leaves_everything_as_it_was():
    block = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), lora())
    model, x = Net(busy, block=block, seen=[]), torch.randn(3, 4)
    expected = roundtrip.to_onnx(model, x)
    total = interrupted(lambda: roundtrip.to_onnx(model, x), None)
    for moment in random.Random(0).sample(range(total), 60):
        with left_alone(model):
            interrupted(lambda: roundtrip.to_onnx(model, x), moment)
    assert roundtrip.to_onnx(model, x) == expected


def test_an_interrupt_while_torch_has_set_a_mode_aside_does_not_put_it_back_later():
    def is_setting_aside(frame):
        return frame.f_code.co_name == "__exit__" and frame.f_back.f_code.co_name == "handle_torch_function"

    model, x = Net(lambda m, x: nn.functional.relu(m.a(x))), torch.randn(3, 4)
    total = interrupted(lambda: roundtrip.to_onnx(model, x), None, is_setting_aside)
    assert total > 10
    for moment in range(0, total, 3):
        with left_alone(model):
            interrupted(lambda: roundtrip.to_onnx(model, x), moment, is_setting_aside)


def test_a_dispatch_mode_that_an_interrupt_left_behind_is_not_freed_while_torch_pops_it():
    # torch 2.9 would use the mode after freeing it, so a failure may take its process down.
    program = """
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from roundtrip.tracer.undo import undoes

freed = []

class Mode(TorchDispatchMode):
    def __del__(self):
        freed.append(torch._C._len_torch_dispatch_stack())

@undoes
def enter():
    Mode().__enter__()
    raise KeyboardInterrupt

for _ in range(20):
    try:
        enter()
    except KeyboardInterrupt:
        pass
print(freed == [0] * 20)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, "True\n")


def test_a_wrapped_generate_is_refused():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        n_layer=1, n_head=2, n_embd=8, vocab_size=20, bos_token_id=1, eos_token_id=1
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    with left_alone(model), pytest.raises(ExportError, match="tensor's values") as refusal:
        roundtrip.to_onnx(lambda ids: model.generate(ids, max_new_tokens=4), torch.full((1, 3), 5))
    assert "u0" not in str(refusal.value)
