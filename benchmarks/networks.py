"""The benchmarks' networks that are not among our named models, with random weights."""

from collections.abc import Callable, Sequence

from torch import nn

import bbkernels


def reflecting(widths: Sequence[int | None], between: Callable[[], nn.Module]) -> list[nn.Module]:
    """Layers as in AdaIN (Huang and Belongie, 2017). A width of None stands for `between()`."""
    layers: list[nn.Module] = []
    inputs = widths[0] or 0
    for width in widths[1:]:
        layers += [between()] if width is None else [nn.ReflectionPad2d(1), nn.Conv2d(inputs, width, 3), nn.ReLU()]
        inputs = width or inputs
    return layers


def adain_encoder() -> nn.Sequential:
    widths = [3, 64, 64, None, 128, 128, None, 256, 256, 256, 256, None, 512]
    return nn.Sequential(nn.Conv2d(3, 3, 1), *reflecting(widths, lambda: nn.MaxPool2d(2, 2, ceil_mode=True)))


def adain_decoder() -> nn.Sequential:
    widths = [512, 256, None, 256, 256, 256, 128, None, 128, 64, None, 64, 3]
    return nn.Sequential(*reflecting(widths, lambda: nn.Upsample(scale_factor=2))[:-1])


def ssd_backbone() -> nn.Module:
    from torchvision.models.detection import ssd300_vgg16  # noqa: PLC0415 - torchvision takes seconds to import

    backbone: nn.Module = ssd300_vgg16(weights_backbone=None).backbone
    return backbone


def alexnet_features() -> nn.Module:
    """LPIPS's default backbone."""
    from torchvision.models import alexnet  # noqa: PLC0415

    features: nn.Module = alexnet().features
    return features


def with_frozen_norms(model: nn.Module) -> nn.Module:
    """As detection backbones are built."""
    from torchvision.ops import FrozenBatchNorm2d  # noqa: PLC0415

    for name, child in model.named_children():
        if isinstance(child, nn.BatchNorm2d):
            norm = FrozenBatchNorm2d(child.num_features).to(child.weight.device)
            norm.load_state_dict(child.state_dict())
            setattr(model, name, norm)
        else:
            with_frozen_norms(child)
    return model


#: By `Case.model`. Each goes through `accelerate`.
NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "densenet121-3d": lambda: bbkernels.DenseNet121(spatial_dims=3, in_channels=1),  # the layers of MONAI's
    "densenet121-frozen": lambda: with_frozen_norms(bbkernels.DenseNet121()),
    "ssd300": ssd_backbone,
    "adain": lambda: nn.Sequential(adain_encoder(), adain_decoder()),
    "alexnet": alexnet_features,
}
