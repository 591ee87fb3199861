"""Classifies photos on the fused kernels, and holds outputs and gradients to the accuracy rule."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import skimage.data
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn
from torchvision.models import DenseNet121_Weights

import bbkernels

from .accuracy import Verdict, judge, projection
from .info import describe

IMAGENET = DenseNet121_Weights.IMAGENET1K_V1
SHOWN_CLASSES = 3


def as_seen(photo: Image.Image) -> Image.Image:
    """Upright and in 8-bit RGB, as a viewer shows it."""
    photo = ImageOps.exif_transpose(photo)
    if photo.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        photo = Image.fromarray((np.asarray(photo) >> 8).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA")).convert("RGB")


def load_photos(paths: Sequence[Path]) -> Tensor:
    photos = [as_seen(Image.open(path)) for path in paths] or [Image.fromarray(skimage.data.chelsea())]
    return torch.stack([IMAGENET.transforms()(photo) for photo in photos])


def load_model(name: str, weights: str | None) -> nn.Module:
    torch.manual_seed(0)
    source = None if weights == "none" else weights or f"timm/{name}.tv_in1k"
    try:
        model: nn.Module = getattr(bbkernels, name)(weights=source)
    except Exception as error:
        raise RuntimeError(
            f"Cannot load {source}: {error}\nFor seeded weights, which need no download, pass --weights none"
        ) from error
    return model


def report(title: str, verdicts: list[Verdict]) -> bool:
    print(f"{title}, against float64:", *verdicts, sep="\n  ", flush=True)
    return all(verdict.passed for verdict in verdicts)


def run(options: argparse.Namespace) -> int:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    x, model = load_photos(options.photos).to(device), load_model(options.model, options.weights).to(device)
    print(
        f"{options.model} on {describe(device)}.",
        "" if on_gpu else "There is no GPU, so this takes about a minute.",
        flush=True,
    )

    logits, verdicts = judge(model.eval(), x)
    for name, scores in zip(options.photos or ["chelsea"], logits.view(len(x), -1).softmax(1), strict=True):
        labels = IMAGENET.meta["categories"] if len(scores) == 1000 else [f"class {i}" for i in range(len(scores))]
        best = scores.topk(min(SHOWN_CLASSES, len(scores)))
        print(f"{name}:", ", ".join(f"{labels[i]} {score:.3f}" for score, i in zip(*best, strict=True)))
    passed = report("Inference in float32", verdicts)

    # In 16 bits, where so many ReLUs flip that their number is steady. In float32 one flip decides the error.
    dtype, size = (torch.bfloat16, 224) if on_gpu else (torch.float16, 64)
    batch = F.interpolate(torch.cat([x[:1], x[:1].flip(3), x[-1:].flip(2), -x[-1:]]), size, mode="area")
    for module in model.modules():
        module.training = not isinstance(module, nn.Dropout)
    passed &= report(
        f"A training step in {str(dtype).removeprefix('torch.')}", judge(model, batch, dtype, projection)[1]
    )
    print("All match." if passed else "MISMATCH: an error is more than twice PyTorch's.")
    return 0 if passed else 1
