"""Recovers a photo from noise by lowering its LPIPS distance. It needs `pip install lpips scikit-image`.

The package is used as it is. Our kernels compute its VGG, and Inductor's the distance between the feature maps.
"""

import lpips
import skimage.data
import torch
from torch import Tensor, nn


def recover(distance: nn.Module, photo: Tensor, steps: int) -> list[float]:
    compiled = torch.compile(distance.eval().requires_grad_(False), backend="bbkernels")
    image = (0.1 * torch.randn_like(photo)).requires_grad_()
    optimizer = torch.optim.Adam([image], 0.05)
    losses = []
    for _ in range(steps):
        loss = compiled(image, photo).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    cat = torch.tensor(skimage.data.chelsea(), device=device).permute(2, 0, 1)[None] / 127.5 - 1
    history = recover(lpips.LPIPS(net="vgg").to(device), cat, 200 if device == "cuda" else 10)
    print(f"The distance fell from {history[0]:.3f} to {history[-1]:.3f}")
