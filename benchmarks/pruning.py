"""`edit.prune` against torch-pruning, each removing 30% of the channels of the same torchvision model.

Each time is a first call in a fresh process, which has already imported all that either tool will import.
The cold time starts with only torch and the model, so it includes the tool's imports.

    python -m benchmarks.pruning
"""

from benchmarks.isolation import cold, heading, in_turns, measured, preload, row

MODELS = ("resnet50", "vit_b_16")
RATIO = 0.3


def with_roundtrip(model, x):
    from roundtrip import edit

    edit.prune(model, RATIO, example=x)


def with_torch_pruning(model, x):
    import torch
    import torch_pruning as tp

    attention = [m for m in model.modules() if isinstance(m, torch.nn.MultiheadAttention)]
    head = list(model.modules())[-1]
    tp.pruner.MagnitudePruner(
        model,
        x,
        importance=tp.importance.GroupMagnitudeImportance(p=2),
        pruning_ratio=RATIO,
        ignored_layers=[head],
        num_heads={layer: layer.num_heads for layer in attention},
    ).step()
    if attention:
        # It leaves the sizes in `forward` to its user.
        model.hidden_dim = model.conv_proj.out_channels


TOOLS = {"roundtrip": with_roundtrip, "torch-pruning": with_torch_pruning}


def pruned(tool, name):
    """The cost, and the share of parameters left."""
    import torch
    import torchvision

    model, x = torchvision.models.get_model(name).eval(), torch.randn(1, 3, 224, 224)
    before = sum(parameter.numel() for parameter in model.parameters())
    spent, _ = measured(lambda: TOOLS[tool](model, x))
    with torch.no_grad():
        assert model(x).shape == (1, 1000)
    return spent, sum(parameter.numel() for parameter in model.parameters()) / before


def cost(tool, name):
    return pruned(tool, name)[0]


def main(rounds=5):
    first = {(name, tool): cold(pruned, tool, name) for name in MODELS for tool in TOOLS}
    preload(*(modules for _, modules in first.values()))
    heading("model", "tool", "first call, s", "against roundtrip", "cold, s", "parameters left")
    for name in MODELS:
        costs = in_turns(cost, TOOLS, name, rounds=rounds)
        for tool, warm in costs.items():
            (spent, left), _ = first[name, tool]
            ratio = warm.seconds / costs["roundtrip"].seconds
            row(name, tool, f"{warm.seconds:.2f}", f"{ratio:.1f}x", f"{spent.seconds:.2f}", f"{left:.0%}")


if __name__ == "__main__":
    main()
