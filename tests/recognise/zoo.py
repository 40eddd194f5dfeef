"""Thirty models of other people's making, at small sizes, and their files from torch's two exporters."""

import warnings

import torch
from torch import nn

VISION = {
    "resnet18": {},
    "mobilenet_v2": {"width_mult": 0.35},
    "mobilenet_v3_small": {},
    "shufflenet_v2_x0_5": {},
    "squeezenet1_1": {},
    "regnet_y_400mf": {},
    "efficientnet_b0": {},
    "mnasnet0_5": {},
    "googlenet": {"aux_logits": False, "init_weights": False},
}
TIMM = {
    "vit_tiny_patch16_224": {"img_size": 64, "depth": 3},
    "convnext_atto": {"depths": (1, 1, 2, 1)},
    "swin_tiny_patch4_window7_224": {
        "img_size": 64,
        "window_size": 4,
        "embed_dim": 24,
        "depths": (2, 2),
        "num_heads": (3, 6),
    },
    "mixer_s32_224": {"img_size": 64},
    "poolformer_s12": {},
    "densenet121": {"block_config": (2, 3), "growth_rate": 8},
    "resnetv2_50d_gn": {"layers": (1, 2, 1, 1), "channels": (128, 128, 256, 256)},
    "mobilevit_xxs": {},
    "xcit_nano_12_p16_224": {"depth": 2},
}
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
TEXT = {
    "Bert": SMALL,
    "Roberta": SMALL,
    "DistilBert": {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48},
    "Albert": SMALL | {"embedding_size": 16},
    "GPT2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "Llama": SMALL | {"num_key_value_heads": 2},
    "Qwen2": SMALL | {"num_key_value_heads": 2},
    "GPTNeoX": SMALL,
    "OPT": SMALL | {"ffn_dim": 48, "word_embed_proj_dim": 16},
}
OTHER = {
    "ViT": (SMALL | {"image_size": 64}, (2, 3, 64, 64)),
    "Wav2Vec2": (SMALL | {"conv_dim": (16,) * 7, "num_conv_pos_embedding_groups": 4}, (2, 4000)),
}
NAMES = [*VISION, "vit", *TIMM, *TEXT, *OTHER]


class LastHiddenState(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, mask=None):
        extra = {} if mask is None else {"attention_mask": mask}
        return self.model(x, **extra).last_hidden_state


def make(name):
    """A model in eval mode, with no two weights alike, and its example."""
    torch.manual_seed(0)
    model, example = _untrained(name)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.02)
        for key, buffer in model.named_buffers():
            if key.endswith(("running_mean", "running_var")):
                buffer.add_(torch.rand_like(buffer) * 0.1)
    return model.eval(), example


def _untrained(name):
    image = (torch.randn(2, 3, 64, 64),)
    if name in TIMM:
        import timm

        size = TIMM[name].get("img_size", 64)
        return timm.create_model(name, num_classes=10, **TIMM[name]), (torch.randn(2, 3, size, size),)
    if name in VISION or name == "vit":
        from torchvision import models

        if name == "vit":
            return models.VisionTransformer(64, 16, 2, 4, 32, 48, num_classes=10), image
        return models.get_model(name, num_classes=10, **VISION[name]), image

    import transformers

    settings, shape = OTHER.get(name) or (TEXT[name] | {"vocab_size": 100}, None)
    kind = getattr(transformers, f"{name}Model")
    model = LastHiddenState(kind(kind.config_class(**settings, use_cache=False)))
    if shape:
        return model, (torch.randn(shape),)
    return model, (torch.randint(3, 100, (2, 7)), torch.tensor([[1] * 7, [1] * 5 + [0] * 2]))


def export(model, example, path, dynamo):
    """Write a file with a dynamic batch, and a dynamic length where the input is text."""
    names = ["x", "mask"][: len(example)]
    axes = {0: "batch"} if example[0].is_floating_point() else {0: "batch", 1: "length"}
    if dynamo:
        dynamic = dict.fromkeys(axes, torch.export.Dim.AUTO)
        options = {"dynamic_shapes": (dynamic,) * len(example), "external_data": False, "verbose": False}
    else:
        options = {"dynamic_axes": dict.fromkeys(names, axes), "opset_version": 14}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, example, path, input_names=names, dynamo=dynamo, **options)
