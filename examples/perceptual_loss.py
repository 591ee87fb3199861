"""Recovers a photo from noise by matching five feature maps of a frozen VGG-16."""

import skimage.data
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import bbkernels

LAYERS = ["3", "8", "15", "22", "29"]  # the last ReLU of each stage


def recover(features: nn.Module, photo: Tensor, steps: int) -> list[float]:
    extractor = bbkernels.FeatureExtractor(features.eval().requires_grad_(False), LAYERS)
    targets, image = extractor(photo), torch.randn_like(photo).requires_grad_()
    optimizer, losses = torch.optim.Adam([image], 0.1), []
    for _ in range(steps):
        loss = sum(F.mse_loss(feature, targets[name]) for name, feature in extractor(image).items())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    cat = torch.tensor(skimage.data.chelsea(), device=device).permute(2, 0, 1)[None] / 64 - 2
    history = recover(
        bbkernels.VGG16(weights="timm/vgg16.tv_in1k").features.to(device), cat, 200 if device == "cuda" else 10
    )
    print(f"The loss fell from {history[0]:.1f} to {history[-1]:.1f}")
