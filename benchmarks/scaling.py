"""How the time grows with ten times the layers, and what the smaller functions take."""

from functools import partial

from benchmarks.isolation import best_in_turns, cold, fresh, heading, measured, row

# Each block is three nodes.
BLOCKS = (1_667, 16_667)


def seconds_by_step(blocks, folder):
    import onnx
    import torch
    from torch import nn

    import roundtrip

    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 4)

        def forward(self, x):
            return x + self.linear(x).relu()

    model, path = nn.Sequential(*(Residual() for _ in range(blocks))), folder / "deep.onnx"
    costs = {"`save`": measured(lambda: roundtrip.save(model, path, torch.ones(2, 4)))[0]}
    costs["`load`, our file"], back = measured(lambda: roundtrip.load(path))
    costs["`compare`"] = measured(lambda: roundtrip.compare(back, back))[0]
    proto = onnx.load(path)
    del proto.metadata_props[:]
    onnx.save(proto, path)
    costs["`load`, from the nodes"] = measured(lambda: roundtrip.load(path))[0]
    return {step: cost.seconds for step, cost in costs.items()}


def seconds_by_branching(blocks, folder):
    import torch
    from torch import nn

    import roundtrip

    class Block(nn.Module):
        def __init__(self, test):
            super().__init__()
            self.linear, self.test = nn.Linear(16, 16), test

        def forward(self, x):
            y = self.linear(x)
            return y.tanh() if self.test(y) else y.sigmoid()

    def saving(test):
        model = nn.Sequential(*(Block(test) for _ in range(blocks))).eval()
        return partial(roundtrip.save, model, folder / "branches.onnx", torch.ones(2, 16))

    tests = {"no branch": lambda y: False, "on a size": lambda y: y.shape[0] >= 64}
    tests["on values"] = lambda y: y.mean() > 0
    return dict(zip(tests, best_in_turns([saving(test) for test in tests.values()], rounds=5)))


def seconds_by_function(name, folder):
    import roundtrip
    from benchmarks.saving import prepared

    (model, inputs), path = prepared(name), folder / "tools.onnx"
    roundtrip.save(model, path, inputs)
    back = roundtrip.load(path)
    calls = {
        "compare": lambda: roundtrip.compare(model, back),
        "verify": lambda: roundtrip.verify(model, path, inputs),
        "summary": lambda: str(roundtrip.summary(back)),
        "trace": lambda: roundtrip.trace(model, [inputs]),
        "to_source": lambda: roundtrip.to_source(back, folder / name),
        "load_weights": lambda: roundtrip.load_weights(model, path, inputs),
    }
    return {function: measured(call)[0].seconds for function, call in calls.items()}


def _import_seconds():
    import torch  # noqa: F401

    return measured(lambda: __import__("roundtrip"))[0].seconds


def report_branches(folder):
    found = {blocks: fresh(seconds_by_branching, blocks, folder) for blocks in (20, 200)}
    heading("blocks", *(f"{name}, s" for name in found[20]))
    for blocks, seconds in found.items():
        row(str(blocks), *(f"{each:.2f}, {each / seconds['no branch']:.1f}x" for each in seconds.values()))


def report(folder):
    heading("step", *(f"{3 * blocks:,} nodes, s" for blocks in BLOCKS), "growth")
    small, large = (fresh(seconds_by_step, blocks, folder) for blocks in BLOCKS)
    for step in small:
        row(step, f"{small[step]:.2f}", f"{large[step]:.2f}", f"{large[step] / small[step]:.1f}x")
    report_branches(folder)
    found = {name: fresh(seconds_by_function, name, folder) for name in ("resnet50", "bert-base")}
    heading("seconds", *(f"`{function}`" for function in found["resnet50"]))
    for name, seconds in found.items():
        row(name, *(f"{each:.2f}" for each in seconds.values()))
    print(f"\n`import roundtrip` after `import torch`: {cold(_import_seconds)[0]:.3f} s")
