"""The job that runs examples/train_fashion_mnist.py, with bbkernels and with plain PyTorch."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from .jobs import Figures, Job, await_turn
from .rehearsal import rehearsing
from .store import ROOT

MODELS = {"DenseNet-BC-100": "densenet", "VGG-11-BN": "vgg"}
DATA = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
STEPS_PER_POINT = 13  # of the loss curve


def write_stand_in(folder: Path, count: int) -> None:
    """Random images in the data's format."""
    for split in ("train", "t10k"):
        (folder / f"{split}-images-idx3-ubyte").write_bytes(bytes(16) + random.Random(0).randbytes(count * 28 * 28))
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(bytes(8) + bytes(range(count)))


def train(model: str) -> Figures:
    if not rehearsing() and not DATA.exists():
        raise FileNotFoundError(f"{DATA} is missing. Install dataset-fashion-mnist, or name it in FASHION_MNIST")
    await_turn()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        options = ["--data", str(DATA)]
        if rehearsing():
            write_stand_in(folder, 2)
            options = ["--data", name, "--epochs", "1", "--batch", "2"]
        example = [sys.executable, str(ROOT / "examples" / "train_fashion_mnist.py"), "--model", model]
        environment = os.environ | {"BBKERNELS_FUSION": "strict", "TQDM_DISABLE": "1"}
        subprocess.run([*example, "--out", folder / "run.png", *options], env=environment, check=True)
        runs = json.loads((folder / "run.json").read_text())
    for contender, run in runs.items():
        starts = range(0, len(run["losses"]), STEPS_PER_POINT)
        yield contender, run | {"losses": [statistics.fmean(run["losses"][i : i + STEPS_PER_POINT]) for i in starts]}


def fashion_mnist() -> list[Job]:
    contenders = ("bbkernels", "PyTorch")
    return [Job("training", name, contenders, partial(train, model), limit=1800) for name, model in MODELS.items()]
