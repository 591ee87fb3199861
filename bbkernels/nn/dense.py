"""Dense blocks. Their layers' own `forward` is the stock path; a block fuses them all at once."""

from collections import OrderedDict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import private
from . import dispatch
from .layers import layers_for
from .patched import call_patched
from .recompute import can_recompute, recomputed
from .stock import keeps_forward


class PlainLayer(nn.Module):
    """BN-ReLU-3x3 on all the features so far."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        drop_rate: float,
        memory_efficient: bool,
        kernel_size: int = 3,
        *,
        spatial_dims: int = 2,
    ) -> None:
        super().__init__()
        layers = layers_for(spatial_dims)
        self.norm1 = layers.norm(in_channels)
        self.relu1 = nn.ReLU(inplace=True)
        self.conv1 = layers.conv(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
        self.drop_rate = float(drop_rate)
        self.memory_efficient = memory_efficient

    def first_conv(self, features: list[Tensor]) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 - TorchScript skips only this form
            if self.memory_efficient and can_recompute(features):
                return recomputed([self.norm1, self.relu1, self.conv1], features)
        out: Tensor = self.conv1(self.relu1(self.norm1(torch.cat(features, 1))))
        return out

    def second_conv(self, x: Tensor) -> Tensor:
        return x

    def forward(self, input: Tensor | list[Tensor]) -> Tensor:
        out = self.second_conv(self.first_conv(input if isinstance(input, list) else [input]))
        return F.dropout(out, self.drop_rate, self.training) if self.drop_rate > 0 else out


class DenseLayer(PlainLayer):
    """BN-ReLU-1x1 into a bottleneck of `bn_size * growth_rate` channels, then BN-ReLU-3x3."""

    def __init__(
        self,
        num_input_features: int,
        growth_rate: int,
        bn_size: int,
        drop_rate: float,
        memory_efficient: bool = False,
        *,
        spatial_dims: int = 2,
    ) -> None:
        super().__init__(
            num_input_features,
            bn_size * growth_rate,
            drop_rate,
            memory_efficient,
            kernel_size=1,
            spatial_dims=spatial_dims,
        )
        layers = layers_for(spatial_dims)
        self.norm2 = layers.norm(bn_size * growth_rate)
        self.relu2 = nn.ReLU(inplace=True)
        self.conv2 = layers.conv(bn_size * growth_rate, growth_rate, 3, padding=1, bias=False)

    def second_conv(self, x: Tensor) -> Tensor:
        out: Tensor = self.conv2(self.relu2(self.norm2(x)))
        return out


@private.state_dict_version(2)
class DenseBlock(nn.ModuleDict):
    """Layers that each add `growth_rate` channels to everything before them.

    Fused, they share one buffer, so no concatenation is copied. The children are `denselayer1` and so on.

    Args:
        num_layers: layers in the block.
        num_input_features: channels of the input.
        bn_size: a bottleneck's channels, as a multiple of the growth rate.
        growth_rate: channels that each layer adds.
        drop_rate: the probability of dropout after each layer.
        memory_efficient: whether to save memory by recomputing the bottlenecks in the backward pass.
        bottleneck: whether a layer narrows by a 1x1 convolution first.
        spatial_dims: 2 for images, 3 for volumes, or 1 for signals.
    """

    _stands_for = None  # but for the classes that `accelerate` derives from this one

    def __init__(
        self,
        num_layers: int,
        num_input_features: int,
        bn_size: int = 4,
        growth_rate: int = 32,
        drop_rate: float = 0.0,
        memory_efficient: bool = False,
        *,
        bottleneck: bool = True,
        spatial_dims: int = 2,
    ) -> None:
        super().__init__()
        if growth_rate < 1 or bn_size < 1 or not 0 <= drop_rate <= 1:
            raise ValueError(
                "Expected a positive growth_rate and bn_size, and a drop_rate from 0 to 1; "
                f"got {growth_rate}, {bn_size} and {drop_rate}"
            )
        for index in range(num_layers):
            width = num_input_features + index * growth_rate
            if bottleneck:
                layer: PlainLayer = DenseLayer(
                    width, growth_rate, bn_size, drop_rate, memory_efficient, spatial_dims=spatial_dims
                )
            else:
                layer = PlainLayer(width, growth_rate, drop_rate, memory_efficient, spatial_dims=spatial_dims)
            self.add_module(f"denselayer{index + 1}", layer)

    def stock_forward(self, init_features: Tensor) -> Tensor:
        features = [init_features]
        for layer in self.values():
            features.append(layer(features))
        return torch.cat(features, 1)

    def forward(self, init_features: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if self._stands_for is not None and not keeps_forward(self._stands_for):
                return call_patched(self, init_features)
            if not dispatch.bypassed(init_features):
                return dispatch.run_block(self, init_features, concatenates=False)
        return self.stock_forward(init_features)


class SequentialDenseBlock(nn.Sequential):
    """What `accelerate` makes of a block whose layers do their own concatenation."""

    _stands_for = nn.Sequential

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):  # a derived class's constructor takes sizes, not layers
            return SequentialDenseBlock(OrderedDict(private.children_of(self)[index]))
        return super().__getitem__(index)

    def stock_forward(self, input: Tensor) -> Tensor:
        for layer in self:
            input = layer(input)
        return input

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if not keeps_forward(self._stands_for):
                return call_patched(self, input)
            if not dispatch.bypassed(input):
                return dispatch.run_block(self, input, concatenates=True)
        return self.stock_forward(input)
