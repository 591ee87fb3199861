"""DenseNet (Huang et al., "Densely Connected Convolutional Networks", arXiv:1608.06993)."""

from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..nn import DenseBlock, FusedSequential, Transition, dispatch
from ..nn.head import HEADS, global_pool
from ..nn.layers import layers_for
from ..nn.memo import Stage
from ..nn.reader import Children, Reader
from ..nn.runs import named, why_not_plain
from ..private import children_of
from .docstrings import inherit_args
from .weights import Checkpoint, Weights, count_classes


class DenseNet(nn.Module):
    """Any DenseNet. The positional arguments are torchvision's.

    Args:
        growth_rate: channels that each layer adds.
        block_config: layers in each block.
        num_init_features: channels that the stem makes.
        bn_size: a bottleneck's channels, as a multiple of the growth rate.
        drop_rate: the probability of dropout after each layer.
        num_classes: outputs of the classifier.
        memory_efficient: whether to save memory by recomputing the bottlenecks in the backward pass.
        compression: the share of channels that a transition keeps.
        bottleneck: whether a layer narrows by a 1x1 convolution first.
        stem: "imagenet" (7x7 at stride 2, BN, ReLU, max pool) or "cifar" (a 3x3 convolution alone).
        in_channels: channels of the image.
        spatial_dims: 2 for images, 3 for volumes, or 1 for signals.
    """

    __constants__ = ("spatial_dims",)
    spatial_dims = 2  # for a pickle that has none

    def __init__(
        self,
        growth_rate: int = 32,
        block_config: Sequence[int] = (6, 12, 24, 16),
        num_init_features: int = 64,
        bn_size: int = 4,
        drop_rate: float = 0,
        num_classes: int = 1000,
        memory_efficient: bool = False,
        *,
        compression: float = 0.5,
        bottleneck: bool = True,
        stem: str = "imagenet",
        in_channels: int = 3,
        spatial_dims: int = 2,
    ) -> None:
        super().__init__()
        if stem not in ("imagenet", "cifar"):
            raise ValueError(f"stem is {stem!r}; expected 'imagenet' or 'cifar'")
        if not 0 < compression <= 1:
            raise ValueError(f"compression is {compression}; expected more than 0 and at most 1")
        layers = layers_for(spatial_dims)
        self.spatial_dims = spatial_dims
        features = FusedSequential()
        self.features = features
        width = num_init_features
        if stem == "cifar":
            features.conv0 = layers.conv(in_channels, width, 3, padding=1, bias=False)
        else:
            features.conv0 = layers.conv(in_channels, width, 7, stride=2, padding=3, bias=False)
            features.norm0 = layers.norm(width)
            features.relu0 = nn.ReLU(inplace=True)
            features.pool0 = layers.max_pool(3, stride=2, padding=1)
        for number, depth in enumerate(block_config, 1):
            block = DenseBlock(
                depth,
                width,
                bn_size,
                growth_rate,
                drop_rate,
                memory_efficient,
                bottleneck=bottleneck,
                spatial_dims=spatial_dims,
            )
            features.add_module(f"denseblock{number}", block)
            width += depth * growth_rate
            if number < len(block_config):
                kept = int(width * compression)
                features.add_module(f"transition{number}", Transition(width, kept, spatial_dims=spatial_dims))
                width = kept
        features.norm5 = layers.norm(width)
        self.classifier = nn.Linear(width, num_classes)
        for module in self.modules():
            if isinstance(module, layers.conv):
                nn.init.kaiming_normal_(module.weight)
        nn.init.zeros_(self.classifier.bias)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.classifier(torch.flatten(self._pooled(x), 1))
        return out

    def _with_head(self) -> Children:
        return named("features", children_of(self.features)) + HEADS[self.spatial_dims]

    def _pooled(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 - TorchScript skips only this form
            if type(self.features) is FusedSequential and not (
                dispatch.bypassed(x) or why_not_plain("features", self.features, Reader())
            ):
                # The memo is kept in `features`, so that it goes if they are replaced.
                stage = Stage(self.features, "with the head", self._with_head, dispatch.find_any)
                out, pending_format = dispatch.ContainerCall(self).stage(stage, self._with_head(), x)
                return dispatch.formatted(out, pending_format)
        return global_pool(F.relu(self.features(x), inplace=True), self.spatial_dims)


class NamedDenseNet(DenseNet):
    """One of the paper's ImageNet networks.

    Args:
        weights: the checkpoint to load: a torchvision enum or its name, such as "DEFAULT"; a Hugging Face id,
            such as "timm/densenet121.tv_in1k"; or a path. None leaves the weights random.
        progress: whether a download from torchvision shows a progress bar.
        pretrained: torchvision's older way to ask for `weights="IMAGENET1K_V1"`.
        num_classes: outputs of the classifier. None means as many as the checkpoint has, or else 1000.
        drop_rate: the probability of dropout after each layer.
        memory_efficient: whether to save memory by recomputing the bottlenecks in the backward pass.
        bn_size: a bottleneck's channels, as a multiple of the growth rate.
        compression: the share of channels that a transition keeps.
        bottleneck: whether a layer narrows by a 1x1 convolution first.
        stem: "imagenet" (7x7 at stride 2, BN, ReLU, max pool) or "cifar" (a 3x3 convolution alone).
        in_channels: channels of the image.
        spatial_dims: 2 for images, 3 for volumes, or 1 for signals.
    """

    _shape: ClassVar[tuple[int, tuple[int, ...], int]]

    def __init__(
        self,
        weights: Weights = None,
        progress: bool = True,
        *,
        pretrained: bool = False,
        num_classes: int | None = None,
        drop_rate: float = 0,
        memory_efficient: bool = False,
        bn_size: int = 4,
        compression: float = 0.5,
        bottleneck: bool = True,
        stem: str = "imagenet",
        in_channels: int = 3,
        spatial_dims: int = 2,
    ) -> None:
        checkpoint = Checkpoint.find(type(self), weights, pretrained, progress)
        if checkpoint:
            checkpoint = checkpoint.with_plain_head()
        if num_classes is None:
            num_classes = count_classes(checkpoint, head="classifier")
        super().__init__(
            *self._shape,
            bn_size=bn_size,
            drop_rate=drop_rate,
            num_classes=num_classes,
            memory_efficient=memory_efficient,
            compression=compression,
            bottleneck=bottleneck,
            stem=stem,
            in_channels=in_channels,
            spatial_dims=spatial_dims,
        )
        if checkpoint:
            checkpoint.load_into(self)


@inherit_args
class DenseNet121(NamedDenseNet):
    """DenseNet-121: blocks of 6, 12, 24 and 16 layers, at a growth rate of 32."""

    _shape = 32, (6, 12, 24, 16), 64


@inherit_args
class DenseNet161(NamedDenseNet):
    """DenseNet-161: blocks of 6, 12, 36 and 24 layers, at a growth rate of 48."""

    _shape = 48, (6, 12, 36, 24), 96


@inherit_args
class DenseNet169(NamedDenseNet):
    """DenseNet-169: blocks of 6, 12, 32 and 32 layers, at a growth rate of 32."""

    _shape = 32, (6, 12, 32, 32), 64


@inherit_args
class DenseNet201(NamedDenseNet):
    """DenseNet-201: blocks of 6, 12, 48 and 32 layers, at a growth rate of 32."""

    _shape = 32, (6, 12, 48, 32), 64


@inherit_args
class DenseNet264(NamedDenseNet):
    """DenseNet-264: blocks of 6, 12, 64 and 48 layers, at a growth rate of 32. torchvision has no weights for it."""

    _shape = 32, (6, 12, 64, 48), 64
