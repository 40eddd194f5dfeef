"""Library models keep the methods that they are used through."""

import pytest
import torch
import transformers

import roundtrip
from tests.models.zoo import perturbed

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:axis . of .* is fixed")]


def test_clip_keeps_both_towers():
    tower = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(
        text_config=tower | {"vocab_size": 99, "bos_token_id": 0, "eos_token_id": 2},
        vision_config=tower | {"image_size": 8, "patch_size": 4},
        projection_dim=8,
    )
    model = perturbed(transformers.CLIPModel(config)).eval()
    ids, pixels = torch.randint(99, (2, 5)), torch.randn(2, 3, 8, 8)
    methods = {"get_text_features": ids, "get_image_features": pixels}
    proto = roundtrip.to_onnx(model, {"input_ids": ids, "pixel_values": pixels}, methods=methods)
    back = roundtrip.load(proto)
    others = torch.randint(99, (3, 7)), torch.randn(4, 3, 8, 8)
    for name, x in zip(methods, others):
        torch.testing.assert_close(
            getattr(back, name)(x).pooler_output, getattr(model, name)(x).pooler_output
        )
    assert roundtrip.compare(model, back) == []
    assert roundtrip.to_onnx(back).SerializeToString() == proto.SerializeToString()


def test_a_vae_keeps_both_halves():
    diffusers = pytest.importorskip("diffusers")
    model = perturbed(diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)).eval()
    x, z = torch.randn(2, 3, 8, 8), torch.randn(2, 4, 8, 8)
    proto = roundtrip.to_onnx(model, x, methods={"encode": x, "decode": z})
    back, x, z = roundtrip.load(proto), torch.randn(2, 3, 12, 6), torch.randn(2, 4, 6, 10)
    assert torch.equal(back.encode(x).latent_dist.mean, model.encode(x).latent_dist.mean)
    assert torch.equal(back.decode(z).sample, model.decode(z).sample)
    assert roundtrip.to_onnx(back).SerializeToString() == proto.SerializeToString()
    decoder = roundtrip.load(roundtrip.to_onnx(model.decode, z))
    assert torch.equal(decoder(z).sample, model.decode(z).sample)
    assert [name for name, _ in decoder.named_children()] == ["decoder", "post_quant_conv"]
