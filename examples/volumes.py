"""Trains a 3-D DenseNet to tell whether a noisy volume holds a bright cube.

MONAI's network takes its place as `bbkernels.accelerate(monai.networks.nets.DenseNet121(3, 1, 2))`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import bbkernels


def scans(batch: int, size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Noise, with a bright cube in the volumes of class 1."""
    volumes, labels = torch.randn(batch, 1, size, size, size, device=device), torch.arange(batch, device=device) % 2
    cube = slice(size // 4, 3 * size // 4)
    volumes[1::2, :, cube, cube, cube] += 3
    return volumes, labels


def train(model: nn.Module, batch: int, size: int, steps: int) -> list[float]:
    device = next(model.parameters()).device
    on_gpu = device.type == "cuda"
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler(device.type, enabled=on_gpu)
    losses = []
    for step in range(steps):
        volumes, labels = scans(batch, size, device)
        with torch.autocast(device.type, torch.float16, enabled=on_gpu):  # a T4 has no bfloat16
            loss = F.cross_entropy(model(volumes), labels)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
        print(f"step {step}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    densenet = bbkernels.DenseNet121(spatial_dims=3, in_channels=1, num_classes=2)
    if torch.cuda.is_available():
        train(densenet.cuda(), batch=8, size=96, steps=20)
    else:
        train(densenet, batch=4, size=32, steps=5)
