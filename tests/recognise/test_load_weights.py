"""`load_weights`."""

import copy

import onnx
import pytest
import torch
from torch import nn

import roundtrip
from tests.real_files import FILES
from tests.recognise.decoders import decoder_file, language_model, merged
from tests.recognise.judging import exported, perturbed, run_onnxruntime, without_names


class Attention(nn.Module):
    """With three layers of one shape on one input, run in a given order."""

    def __init__(self, order):
        super().__init__()
        self.order = order
        self.layers = nn.ModuleDict({name: nn.Linear(6, 6) for name in "qkvo"})

    def forward(self, x):
        done = {name: self.layers[name](x) for name in self.order}
        return self.layers.o((done["q"] @ done["k"].transpose(1, 2)).softmax(-1) @ done["v"])


class ByHand(nn.Module):
    """A LayerNorm and a square Linear, with the weight the other way round."""

    def __init__(self):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.ones(1, 6)), nn.Parameter(torch.zeros(6))
        self.w, self.b = nn.Parameter(torch.zeros(6, 6)), nn.Parameter(torch.zeros(6))

    def forward(self, x):
        x = (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()
        return (x * self.gain + self.shift) @ self.w + self.b


def convolutional():
    first = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.BatchNorm2d(4)
    return nn.Sequential(
        *first, nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4, affine=False), nn.Flatten(), nn.Linear(16, 2)
    )


def weight_normed():
    normed = nn.utils.parametrizations.weight_norm
    first, second = normed(nn.Conv1d(3, 3, 2, bias=False)), normed(nn.Conv1d(3, 3, 2), dim=2)
    return nn.Sequential(first, nn.Tanh(), second, normed(nn.Linear(4, 4), dim=None))


PAIRS = {
    "weight norm": (weight_normed, weight_normed, (2, 3, 6)),
    "folded norms": (convolutional, convolutional, (2, 3, 6, 6)),
    "another order": (lambda: Attention("qkv"), lambda: Attention("vkq"), (2, 5, 6)),
    "another spelling": (lambda: nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 6)), ByHand, (2, 5, 6)),
    "transformer": (lambda: nn.Sequential(nn.TransformerEncoderLayer(6, 2, 6)),) * 2 + ((2, 5, 6),),
    "recurrent": (lambda: nn.GRU(6, 3, bidirectional=True),) * 2 + ((2, 5, 6),),
}


@pytest.mark.parametrize("writer", [lambda *given: without_names(exported(*given)), roundtrip.to_onnx])
@pytest.mark.parametrize("pair", PAIRS)
def test_outputs_agree_on_other_inputs(pair, writer):
    make_original, make_own, shape = PAIRS[pair]
    original, own, x = perturbed(make_original()), make_own(), torch.randn(shape)
    parameters = list(own.parameters())
    assert roundtrip.load_weights(own, writer(original, x), x) == []
    assert own.training and all(a is b for a, b in zip(parameters, own.parameters()))
    other = torch.randn(shape)
    torch.testing.assert_close(own.eval()(other), original(other))


def test_layers_that_the_file_left_out_are_reported():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.unread, self.fc = nn.Linear(3, 5, bias=False), nn.Linear(3, 2)

        def forward(self, x):
            return (self.unread(x), self.fc(x))[1]

    original, own, x = Model(), Model(), torch.randn(4, 3)
    assert roundtrip.load_weights(own, exported(original, x), {"x": x}) == ["unread.weight"]
    assert torch.equal(own.fc.weight, original.fc.weight)


