"""`edit.prune` against torch-pruning, each removing 30% of the channels of the same torchvision model.

Each time is a first call in a fresh process, which has already imported all that either tool will import.
The cold time starts with only torch and the model, so it includes the tool's imports.

    python benchmarks/pruning.py [--rounds 5] [--cpu-time]
"""

import argparse
import multiprocessing
import statistics
import sys
import time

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


def measure(tool, name, clock):
    """The seconds, the share of parameters left, and the modules that have been imported by then."""
    import torch
    import torchvision

    model, x = torchvision.models.get_model(name).eval(), torch.randn(1, 3, 224, 224)
    before = sum(parameter.numel() for parameter in model.parameters())
    start = clock()
    TOOLS[tool](model, x)
    seconds = clock() - start
    with torch.no_grad():
        assert model(x).shape == (1, 1000)
    return seconds, sum(parameter.numel() for parameter in model.parameters()) / before, list(sys.modules)


def in_new_process(method, *arguments):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.apply(measure, arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that has other work")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    cold = {(name, tool): in_new_process("spawn", tool, name, clock) for name in MODELS for tool in TOOLS}
    imported = dict.fromkeys(module for _, _, modules in cold.values() for module in modules)
    multiprocessing.set_forkserver_preload([module for module in imported if not module.startswith("__")])
    print("| model | tool | first call, s | cold, s | parameters left | time over roundtrip's |")
    print("|---|---|---|---|---|---|")
    for name in MODELS:
        times = {tool: [] for tool in TOOLS}
        for tool in [*TOOLS] * options.rounds:
            times[tool].append(in_new_process("forkserver", tool, name, clock)[0])
        medians = {tool: statistics.median(seconds) for tool, seconds in times.items()}
        for tool, median in medians.items():
            seconds, left, _ = cold[name, tool]
            ratio = median / medians["roundtrip"]
            print(f"| {name} | {tool} | {median:.2f} | {seconds:.2f} | {left:.0%} | {ratio:.1f}x |")


if __name__ == "__main__":
    main()
