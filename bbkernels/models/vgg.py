"""VGG (Simonyan and Zisserman, "Very Deep Convolutional Networks", arXiv:1409.1556)."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from ..nn import FusedSequential, dispatch
from ..nn.obstacles import why_intercepted
from ..nn.reader import Reader
from ..nn.runs import why_not_plain
from ..nn.settings import per_axis
from . import windows
from .docstrings import inherit_args
from .weights import Checkpoint, Weights, count_classes

#: A layer is a number of 3x3 filters, a pair of filters and size, "M" for a max pool, or "LRN".
Layer = int | tuple[int, int] | str
WIDTHS = (64, 128, 256, 512, 512)
#: The sizes of the filters in each stage, from the paper's table.
STAGES = {
    "A": ("3", "3", "33", "33", "33"),
    "B": ("33", "33", "33", "33", "33"),
    "C": ("33", "33", "331", "331", "331"),
    "D": ("33", "33", "333", "333", "333"),
    "E": ("33", "33", "3333", "3333", "3333"),
}


def configuration(letter: str) -> list[Layer]:
    """The layers in one column of the paper's table."""
    if letter == "A-LRN":
        first, *rest = configuration("A")
        return [first, "LRN", *rest]
    if letter not in STAGES:
        raise ValueError(f"cfg is {letter!r}; expected a list of layers or one of {', '.join(STAGES)}, A-LRN")
    layers: list[Layer] = []
    for width, sizes in zip(WIDTHS, STAGES[letter], strict=True):
        layers += [(width, int(size)) for size in sizes]
        layers.append("M")
    return layers


def local_response_norm() -> nn.LocalResponseNorm:
    """With the constants of Krizhevsky et al. (2012, section 3.3), as in the paper."""
    size = 5
    # Their alpha multiplies the sum of the squares, and PyTorch's their mean.
    return nn.LocalResponseNorm(size, alpha=1e-4 * size, beta=0.75, k=2.0)


