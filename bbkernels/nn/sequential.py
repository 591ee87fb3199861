"""The container that fuses its children, and the parts that are built on it."""

from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from .. import private
from . import dispatch
from .layers import layers_for
from .patched import call_patched
from .stock import keeps_forward


class FusedSequential(nn.Sequential):
    """`nn.Sequential` that fuses the runs of children that it knows, and calls the others as they are.

    Args:
        *args: the modules in the order of their calls, or one `OrderedDict` that names them.
    """

    _stands_for = nn.Sequential

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not torch.jit.is_scripting():
            if not keeps_forward(self._stands_for):
                return call_patched(self, input)
            if not dispatch.bypassed(input):
                return dispatch.run_sequence(self, input)
        for module in self:
            input = module(input)
        return input


class SingleRunSequential(FusedSequential):
    """Named children that make one run. A slice of it is a FusedSequential."""

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return FusedSequential(OrderedDict(private.children_of(self)[index]))
        return super().__getitem__(index)


class BNReLUConv2d(SingleRunSequential):
    """`norm`, `relu` and `conv`, a size-keeping convolution.

    Args:
        in_channels: channels of the input.
        out_channels: channels of the output.
        kernel_size: the side of the filters.
        bias: whether the convolution adds a bias.
        spatial_dims: 2 for images, 3 for volumes, or 1 for signals.
    """

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 1, bias: bool = False, *, spatial_dims: int = 2
    ) -> None:
        super().__init__()
        layers = layers_for(spatial_dims)
        self.norm = layers.norm(in_channels)
        self.relu = nn.ReLU(inplace=True)
        self.conv = layers.conv(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=bias)


class Transition(BNReLUConv2d):
    """BN, ReLU, a 1x1 convolution and a 2x2 average pool, between two dense blocks.

    The children are `norm`, `relu`, `conv` and `pool`.

    Args:
        num_input_features: channels of the input.
        num_output_features: channels of the output.
        spatial_dims: 2 for images, 3 for volumes, or 1 for signals.
    """

    def __init__(self, num_input_features: int, num_output_features: int, *, spatial_dims: int = 2) -> None:
        super().__init__(num_input_features, num_output_features, spatial_dims=spatial_dims)
        self.pool = layers_for(spatial_dims).average_pool(kernel_size=2, stride=2)
