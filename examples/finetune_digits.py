"""Fine-tune a pretrained ONNX file on scikit-learn's digits, save it, and score it in onnxruntime.

    pip install scikit-learn timm
    python examples/finetune_digits.py [pretrained.onnx]

With no file given, timm's ResNet-18 is downloaded and written by torch's own exporter.
"""

import sys
from pathlib import Path

import onnxruntime
import torch
import torch.nn.functional as F
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import roundtrip
from roundtrip import edit

SIZE = 32
EPOCHS = 5
BATCH = 32


def pretrained_file() -> Path:
    path = Path("resnet18.onnx")
    if not path.exists():
        import timm

        model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
        dynamic = {0: "batch", 2: "height", 3: "width"}
        image = torch.randn(2, 3, 224, 224)
        torch.onnx.export(
            model, (image,), path, dynamic_shapes=(dynamic,), external_data=False, verbose=False
        )
    return path


def digits() -> list[torch.Tensor]:
    """Training images, held-out images, and the labels of each."""
    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32)[:, None] / 8 - 1
    images = F.interpolate(images, SIZE, mode="bilinear").repeat(1, 3, 1, 1)
    labels = torch.tensor(data.target)
    return train_test_split(images, labels, test_size=0.2, stratify=labels, random_state=0)


def train(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> None:
    batches = [rows for _ in range(EPOCHS) for rows in torch.randperm(len(images)).split(BATCH)]
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-3, total_steps=len(batches))
    model.train()
    for rows in track(batches, "Training"):
        optimiser.zero_grad()
        F.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimiser.step()
        schedule.step()


def main(source: str | Path) -> None:
    torch.manual_seed(0)
    images, held_out, labels, answers = digits()

    model = roundtrip.load(source)
    edit.restore_norms(model, images[: 8 * BATCH].split(BATCH))
    edit.replace_head(model, 10)
    train(model, images, labels)
    edit.fold_norms(model)
    roundtrip.save(model, "digits.onnx")

    session = onnxruntime.InferenceSession("digits.onnx")
    [scores] = session.run(None, {session.get_inputs()[0].name: held_out.numpy()})
    accuracy = (scores.argmax(1) == answers.numpy()).mean()
    print(f"digits.onnx gets {accuracy:.1%} of {len(answers)} held-out images right in onnxruntime.")


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else pretrained_file())
