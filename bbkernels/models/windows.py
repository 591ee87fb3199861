"""Slides a VGG's classifier over a large image's features, as in section 3.2 of the paper.

The paper turns the first linear layer into a 7x7 convolution, and the others into 1x1 convolutions. That is the same as
calling the classifier on each 7x7 window. Done so, its weights need no copy, and its hooks and other layers are obeyed.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

#: The side of the image that the classifier was made for, and of that image's features.
IMAGE_SIDE = 224
WINDOW_SIDE = 7
STRIDE = IMAGE_SIDE // WINDOW_SIDE
KEEP_CHANNELS = (nn.BatchNorm2d, nn.ReLU, nn.LocalResponseNorm, nn.MaxPool2d)


def check_image(x: Tensor) -> None:
    if x.dim() != 4:
        raise ValueError(f"score_map takes [batch, channels, height, width], but got the shape {list(x.shape)}")
    height, width = x.shape[2:]
    if min(height, width) < IMAGE_SIDE:
        raise ValueError(
            f"The image is {height}x{width}, but score_map needs at least {IMAGE_SIDE}x{IMAGE_SIDE}. Scale it up"
        )


def layers_of(module: nn.Module) -> list[nn.Module]:
    return list(module) if isinstance(module, nn.Sequential) else [module]


def check_classifier(features: nn.Module, pool: nn.Module, classifier: nn.Module) -> None:
    """Before anything runs. Layers that do not tell their sizes are left to PyTorch's own checks."""
    first = next((layer for layer in layers_of(classifier) if not isinstance(layer, nn.Dropout)), None)
    if isinstance(first, nn.Conv2d):
        raise ValueError("The classifier begins with a Conv2d, but is given flat features. Begin it with an nn.Linear")
    last = next((layer for layer in reversed(layers_of(features)) if not isinstance(layer, KEEP_CHANNELS)), None)
    if type(last) is not nn.Conv2d or type(pool) is not nn.AdaptiveAvgPool2d or type(first) is not nn.Linear:
        return
    size: Any = pool.output_size
    rows, columns = (side or WINDOW_SIDE for side in (size if isinstance(size, tuple | list) else (size, size)))
    if first.in_features != last.out_channels * rows * columns:
        raise ValueError(
            f"The classifier takes {first.in_features} features, but a window has {last.out_channels} channels of "
            f"{rows}x{columns}. Give its first layer {last.out_channels * rows * columns} inputs"
        )


def check_stride(x: Tensor, features: Tensor) -> None:
    """At any other stride a window would not stand for a 224x224 image. Pools may round either way."""
    sides = zip(x.shape[2:], features.shape[2:], strict=True)
    if any(abs(after * STRIDE - before) >= STRIDE for before, after in sides):
        raise ValueError(
            f"The features of a {x.shape[2]}x{x.shape[3]} image are {features.shape[2]}x{features.shape[3]}, but "
            f"score_map needs them {STRIDE} times smaller, as after five max pools"
        )


def classify_windows(classify: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
    """[batch, classes, rows, columns], with a row and a column for each place where a window fits."""
    windows = features.unfold(2, WINDOW_SIDE, 1).unfold(3, WINDOW_SIDE, 1)
    windows = windows.movedim(1, 3)  # [batch, rows, columns, channels, 7, 7]
    places = windows.shape[:3]
    scores = classify(windows.flatten(0, 2))
    if not isinstance(scores, Tensor) or scores.shape[:-1] != (places[0] * places[1] * places[2],):
        found = f"the shape {list(scores.shape)}" if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
        raise ValueError(f"The classifier returned {found}, but score_map needs one row of scores for each input")
    return scores.reshape(*places, scores.shape[1]).movedim(3, 1).contiguous()