@pytest.mark.parametrize(
    ("at", "layer", "reason"),
    [
        (2, nn.Tanh(), "`4.weight`|`3.running_mean`"),
        (7, nn.Linear(16, 3), "`7.weight`"),
        (8, nn.Tanh(), "outputs differ"),
    ],
)
def test_a_model_that_does_not_fit_is_left_as_it_was(at, layer, reason):
    x = torch.randn(2, 3, 6, 6)
    layers = [*convolutional(), nn.Identity()]
    own = nn.Sequential(*layers[:at], layer, *layers[at + 1 :])
    before = copy.deepcopy(own.state_dict())
    with pytest.raises(roundtrip.RoundtripError, match=reason):
        roundtrip.load_weights(own, exported(perturbed(convolutional()), x), x)
    torch.testing.assert_close(own.state_dict(), before, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("batch", [1, 3])
def test_a_vit_takes_the_weights_of_a_file_with_a_fixed_batch(batch):
    timm = pytest.importorskip("timm")

    def make():
        sizes = {"img_size": 32, "embed_dim": 16, "depth": 2, "num_heads": 2}
        return timm.create_model("deit_tiny_distilled_patch16_224", **sizes)

    original, own, x = perturbed(make()), make(), torch.randn(batch, 3, 32, 32)
    assert roundtrip.load_weights(own, exported(original, x, dynamo=True), x) == []
    torch.testing.assert_close(own.state_dict(), original.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_language_model_takes_the_weights_of_a_decoder_with_a_cache(kind):
    original, ids = perturbed(language_model(kind)), torch.randint(1, 50, (2, 5))
    with_cache = {"input_ids": ids, "cache": original(ids[:, :3]).cache}
    with torch.no_grad():
        ours = roundtrip.to_onnx(original, {"input_ids": ids, "cache": original(ids[:, :3]).cache})
    later = decoder_file(original)
    greedy = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    for file in (later, merged(decoder_file(original, with_past=False), later), ours):
        for example in (ids, with_cache):
            own = language_model(kind)
            assert roundtrip.load_weights(own, file, example) == []
            torch.testing.assert_close(own.state_dict(), original.state_dict(), rtol=0, atol=0)
            assert own.generate(ids, **greedy).equal(original.generate(ids, **greedy))
    assert with_cache["cache"].get_seq_length() == 3


@pytest.mark.slow
def test_an_encoder_decoder_takes_the_weights_of_its_decoders_file():
    from transformers import T5Config, T5ForConditionalGeneration
    from transformers.modeling_outputs import BaseModelOutput

    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            config = T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2)
            self.model = T5ForConditionalGeneration(config).eval()

        def forward(self, ids, states):
            return self.model(decoder_input_ids=ids, encoder_outputs=BaseModelOutput(states)).logits

    original, own, ids, states = (
        perturbed(Decoder()),
        Decoder(),
        torch.randint(50, (2, 4)),
        torch.randn(2, 6, 16),
    )
    file = exported(original, ids, states, input_names=["input_ids", "encoder_hidden_states"])
    example = {"encoder_outputs": BaseModelOutput(states), "decoder_input_ids": ids}
    assert {name.split(".")[0] for name in roundtrip.load_weights(own.model, file, example)} == {"encoder"}
    torch.testing.assert_close(own(ids.flip(1), states), original(ids.flip(1), states))


def assert_takes_the_weights(own, name, run):
    path, first, second = FILES[name].path(), FILES[name].inputs(0), FILES[name].inputs(1)
    assert roundtrip.load_weights(own, path, first) == []
    [expected] = run_onnxruntime(onnx.load(path), {key: item.numpy() for key, item in second.items()})
    with torch.no_grad():
        torch.testing.assert_close(
            run(own.eval(), second), torch.from_numpy(expected), rtol=0, atol=1e-4 * abs(expected).max()
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"), [("resnet50", "resnet50"), ("resnet18", "resnet18"), ("vit", "vit_b_16")]
)
def test_torchvisions_classes_take_their_files_weights(name, kind):
    from torchvision.models import get_model

    assert_takes_the_weights(get_model(kind), name, lambda model, inputs: model(**inputs))


@pytest.mark.download
def test_bert_takes_minilms_weights():
    from transformers import BertConfig, BertModel

    config = BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    own = BertModel(config, add_pooling_layer=False)
    assert_takes_the_weights(own, "minilm", lambda model, inputs: model(**inputs).last_hidden_state)


class Heads(nn.Module):
    """Runs two alike layers on one input in a given order, and then joins their results."""

    def __init__(self, order, join):
        super().__init__()
        self.order, self.join = order, join
        self.layers = nn.ModuleDict({name: nn.Linear(6, 6) for name in "abc"})

    def forward(self, x):
        return self.join(self.layers.c, **{name: self.layers[name](x) for name in self.order})


def test_heads_with_no_names_are_told_by_the_order_of_the_outputs():
    original, own = (Heads(order, lambda c, a, b: (a, b)) for order in ("ab", "ba"))
    roundtrip.load_weights(own, without_names(exported(original, x := torch.randn(3, 6))), x)
    torch.testing.assert_close(own(x), original(x))


def test_heads_with_names_may_be_returned_in_another_order():
    original, own = Heads("ab", lambda c, a, b: (a, b)), Heads("ba", lambda c, a, b: (b, a))
    roundtrip.load_weights(own, exported(original, x := torch.randn(3, 6)), x)
    torch.testing.assert_close(own(x)[::-1], original(x))


def test_a_label_that_is_right_by_chance_proves_nothing():
    original, own = (Heads(order, lambda c, a, b: c(a.sigmoid() * b).argmax(-1)) for order in ("ab", "ba"))
    original.layers.c.bias.data[0] = 99
    assert roundtrip.load_weights(own, without_names(exported(original, x := torch.randn(3, 6))), x) == []
    torch.testing.assert_close(own.state_dict(), original.state_dict())


class Tables(nn.Module):
    def __init__(self, order):
        super().__init__()
        self.order = order
        self.kinds, self.places = nn.Embedding(2, 4), nn.Embedding(9, 4)
        self.register_buffer("positions", torch.arange(9)[None])
        self.register_buffer("zeros", torch.zeros(1, 9, dtype=torch.int64))

    def forward(self, x):
        rows = {name: getattr(self, name)[:, : x.size(1)] for name in ("positions", "zeros")[:: self.order]}
        return x + self.places(rows["positions"]) + self.kinds(rows["zeros"])


@pytest.mark.parametrize("computed", [True, False])
def test_tables_of_indices_of_one_shape_are_told_apart(computed):
    original, own, x = Tables(1), Tables(-1), torch.randn(2, 5, 4)
    own.positions *= computed
    own.zeros += not computed
    file = without_names(exported(original, x, input_names=["x"], dynamic_axes={"x": {1: "length"}}))
    roundtrip.load_weights(own, file, x)
    torch.testing.assert_close(own.state_dict(), original.state_dict())
