"""How well an ONNX file fine-tunes beside its checkpoint: python -m benchmarks.fine_tuning [TIMM_NAME ...]"""

import copy
import io
import sys
import warnings
from statistics import mean

import timm
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import roundtrip
from roundtrip import edit

MODELS = ["resnet18.a1_in1k", "resnet50.a1_in1k", "mobilenetv2_100.ra_in1k", "efficientnet_b0.ra_in1k"]
MODELS += ["mobilenetv3_small_100.lamb_in1k"]
RECIPES = {
    "AdamW 1e-3": lambda weights: torch.optim.AdamW(weights, 1e-3, fused=True),
    "SGD 0.01": lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9, fused=True),
}
SEEDS, STEPS, BATCH, SIZE = 3, 60, 32, 48


def digits():
    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32)[:, None] / 8 - 1
    images = F.interpolate(images, SIZE, mode="bilinear").repeat(1, 3, 1, 1)
    return train_test_split(images, torch.tensor(data.target), test_size=0.2, random_state=0)


def accuracy(model, recipe, seed, images, held_out, labels, answers):
    torch.manual_seed(seed)
    edit.replace_head(model := copy.deepcopy(model), 10, example=images[:2])
    optimiser = recipe(model.train().parameters())
    for rows in torch.randint(len(images), (STEPS, BATCH), generator=torch.manual_seed(seed)):
        optimiser.zero_grad()
        F.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimiser.step()
    with torch.no_grad():
        return 100 * (model.eval()(held_out).argmax(1) == answers).float().mean().item()


def main(names):
    data = digits()
    print(f"| model | from | {' | '.join(RECIPES)} |\n|---|---|---|---|")
    for name in names:
        checkpoint, file = timm.create_model(name, pretrained=True).eval(), io.BytesIO()
        with warnings.catch_warnings(action="ignore"):
            axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
            torch.onnx.export(checkpoint, (data[0][:2],), file, dynamo=False, **axes)
        loaded = roundtrip.load(file.getvalue())
        edit.restore_norms(loaded, data[0][: 8 * BATCH].split(BATCH))
        for origin, model in [("checkpoint", checkpoint), ("file", loaded)]:
            scores = [[accuracy(model, r, seed, *data) for seed in range(SEEDS)] for r in RECIPES.values()]
            cells = (f"{mean(each):.1f} ({min(each):.1f}-{max(each):.1f})" for each in scores)
            print(f"| {name} | {origin} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
