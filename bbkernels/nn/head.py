"""DenseNet's last ReLU and pool. torchvision calls them as functions; as modules they can join the last run."""

import torch.nn.functional as F
from torch import Tensor, nn


class HeadReLU(nn.Module):
    """Not an nn.ReLU, since a patch of that class does not reach torchvision's head either."""

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x, inplace=True)


class HeadPool(nn.Module):
    output_size = 1

    def forward(self, x: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(x, (1, 1))


HEAD: list[tuple[str, nn.Module]] = [("relu", HeadReLU()), ("avgpool", HeadPool())]
