"""Loads a file where the model's libraries cannot be imported, and writes down what it finds.

python stranger.py model.onnx inputs.pt findings.pt again.onnx
"""

import copy
import sys

import torch
from torch.utils._pytree import tree_leaves


def findings(model, examples):
    """All that "identical" promises, as plain data."""
    stock = {
        path: (type(module).__name__, type(module).__module__.startswith("torch.nn") and module.extra_repr())
        for path, module in model.named_modules(remove_duplicate=False)
    }
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    first_names = {}
    return {
        "tree": list(stock.items()),
        "keys": list(model.state_dict()),
        "kinds": [
            (name, x.requires_grad, x.stride(), first_names.setdefault(id(x), name)) for name, x in tensors
        ],
        "numbers": {
            "weights": model.state_dict(),
            "outputs": [_outputs(model, example) for example in examples],
            "training": _training_step(copy.deepcopy(model), examples[0]),
        },
    }


def _outputs(model, example):
    result = model(**example) if isinstance(example, dict) else model(example)
    if isinstance(result, dict):
        # A cache comes back as tuples of its keys and values.
        result = [
            [(x.keys, x.values) for x in item.layers] if hasattr(item, "layers") else item
            for item in result.values()
        ]
    return tree_leaves(result)


def _training_step(model, example):
    torch.manual_seed(0)
    outputs = _outputs(model.train(), example)
    sum(output.sin().sum() for output in outputs).backward()
    return (
        outputs,
        {name: weight.grad for name, weight in model.named_parameters()},
        dict(model.named_buffers()),
    )


if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(["torchvision", "timm", "transformers", "tests"]))
    import roundtrip

    torch.set_num_threads(1)
    file, inputs, found, again = sys.argv[1:]
    back = roundtrip.load(file)
    torch.save(findings(back, torch.load(inputs)), found)
    roundtrip.save(back, again)
