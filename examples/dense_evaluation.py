"""Classifies an uncropped photo as the VGG paper tests (section 3.2): averaged over positions, flips and scales."""

from collections.abc import Sequence

import skimage.data
import torch
import torch.nn.functional as F
from torch import Tensor

import bbkernels

#: The photo's shorter side. For a network trained at the scale S, the paper tests at S - 32, S and S + 32.
SCALES = (224, 256, 288)


def rescaled(photos: Tensor, shorter_side: int) -> Tensor:
    size = [round(side * shorter_side / min(photos.shape[2:])) for side in photos.shape[2:]]
    return F.interpolate(photos, size, mode="bilinear", antialias=True)


@torch.no_grad()
def probabilities(model: bbkernels.VGG, photos: Tensor, scales: Sequence[int] = SCALES) -> Tensor:
    """[batch, classes]. Positions are averaged before the softmax, flips and scales after it."""
    views = []
    for scale in scales:
        images = rescaled(photos, scale)
        for view in (images, images.flip(3)):
            views.append(model.score_map(view).mean((2, 3)).softmax(1))
    return torch.stack(views).mean(0)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    vgg = bbkernels.VGG16(weights="timm/vgg16.tv_in1k").to(device).eval()
    cat = torch.tensor(skimage.data.chelsea()) / 255
    cat = (cat - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    best = probabilities(vgg, cat.permute(2, 0, 1)[None].to(device))[0].topk(3)
    names = bbkernels.VGG16_Weights.DEFAULT.meta["categories"]
    for probability, index in zip(best.values, best.indices, strict=True):
        print(f"{probability:.1%} {names[index]}")
