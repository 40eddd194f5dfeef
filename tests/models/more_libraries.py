"""Tiny models from the libraries of the `sweep` extra."""

from pkgutil import resolve_name

import torch

from tests.models.zoo import SWEEP as COMMON
from tests.models.zoo import Family, images


def made(path, inputs, *args, **settings):
    return Family(lambda: resolve_name(path)(*args, **settings), inputs)


def noisy(channels, sizes=(8, 12), **more):
    """A sample and its time steps. `more` has the shape of each further input, after the batch."""

    def inputs(batch, which):
        others = {name: torch.randn(batch, *shape) for name, shape in more.items()}
        sample = torch.randn(batch, channels, sizes[which], sizes[which])
        return {"sample": sample, "timestep": torch.randint(1000, (batch,)), **others}

    return inputs


def labelled(batch, which):
    return torch.randn(batch, 4, 8, 8), torch.randint(1000, (batch,)), torch.randint(10, (batch,))


def volumes(*sizes):
    return lambda batch, which: torch.randn(batch, 1, *[sizes[which]] * 3)


def words(batch, which):
    return torch.randint(50, (batch, (9, 14)[which]))


def graph(batch, which):
    """Its "batch" is the number of nodes, and its "size" that of the edges."""
    nodes = 3 * batch + 1
    return torch.randn(nodes, 5), torch.randint(nodes, (2, (11, 17)[which]))


def x_transformer(kind, **settings):
    def build():
        import x_transformers

        layers = getattr(x_transformers, kind)(dim=16, depth=1, heads=2, attn_dim_head=8, **settings)
        return x_transformers.TransformerWrapper(num_tokens=50, max_seq_len=32, attn_layers=layers)

    return Family(build, words)


_BLOCKS = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 4}
_CODER = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
DIFFUSERS = {
    "UNet2DModel": made(
        "diffusers:UNet2DModel",
        noisy(3),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        **_BLOCKS,
    ),
    "UNet2DConditionModel": made(
        "diffusers:UNet2DConditionModel",
        noisy(4, encoder_hidden_states=(5, 8)),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
        **_BLOCKS,
    ),
    "AutoencoderKL": made("diffusers:AutoencoderKL", images(8, 12), **_CODER, **_BLOCKS),
    "VQModel": made("diffusers:VQModel", images(8, 12), num_vq_embeddings=16, **_CODER, **_BLOCKS),
    "DiTTransformer2DModel": made(
        "diffusers:DiTTransformer2DModel", labelled, 2, 8, num_layers=1, sample_size=8, num_embeds_ada_norm=10
    ),
}

_VIT = {"image_size": 16, "patch_size": 4, "num_classes": 5, "dim": 16, "depth": 1, "heads": 2, "mlp_dim": 16}
VIT_PYTORCH = {
    "ViT": made("vit_pytorch:ViT", images(16, 16), **_VIT),
    "SimpleViT": made("vit_pytorch:SimpleViT", images(16, 16), **_VIT),
    "CaiT": made("vit_pytorch.cait:CaiT", images(16, 16), cls_depth=1, **_VIT),
    "PiT": made("vit_pytorch.pit:PiT", images(16, 16), **_VIT | {"depth": (1, 1)}),
    "MaxViT": made(
        "vit_pytorch.max_vit:MaxViT",
        images(16, 24),
        num_classes=5,
        dim=8,
        depth=(1,),
        dim_head=4,
        window_size=2,
    ),
}

X_TRANSFORMERS = {
    "encoder": x_transformer("Encoder"),
    "relative": x_transformer("Encoder", rel_pos_bias=True),
    "decoder": x_transformer("Decoder"),
    "rotary": x_transformer("Decoder", rotary_pos_emb=True, rotary_emb_dim=4, use_rmsnorm=True, ff_glu=True),
    "alibi": x_transformer("Decoder", alibi_pos_bias=True, attn_flash=True),
}

MONAI = {
    "UNet": made("monai.networks.nets:UNet", volumes(8, 12), 3, 1, 2, (4, 8, 8), (2, 2), num_res_units=1),
    "BasicUNet": made("monai.networks.nets:BasicUNet", images(32, 41), 2, 3, features=(4,) * 6),
    "SegResNet": made("monai.networks.nets:SegResNet", volumes(8, 12), blocks_down=(1, 1), blocks_up=(1,)),
    "AttentionUnet": made("monai.networks.nets:AttentionUnet", images(8, 12), 2, 3, 2, (4, 8), (2,)),
    "DynUNet": made(
        "monai.networks.nets:DynUNet", images(8, 12), 2, 3, 2, [3] * 3, [1, 2, 2], [2, 2], [4] * 3
    ),
    "ViT": made("monai.networks.nets:ViT", volumes(8, 8), 1, 8, 4, 12, 16, 1, 2),
}

KORNIA = {
    "GaussianBlur2d": made("kornia.filters:GaussianBlur2d", images(12, 17), (3, 3), (1.5, 1.5)),
    "Sobel": made("kornia.filters:Sobel", images(12, 17)),
    "MedianBlur": made("kornia.filters:MedianBlur", images(12, 17), (3, 3)),
    "RgbToHsv": made("kornia.color:RgbToHsv", images(12, 17)),
    "PyrDown": made("kornia.geometry:PyrDown", images(12, 17)),
    "Rotate": made("kornia.geometry:Rotate", images(12, 17), torch.tensor([30.0])),
}

TORCH_GEOMETRIC = {
    name: made(f"torch_geometric.nn:{name}", graph, 5, 8, 2)
    for name in ("GCN", "GraphSAGE", "GAT", "GIN", "EdgeCNN")
}

LIBRARIES = {"diffusers": DIFFUSERS, "vit_pytorch": VIT_PYTORCH, "x_transformers": X_TRANSFORMERS}
LIBRARIES |= {"monai": MONAI, "kornia": KORNIA, "torch_geometric": TORCH_GEOMETRIC}
SWEEP = COMMON | {
    f"{library}/{name}": family
    for library, families in LIBRARIES.items()
    for name, family in families.items()
}
