"""Published files get other classes, and go back where they ran."""

import ast
import json
import os
import subprocess
import sys

import pytest
import torch
from PIL import Image, ImageDraw, ImageFont

import roundtrip
from roundtrip import edit
from tests.edit.files import ran
from tests.real_files import CACHE, FILES

pytestmark = pytest.mark.download

RAPIDOCR = [
    "rapidocr==3.10.0",
    *("opencv-python-headless", "pyclipper", "shapely", "six", "colorlog"),
    *("omegaconf==2.3.0", "antlr4-python3-runtime==4.9.3"),
    *("requests", "urllib3", "idna", "certifi", "charset-normalizer"),
]
READ = """
import json, sys
from rapidocr import RapidOCR
engine = RapidOCR(params={"Rec.model_path": sys.argv[1]})
print(json.dumps([engine(picture).txts for picture in sys.argv[2:]]))
"""


def read_with_rapidocr(model, pictures):
    folder = CACHE / "rapidocr-installed"
    if not (folder / "rapidocr").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
        subprocess.run([*pip, *RAPIDOCR], check=True)
    environment = os.environ | {"PYTHONPATH": str(folder)}
    printed = subprocess.check_output([sys.executable, "-c", READ, model, *pictures], env=environment)
    return ["".join(lines) for lines in json.loads(printed.splitlines()[-1])]


def test_a_recogniser_cut_down_to_digits_reads_them_in_rapidocr(tmp_path):
    model = roundtrip.load(FILES["ppocr-rec"].path())
    alphabet = ["blank", *roundtrip.interface(model).metadata["character"].splitlines()]
    edit.replace_head(model, keep=[0, *map(alphabet.index, "9876543210"), len(alphabet)])
    roundtrip.save(model, tmp_path / "digits.onnx")
    texts = ["0123456789", "40027", "9911385"]
    for text in texts:
        picture = Image.new("RGB", (420, 120), "white")
        ImageDraw.Draw(picture).text((30, 30), text, "black", ImageFont.load_default(48))
        picture.save(tmp_path / f"{text}.png")
    found = read_with_rapidocr(tmp_path / "digits.onnx", [tmp_path / f"{text}.png" for text in texts])
    assert found == texts


def test_yolov8_keeps_two_classes_with_their_names():
    model, x = roundtrip.load(FILES["yolov8"].path()), FILES["yolov8"].inputs(1)
    before, metadata = model(*x.values()), dict(roundtrip.interface(model).metadata)
    edit.replace_head(model, keep=[12, 1])
    [after] = ran(proto := roundtrip.to_onnx(model), x).values()
    torch.testing.assert_close(after, before[:, [0, 1, 2, 3, 16, 5]], rtol=1e-3, atol=1e-3)
    names = ast.literal_eval(metadata["names"])
    assert roundtrip.interface(roundtrip.load(proto)).metadata == metadata | {
        "names": repr({0: names[12], 1: names[1]})
    }
