"""Model families from torchvision, timm and transformers, with random weights and inputs at several sizes."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import nn


@dataclass
class Family:
    build: Callable[[], nn.Module]
    # Takes a batch size and 0 or 1, which picks the size of the other axes.
    inputs: Callable[[int, int], object]
    options: dict = field(default_factory=dict)

    def model(self):
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            return perturbed(self.build()).eval()


def perturbed(model):
    """Make all-equal weights differ, so that a swapped one shows."""
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.is_floating_point() and tensor.numel() and (tensor == tensor.flatten()[0]).all():
                tensor += torch.rand_like(tensor) * 0.05
    return model


def images(*sizes):
    return lambda batch, which: torch.randn(batch, 3, sizes[which], sizes[which])


def vision(name, sizes=(64, 96), **settings):
    def build():
        import torchvision

        return torchvision.models.get_model(name, **settings)

    return Family(build, images(*sizes))


def detection(name):
    # Few enough that each image fills its quota, however a box at the border is rounded.
    limits = {"detections_per_img": 5, "box_detections_per_img": 3, "rpn_post_nms_top_n_test": 12}
    sizes = {} if "ssd" in name else {"min_size": 96, "max_size": 128}
    plain = vision(name, weights_backbone=None, num_classes=3, **limits, **sizes)

    def inputs(batch, which):
        return (list(images(64, 96)(batch, which)),)

    return Family(
        lambda: with_distinct_scores(plain.build().eval(), inputs(2, 0)), inputs, {"training": False}
    )


def with_distinct_scores(model, inputs):
    """A fresh detector scores all boxes alike, and rounding would decide their order."""

    done = set()

    def normalise(layer, args, output):
        # A head runs once for each level.
        if layer not in done and output.numel() > 1 and (spread := output.std()) > 0:
            done.add(layer)
            layer.weight /= spread
            return output / spread

    weighted = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    with torch.no_grad(), ExitStack() as hooks:
        for layer in weighted:
            hooks.enter_context(layer.register_forward_hook(normalise))
            if layer.bias is not None:
                layer.bias.zero_()
        model(*inputs)
    return model


def video(name, frames, size):
    # Clips are large, so batches are one smaller.
    return Family(vision(name).build, lambda batch, which: torch.randn(batch - 1, 3, frames, size, size))


def timm(name, sizes=(64, 96), **settings):
    def build():
        import timm

        return timm.create_model(name, num_classes=10, **settings)

    return Family(build, images(*sizes))


def timm_at(name, size, **settings):
    return timm(name, (size, size), img_size=size, **settings)


def tokens(batch, which, decoder=False):
    ids = torch.randint(3, 90, (batch, (9, 14)[which]))
    mask = torch.ones_like(ids)
    mask[-1, -2:] = 0
    targets = {"decoder_input_ids": ids[:, : 4 + which]} if decoder else {}
    return {"input_ids": ids, "attention_mask": mask, **targets}


def token_pairs(batch, which):
    return tokens(batch, which, decoder=True)


def pixels(*sizes):
    return lambda batch, which: {"pixel_values": images(*sizes)(batch, which)}


def padded_pixels(batch, which):
    values = images(32, 48)(batch, which)
    mask = torch.ones_like(values[:, 0], dtype=torch.long)
    mask[-1, :, -10:] = 0
    return {"pixel_values": values, "pixel_mask": mask}


_SMALL = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_SMALL |= {"intermediate_size": 48, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SEQ2SEQ = {"decoder_layers": 2, "decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}


def hub(kind, inputs=tokens, options=None, small=_SMALL, **settings):
    def build():
        import transformers

        return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **small | settings))

    return Family(build, inputs, options or {})


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(99, 16, padding_idx=0)
        self.lstm = nn.LSTM(16, 24, num_layers=2, bidirectional=True, batch_first=True, dropout=0.2)
        self.tags = nn.Linear(48, 5)

    def forward(self, words):
        states, _ = self.lstm(self.embedding(words))
        return self.tags(states).log_softmax(-1)


def gpt2(**settings):
    import transformers

    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**settings))


FULL_SIZE = {
    "resnet18": vision("resnet18", (224, 160)),
    "resnet50": vision("resnet50", (224, 160)),
    "mobilenet_v3_large": vision("mobilenet_v3_large", (224, 160)),
    "vit_b_16": vision("vit_b_16", (224, 224)),
    "bert-base": hub("bert", small={}),
    "gpt2": Family(gpt2, tokens),
    "tagger": Family(Tagger, lambda batch, which: tokens(batch, which)["input_ids"]),
}

TORCHVISION = {
    **{
        name: vision(name)
        for name in [
            "convnext_tiny",
            "densenet121",
            "efficientnet_b0",
            "efficientnet_v2_s",
            "mnasnet0_5",
            "mobilenet_v2",
            "mobilenet_v3_small",
            "regnet_y_400mf",
            "resnet18",
            "resnext50_32x4d",
            "shufflenet_v2_x0_5",
            "squeezenet1_1",
            "swin_t",
            "swin_v2_t",
            "wide_resnet50_2",
        ]
    },
    "alexnet": vision("alexnet", (96, 224)),
    "vgg11_bn": vision("vgg11_bn"),
    "googlenet": vision("googlenet", init_weights=False),
    "inception_v3": vision("inception_v3", (299, 320), init_weights=False),
    "maxvit_t": vision("maxvit_t", (224, 224)),
    "vit_b_32": vision("vit_b_32", (64, 64), image_size=64),
    **{
        name: vision(name, weights_backbone=None)
        for name in ("fcn_resnet50", "deeplabv3_mobilenet_v3_large", "lraspp_mobilenet_v3_large")
    },
    **{
        name: detection(name)
        for name in [
            "fasterrcnn_mobilenet_v3_large_320_fpn",
            "fcos_resnet50_fpn",
            "keypointrcnn_resnet50_fpn",
            "maskrcnn_resnet50_fpn",
            "retinanet_resnet50_fpn",
            "ssd300_vgg16",
            "ssdlite320_mobilenet_v3_large",
        ]
    },
    "r2plus1d_18": video("r2plus1d_18", 4, 32),
    "s3d": video("s3d", 16, 224),
    "swin3d_t": video("swin3d_t", 4, 32),
    "mvit_v2_s": video("mvit_v2_s", 16, 224),
    "raft_small": Family(
        vision("raft_small").build, lambda n, which: (*(images(128, 160)(n, which) for _ in "ab"), 2)
    ),
}

TIMM = {
    **{
        name: timm(name)
        for name in [
            "convmixer_768_32",
            "convnext_atto",
            "convnextv2_atto",
            "cs3darknet_focus_s",
            "densenet121",
            "dla34",
            "dpn68",
            "ecaresnet26t",
            "edgenext_xx_small",
            "efficientnet_lite0",
            "ese_vovnet19b_dw",
            "fasternet_t0",
            "focalnet_tiny_srf",
            "gcresnext26ts",
            "ghostnet_050",
            "hardcorenas_a",
            "hgnetv2_b0",
            "inception_next_atto",
            "lcnet_035",
            "mambaout_femto",
            "mixnet_s",
            "mobilenetv4_conv_small_050",
            "mobileone_s0",
            "mobilevitv2_050",
            "nf_regnet_b0",
            "poolformer_s12",
            "pvt_v2_b0",
            "regnetx_002",
            "repghostnet_050",
            "repvgg_a0",
            "repvit_m0_9",
            "res2net50_48w_2s",
            "resnest14d",
            "resnet10t",
            "resnetv2_18",
            "rexnet_100",
            "selecsls42b",
            "skresnet18",
            "starnet_s050",
            "tf_efficientnet_b0",
            "legacy_xception",
            "xcit_nano_12_p16_224",
            "efficientvit_b0",
            "fastvit_t8",
            "rdnet_tiny",
        ]
    },
    **{
        name: timm_at(name, 64, depth=2)
        for name in [
            "beit_base_patch16_224",
            "deit_tiny_distilled_patch16_224",
            "eva02_tiny_patch14_224",
            "vit_tiny_patch16_224",
            "vit_relpos_small_patch16_224",
        ]
    },
    **{
        name: timm_at(name, 64)
        for name in [
            "cait_xxs24_224",
            "convit_tiny",
            "gmlp_ti16_224",
            "mixer_s32_224",
            "pit_ti_224",
            "resmlp_12_224",
            "swin_tiny_patch4_window7_224",
            "coat_lite_tiny",
            "visformer_tiny",
        ]
    },
    "sequencer2d_s": timm("sequencer2d_s", (56, 56)),
    "twins_svt_small": timm("twins_svt_small"),
    "crossvit_tiny_240": timm("crossvit_tiny_240", (240, 240)),
    "levit_128s": timm("levit_128s", (224, 224)),
    "tiny_vit_5m_224": timm("tiny_vit_5m_224", (224, 224)),
}

_ROUTED = {"num_hidden_layers": 1, "num_key_value_heads": 4, "num_experts_per_tok": 2}
_EXPERTS = {
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16},
    "olmoe": {"num_experts": 4},
    "granitemoe": {"num_local_experts": 4},
    "deepseek_v3": {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0}
    | {"moe_intermediate_size": 16, "kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 8}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4},
}
_RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8, 8], "depths": [1, 1]}

TRANSFORMERS = {
    **{kind: hub(kind, **_ROUTED, **settings) for kind, settings in _EXPERTS.items()},
    "mixtral-eager": hub("mixtral", **_ROUTED, **_EXPERTS["mixtral"], experts_implementation="eager"),
    "swin": hub(
        "swin", pixels(32, 40), small={"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2]}, window_size=2
    ),
    "detr": hub(
        "detr",
        padded_pixels,
        small={"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 4, "num_queries": 5},
        backbone_config=_RESNET | {"out_features": ["stage2"]},
        **_SEQ2SEQ,
    ),
    "longformer": hub("longformer", attention_window=4, num_hidden_layers=1),
    **{
        kind: hub(kind)
        for kind in [
            "albert",
            "bert",
            "deberta-v2",
            "distilbert",
            "electra",
            "falcon",
            "gpt2",
            "gpt_neox",
            "mobilebert",
            "mpnet",
            "opt",
            "phi",
            "roberta",
            "roformer",
        ]
    },
    **{
        kind: hub(kind, num_key_value_heads=2, head_dim=8) for kind in ["gemma2", "llama", "mistral", "qwen3"]
    },
    # Its GELU has a backward of its own.
    "bloom": hub("bloom"),
    "gptj": hub("gptj", rotary_dim=4),
    "convbert": hub("convbert", embedding_size=32),
    "mamba": hub("mamba", state_size=4),
    "modernbert": hub("modernbert", cls_token_id=1, sep_token_id=2),
    "t5": hub("t5", token_pairs, d_kv=8, d_ff=48, num_decoder_layers=2),
    "bart": hub("bart", token_pairs, **_SEQ2SEQ),
    "vit": hub("vit", pixels(32, 32), image_size=32, patch_size=8),
    "dinov2": hub("dinov2", pixels(32, 48), image_size=32, patch_size=8),
    "clip_vision_model": hub("clip_vision_model", pixels(32, 32), image_size=32, patch_size=8),
    "segformer": hub("segformer", pixels(64, 96), small={}),
    "wav2vec2": hub(
        "wav2vec2",
        lambda batch, which: torch.randn(batch, (4000, 6400)[which]),
        {"training": False},
        conv_dim=(16,) * 7,
    ),
    "whisper": hub(
        "whisper",
        lambda batch, which: {
            "input_features": torch.randn(batch, 80, 40),
            "decoder_input_ids": torch.randint(3, 90, (batch, 4 + which)),
        },
        max_source_positions=20,
        decoder_start_token_id=1,
        **_SEQ2SEQ,
    ),
}

SWEEP = {
    f"{library}/{name}": family
    for library, families in {"torchvision": TORCHVISION, "timm": TIMM, "transformers": TRANSFORMERS}.items()
    for name, family in families.items()
}
