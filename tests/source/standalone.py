"""Runs generated models where roundtrip cannot be imported: `standalone.py FOLDER...`.

Each folder's inputs.pt has the calls to make, and a `state_dict`. What the calls give, from `load()` and from
a fresh `Model()` with that state, goes to its results.pt. So does an error.
"""

import runpy
import sys
import traceback
from pathlib import Path

import torch


def plain(output):
    """With built-in containers in place of the model's own."""
    if isinstance(output, dict):
        return {key: plain(item) for key, item in output.items()}
    return [plain(item) for item in output] if isinstance(output, tuple | list) else output


def results_of(model, calls):
    """All that is compared: the outputs in both modes, the tree, and the tensors after those calls."""
    outputs = []
    for training in (False, True):
        torch.manual_seed(0)
        outputs += [plain(model.train(training)(*inputs)) for inputs in calls]
    modules = [path for path, _ in model.named_modules()]
    trains = {name: parameter.requires_grad for name, parameter in model.named_parameters()}
    return {"outputs": outputs, "state": dict(model.state_dict()), "modules": modules, "trains": trains}


if __name__ == "__main__":
    sys.modules["roundtrip"] = None
    torch.set_num_threads(1)
    for folder in map(Path, sys.argv[1:]):
        try:
            source, (calls, state) = runpy.run_path(folder / "model.py"), torch.load(folder / "inputs.pt")
            fresh = source["Model"]()
            fresh.load_state_dict(state)
            results = [results_of(model, calls) for model in (source["load"](), fresh)]
        except Exception:
            results = traceback.format_exc()
        torch.save(results, folder / "results.pt")
