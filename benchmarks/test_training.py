"""Real training: examples/train_fashion_mnist.py, with bbkernels and with plain PyTorch."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from . import store
from .conftest import skip_if_recorded

EXAMPLE = Path(__file__).parents[1] / "examples" / "train_fashion_mnist.py"
STEPS_PER_POINT = 13


@pytest.mark.parametrize(("name", "model"), [("DenseNet-BC-100", "densenet"), ("VGG-11-BN", "vgg")])
def test_fashion_mnist(name: str, model: str, tmp_path: Path) -> None:
    skip_if_recorded("training", name, "bbkernels", "PyTorch")
    data = ["--data", os.environ["FASHION_MNIST"]] if "FASHION_MNIST" in os.environ else []
    command = [sys.executable, EXAMPLE, "--model", model, "--out", tmp_path / "run.png", *data]
    subprocess.run(command, env=os.environ | {"BBKERNELS_FUSION": "strict"}, check=True)
    for contender, run in json.loads((tmp_path / "run.json").read_text()).items():
        losses = run["losses"]
        run["losses"] = [
            sum(losses[end - STEPS_PER_POINT : end]) / STEPS_PER_POINT
            for end in range(STEPS_PER_POINT, len(losses) + 1, STEPS_PER_POINT)
        ]
        store.save(
            "training",
            name,
            contender,
            {key: [round(x, 3) for x in value] if isinstance(value, list) else value for key, value in run.items()},
        )