def make_layers(cfg: Sequence[Layer] | str, batch_norm: bool = False, in_channels: int = 3) -> FusedSequential:
    """The `features` of a VGG.

    Args:
        cfg: a column of the paper's table, "A" to "E" or "A-LRN", or a list like [64, "M", 128, (128, 1), "M"]. A
            number is that many 3x3 filters, a pair is filters and their size, "M" is a 2x2 max pool, and "LRN" is
            local response normalization.
        batch_norm: whether a BatchNorm2d follows each convolution.
        in_channels: channels of the image.
    """
    if isinstance(cfg, str):
        cfg = configuration(cfg)
    layers = FusedSequential()
    for layer in cfg:
        if layer == "M":
            layers.append(nn.MaxPool2d(kernel_size=2, stride=2))
            continue
        if layer == "LRN":
            layers.append(local_response_norm())
            continue
        if isinstance(layer, str):
            raise ValueError(
                f"cfg holds {layer!r}; expected 'M', 'LRN', a number of filters, or a pair of filters and size"
            )
        width, size = layer if isinstance(layer, tuple) else (layer, 3)
        layers.append(nn.Conv2d(in_channels, width, size, padding=size // 2))
        if batch_norm:
            layers.append(nn.BatchNorm2d(width))
        layers.append(nn.ReLU(inplace=True))
        in_channels = width
    return layers


class VGG(nn.Module):
    """Any VGG, with torchvision's arguments.

    Args:
        features: the convolutional layers, which end in 512 channels, as `make_layers` gives them. A plain
            `nn.Sequential` becomes a `FusedSequential`, in place.
        num_classes: outputs of the classifier.
        init_weights: whether to initialize as torchvision does, `features` included.
        dropout: the probability of dropout in the classifier.
    """

    def __init__(
        self, features: nn.Module, num_classes: int = 1000, init_weights: bool = True, dropout: float = 0.5
    ) -> None:
        super().__init__()
        if type(features) is nn.Sequential:
            features.__class__ = FusedSequential
        self.features = features
        self.avgpool = nn.AdaptiveAvgPool2d((7, 7))
        self.classifier = nn.Sequential(
            nn.Linear(512 * 7 * 7, 4096),
            nn.ReLU(True),
            nn.Dropout(dropout),
            nn.Linear(4096, 4096),
            nn.ReLU(True),
            nn.Dropout(dropout),
            nn.Linear(4096, num_classes),
        )
        if not init_weights:
            return
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
            elif isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, 0, 0.01)
            elif isinstance(module, nn.BatchNorm2d):
                nn.init.ones_(module.weight)
            else:
                continue
            if module.bias is not None:
                nn.init.zeros_(module.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self._classify(self.features(x))

    def score_map(self, x: Tensor) -> Tensor:
        """Apply the classifier as convolutions over a whole image, and return [batch, classes, rows, columns].

        There are `height // 32 - 6` rows and `width // 32 - 6` columns. At 224x224 the one position holds `model(x)`.

        Args:
            x: a batch of images, each at least 224 high and 224 wide.
        """
        windows.check_image(x)
        windows.check_classifier(self.features, self.avgpool, self.classifier)
        features = self.features(x)
        windows.check_stride(x, features)
        return windows.classify_windows(self._classify, features)

    def _classify(self, features: Tensor) -> Tensor:
        out: Tensor = self.classifier(torch.flatten(self._pooled(features), 1))
        return out

    def _pooled(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 - TorchScript skips only this form
            if not dispatch.bypassed(x) and changes_nothing(self.avgpool, x):
                return x
        out: Tensor = self.avgpool(x)
        return out


def changes_nothing(pool: nn.Module, x: Tensor) -> bool:
    """At 224x224 the adaptive pool is a slow copy."""
    plain = type(pool) is nn.AdaptiveAvgPool2d and not why_not_plain("avgpool", pool, Reader())
    if not plain or why_intercepted(x):
        return False
    return (x.shape[-2], x.shape[-1]) == per_axis(Reader().setting(pool, "output_size"), 2, least=1)


class NamedVGG(VGG):
    """One of the paper's networks.

    Args:
        weights: the checkpoint to load: a torchvision enum or its name, such as "DEFAULT"; a Hugging Face id,
            such as "timm/vgg16.tv_in1k"; or a path. None leaves the weights random.
        progress: whether a download from torchvision shows a progress bar.
        pretrained: torchvision's older way to ask for `weights="IMAGENET1K_V1"`.
        num_classes: outputs of the classifier. None means as many as the checkpoint has, or else 1000.
        init_weights: whether to initialize as torchvision does, rather than by each layer's default. It is
            ignored when a checkpoint is loaded.
        dropout: the probability of dropout in the classifier.
    """

    _shape: ClassVar[tuple[str, bool]]

    def __init__(
        self,
        weights: Weights = None,
        progress: bool = True,
        *,
        pretrained: bool = False,
        num_classes: int | None = None,
        init_weights: bool = True,
        dropout: float = 0.5,
    ) -> None:
        checkpoint = Checkpoint.find(type(self), weights, pretrained, progress)
        if checkpoint:
            init_weights = False
        if num_classes is None:
            num_classes = count_classes(checkpoint, head="classifier.6")
        super().__init__(make_layers(*self._shape), num_classes=num_classes, init_weights=init_weights, dropout=dropout)
        if checkpoint:
            checkpoint.load_into(self)


@inherit_args
class VGG11(NamedVGG):
    """VGG-11, the paper's configuration A."""

    _shape = "A", False


@inherit_args
class VGG13(NamedVGG):
    """VGG-13, the paper's configuration B."""

    _shape = "B", False


@inherit_args
class VGG16(NamedVGG):
    """VGG-16, the paper's configuration D."""

    _shape = "D", False


@inherit_args
class VGG19(NamedVGG):
    """VGG-19, the paper's configuration E."""

    _shape = "E", False


@inherit_args
class VGG11_BN(NamedVGG):
    """VGG-11, the paper's configuration A, with batch normalization."""

    _shape = "A", True


@inherit_args
class VGG13_BN(NamedVGG):
    """VGG-13, the paper's configuration B, with batch normalization."""

    _shape = "B", True


@inherit_args
class VGG16_BN(NamedVGG):
    """VGG-16, the paper's configuration D, with batch normalization."""

    _shape = "D", True


@inherit_args
class VGG19_BN(NamedVGG):
    """VGG-19, the paper's configuration E, with batch normalization."""

    _shape = "E", True
