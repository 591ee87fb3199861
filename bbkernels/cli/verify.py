"""Classifies photos on the fused kernels, and holds outputs and gradients to the accuracy rule."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import skimage.data
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torchvision.models import DenseNet121_Weights

import bbkernels

from ..accuracy import judge, projection
from ..kernels.chip import interpreting
from ..kernels.runtime.gpu import default_device
from ..kernels.runtime.tally import kernels_run
from .info import describe, listed
from .photos import open_photo

IMAGENET = DenseNet121_Weights.IMAGENET1K_V1
SHOWN_CLASSES = 3


def load_photos(paths: Sequence[Path]) -> Tensor:
    photos = [open_photo(path) for path in paths] or [Image.fromarray(skimage.data.chelsea())]
    return torch.stack([IMAGENET.transforms()(photo) for photo in photos])


def load_model(name: str, weights: str | None) -> nn.Module:
    torch.manual_seed(0)
    source = None if weights == "none" else f"timm/{name}.tv_in1k" if weights is None else weights
    try:
        model: nn.Module = getattr(bbkernels, name)(weights=source)
    except Exception as error:
        raise RuntimeError(
            f"Cannot load {source}: {error}\nFor seeded weights, which need no download, pass --weights none"
        ) from error
    return model


def check(
    task: str, model: nn.Module, x: Tensor, dtype: torch.dtype, loss: Callable[[Tensor], Tensor] | None = None
) -> tuple[Tensor, bool]:
    """Prints the verdicts and the kernels that ran. Returns our output, and whether everything passed."""
    with kernels_run() as kernels:
        out, verdicts = judge(model, x, dtype, loss)
    title = f"{task} in {str(dtype).removeprefix('torch.')}, against float64:"
    print(title, *verdicts, f"ran {listed(kernels)}", sep="\n  ", flush=True)
    return out, all(verdict.passed for verdict in verdicts)


def print_classes(names: Sequence[Path | str], logits: Tensor) -> None:
    for name, scores in zip(names, logits.view(len(names), -1).softmax(1), strict=True):
        labels = IMAGENET.meta["categories"] if len(scores) == 1000 else [f"class {i}" for i in range(len(scores))]
        best = scores.topk(min(SHOWN_CLASSES, len(scores)))
        print(f"{name}:", ", ".join(f"{labels[i]} {score:.3f}" for score, i in zip(*best, strict=True)), flush=True)


def run(options: argparse.Namespace) -> int:
    device = default_device()
    x, model = load_photos(options.photos).to(device), load_model(options.model, options.weights).to(device)
    wait = " There is no GPU, so this takes about a minute." if device.type == "cpu" else ""
    print(f"{options.model} on {describe(device)}.{wait}", flush=True)

    # The tuned kernels are those for 16 bits. The interpreter has none of them, and no bfloat16.
    dtypes = [torch.float32] if interpreting() else [torch.bfloat16, torch.float32]
    passed = []
    for dtype in dtypes:
        logits, accurate = check("Inference", model.eval(), x, dtype)
        passed.append(accurate)
        if dtype == dtypes[0]:
            print_classes(options.photos or ["chelsea"], logits)

    # In 16 bits, where so many ReLUs flip that their number is steady. In float32 one flip decides the error.
    dtype = torch.float16 if interpreting() else torch.bfloat16
    size = 64 if device.type == "cpu" else 224
    batch = F.interpolate(torch.cat([x[:1], x[:1].flip(3), x[-1:].flip(2), -x[-1:]]), size, mode="area")
    for module in model.modules():
        module.training = not isinstance(module, nn.Dropout)
    passed.append(check("A training step", model, batch, dtype, projection)[1])
    print("All match." if all(passed) else "MISMATCH: an error is more than twice PyTorch's.")
    return 0 if all(passed) else 1
