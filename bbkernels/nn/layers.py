"""PyTorch's layers for each number of spatial axes."""

from typing import Any, NamedTuple

from torch import nn


class Layers(NamedTuple):
    conv: Any
    norm: Any
    max_pool: Any
    average_pool: Any


LAYERS = {
    1: Layers(nn.Conv1d, nn.BatchNorm1d, nn.MaxPool1d, nn.AvgPool1d),
    2: Layers(nn.Conv2d, nn.BatchNorm2d, nn.MaxPool2d, nn.AvgPool2d),
    3: Layers(nn.Conv3d, nn.BatchNorm3d, nn.MaxPool3d, nn.AvgPool3d),
}


def layers_for(spatial_dims: int) -> Layers:
    if spatial_dims not in LAYERS:
        raise ValueError(f"spatial_dims is {spatial_dims!r}; expected 1, 2 or 3")
    return LAYERS[spatial_dims]
