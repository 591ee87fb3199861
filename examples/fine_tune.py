"""Fine-tunes pretrained DenseNet-121 on grey images: one input channel, a new head and frozen BN."""

import skimage.data
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import bbkernels


def adapt(model: bbkernels.DenseNet, classes: int) -> nn.Module:
    colour = model.features.conv0
    model.features.conv0 = nn.Conv2d(1, colour.out_channels, 7, stride=2, padding=3, bias=False)
    model.features.conv0.weight.data = colour.weight.data.sum(1, keepdim=True)
    model.classifier = nn.Linear(model.classifier.in_features, classes)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval().requires_grad_(False)  # model.train() would undo the eval()
    return model


def crops(photos: Tensor, count: int, size: int) -> tuple[Tensor, Tensor]:
    labels, corners = torch.randint(len(photos), (count,)), torch.randint(photos.shape[-1] - size, (count, 2))
    images = [
        photos[label, :, top : top + size, left : left + size]
        for label, (top, left) in zip(labels, corners, strict=True)
    ]
    return torch.stack(images), labels.to(photos.device)


def fine_tune(model: nn.Module, steps: int, size: int, device: str) -> list[float]:
    """Learns to tell three textures apart."""
    textures = [skimage.data.brick(), skimage.data.grass(), skimage.data.gravel()]
    photos = torch.stack([torch.tensor(texture, device=device)[None] / 64 - 2 for texture in textures])
    optimizer = torch.optim.AdamW([weight for weight in model.to(device).parameters() if weight.requires_grad], 1e-4)
    losses = []
    for _ in range(steps):
        images, labels = crops(photos, 16, size)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    pretrained = bbkernels.DenseNet121(weights="timm/densenet121.tv_in1k")
    history = fine_tune(adapt(pretrained, 3), 20, 96, "cuda" if torch.cuda.is_available() else "cpu")
    print(f"The loss fell from {history[0]:.2f} to {history[-1]:.2f}")
