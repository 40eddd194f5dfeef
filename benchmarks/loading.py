"""`load` against the other importers: time, memory, and the speed of the model that each returns."""

import importlib
import statistics
import time
from contextlib import suppress
from functools import partial

from benchmarks.isolation import best_in_turns, cold, fresh, heading, in_turns, measured, row

TOOLS = ("roundtrip", "onnx2torch", "onnx2pytorch", "onnx2fx")
OUR_FILES = ("resnet50", "vit_b_16", "bert-base")


def load(tool, path):
    library = importlib.import_module(tool)
    if tool == "onnx2pytorch":
        return library.ConvertModel(importlib.import_module("onnx").load(path)).eval()
    return library.load(path) if tool == "roundtrip" else library.convert(str(path)).eval()


def cost(tool, path):
    # onnx builds its table of schemas on first use, like a lazy import.
    importlib.import_module("onnx").defs.has("Add")
    return measured(lambda: load(tool, path))[0]


def forward_seconds(path, make_inputs):
    """The time of a forward pass, for each tool that agrees with onnxruntime at two sizes."""
    import onnxruntime
    import torch
    from torch.utils._pytree import tree_leaves

    onnxruntime.set_default_logger_severity(3)
    session, cases, passes = onnxruntime.InferenceSession(path), [], {}
    for named in make_inputs():
        expected = session.run(None, {name: x.numpy() for name, x in named.items()})
        cases.append(([named[value.name] for value in session.get_inputs()], expected))
    del session
    for tool in TOOLS:
        with suppress(Exception), torch.no_grad():
            model = load(tool, path)
            for inputs, expected in cases:
                for found, wanted in zip(tree_leaves(model(*inputs)), expected, strict=True):
                    # onnxruntime's own int8 kernels differ among themselves by a few percent.
                    limit = (0.1 if make_inputs.is_quantised() else 1e-3) * max(1, abs(wanted).max())
                    assert found.shape == wanted.shape and abs(found.numpy() - wanted).max() <= limit
            passes[tool] = partial(model, *inputs)
    with torch.no_grad():
        return dict(zip(passes, best_in_turns(passes.values(), rounds=15, seconds=5)))


class Inputs:
    """Makes a file's inputs at two sizes, in the process that needs them."""

    def __init__(self, name, ours):
        self.name, self.ours = name, ours

    def is_quantised(self):
        from tests.real_files import FILES

        return not self.ours and FILES[self.name].quantised

    def __call__(self):
        from tests.models.zoo import FULL_SIZE
        from tests.real_files import FILES

        if not self.ours:
            return [FILES[self.name].inputs(size) for size in (0, 1)]
        examples = [FULL_SIZE[self.name].inputs(size + 1, size) for size in (0, 1)]
        return [x if isinstance(x, dict) else {"x": x} for x in examples]


def files(folder):
    import roundtrip
    from tests.models.zoo import FULL_SIZE
    from tests.real_files import TEN

    found = {name: (file.path(), Inputs(name, False)) for name, file in TEN.items()}
    for name in OUR_FILES:
        path = folder / f"{name}.onnx"
        roundtrip.save(FULL_SIZE[name].model(), path, FULL_SIZE[name].inputs(2, 0))
        found[f"{name}, our file"] = path, Inputs(name, True)
    return found


def other_files():
    """Real files that have had no part in tuning the speed."""
    from tests.real_files import MORE

    return {name: (file.path(), Inputs(name, False)) for name, file in MORE.items()}


def _cold_seconds(tool, path, *more):
    start = time.perf_counter()
    load(tool, path)
    seconds = time.perf_counter() - start
    for other in more:
        load(tool, other)
    return seconds


def from_cold(found):
    """Prints the time from a new interpreter. Returns all that each tool imports."""
    path, imported = found["resnet50"][0], []
    heading("ResNet-50 from a cold interpreter", "seconds")
    for tool in TOOLS:
        more = [found[name][0] for name in ("silero", "resnet50, our file") if tool == "roundtrip"]
        seconds, modules = cold(_cold_seconds, tool, path, *more)
        row(tool, f"{seconds:.2f}")
        imported += modules
    return imported


def report(found, rounds):
    """Returns each file's time for us and for the fastest peer that gets it right."""
    heading(
        "file", "MiB", "load, s", "peak / file", "fastest right peer", "its load, s", "ratio", "forward ratio"
    )
    times = {}
    for name, (path, inputs) in found.items():
        forward = fresh(forward_seconds, path, inputs)
        costs = in_turns(cost, forward, path, rounds=rounds)
        ours, size = costs.pop("roundtrip"), path.stat().st_size / 2**20
        cells = ["none", "", "", ""]
        if peer := min(costs, key=lambda tool: costs[tool].seconds, default=None):
            times[name] = ours.seconds, costs[peer].seconds
            running = min(forward[tool] for tool in costs) / forward["roundtrip"]
            cells = [
                peer,
                f"{costs[peer].seconds:.3f}",
                f"{costs[peer].seconds / ours.seconds:.1f}x",
                f"{running:.2f}x",
            ]
        row(name, f"{size:.0f}", f"{ours.seconds:.3f}", f"{ours.peak / size:.2f}", *cells)
    ratios = [theirs / ours for name, (ours, theirs) in times.items() if not name.endswith("our file")]
    print(f"\nGeometric mean over other tools' files: {statistics.geometric_mean(ratios):.1f}x")
    return times
