"""Fused kernels for DenseNet and VGG, as drop-in replacements for torchvision's models."""

from typing import Any

from . import nn
from .kernels.tuning_file import TuningWarning
from .mode import FusionError, FusionWarning, fusion
from .models.densenet import DenseNet, DenseNet121, DenseNet161, DenseNet169, DenseNet201, DenseNet264
from .models.vgg import VGG, VGG11, VGG11_BN, VGG13, VGG13_BN, VGG16, VGG16_BN, VGG19, VGG19_BN, make_layers
from .models.weights import torchvision_enum
from .nn.acceleration import accelerate
from .nn.explanation import explain
from .nn.extractor import FeatureExtractor
from .tuning.tuner import tune
from .version import VERSION

__version__ = VERSION

densenet121, densenet161, densenet169 = DenseNet121, DenseNet161, DenseNet169
densenet201, densenet264 = DenseNet201, DenseNet264
vgg11, vgg13, vgg16, vgg19 = VGG11, VGG13, VGG16, VGG19
vgg11_bn, vgg13_bn, vgg16_bn, vgg19_bn = VGG11_BN, VGG13_BN, VGG16_BN, VGG19_BN

__all__ = [
    "VGG", "VGG11", "VGG11_BN", "VGG13", "VGG13_BN", "VGG16", "VGG16_BN", "VGG19", "VGG19_BN",
    "DenseNet", "DenseNet121", "DenseNet161", "DenseNet169", "DenseNet201", "DenseNet264",
    "FeatureExtractor", "FusionError", "FusionWarning", "TuningWarning", "accelerate",
    "densenet121", "densenet161", "densenet169", "densenet201", "densenet264",
    "explain", "fusion", "make_layers", "nn", "tune",
    "vgg11", "vgg11_bn", "vgg13", "vgg13_bn", "vgg16", "vgg16_bn", "vgg19", "vgg19_bn",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """`VGG16_Weights` and the like are torchvision's own enums."""
    if name.endswith("_Weights") and name.removesuffix("_Weights") in set(__all__) - {"DenseNet264", "DenseNet", "VGG"}:
        return torchvision_enum(name)
    raise AttributeError(f"module 'bbkernels' has no attribute {name!r}")
