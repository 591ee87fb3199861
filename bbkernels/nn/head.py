"""DenseNet's last ReLU and pool. torchvision calls them as functions; as modules they can join the last run."""

import torch.nn.functional as F
from torch import Tensor, nn


class HeadReLU(nn.Module):
    """Not an nn.ReLU, since a patch of that class does not reach torchvision's head either."""

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x, inplace=True)


class HeadPool(nn.Module):
    output_size = 1

    def __init__(self, spatial_dims: int) -> None:
        super().__init__()
        self.spatial_dims = spatial_dims

    def forward(self, x: Tensor) -> Tensor:
        return global_pool(x, self.spatial_dims)


def global_pool(x: Tensor, spatial_dims: int) -> Tensor:
    if spatial_dims == 2:
        return F.adaptive_avg_pool2d(x, (1, 1))
    return F.adaptive_avg_pool3d(x, (1, 1, 1)) if spatial_dims == 3 else F.adaptive_avg_pool1d(x, 1)


#: By the number of spatial axes.
HEADS: dict[int, list[tuple[str, nn.Module]]] = {
    rank: [("relu", HeadReLU()), ("avgpool", HeadPool(rank))] for rank in (1, 2, 3)
}
