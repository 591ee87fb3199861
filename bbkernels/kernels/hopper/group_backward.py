"""The backward passes of two dense layers' 1x1 convolutions, in one pass over the channels that both read."""

from typing import Any

from torch import Tensor

from .. import filters
from ..builder import Builder
from ..chip import Chip
from ..operands import as_planes, pixels
from ..problems import ConvBackwardProblem, GroupProblem
from ..sizes import ceil_div
from ..specs import Spec
from . import dense_backward
from .common import images, launch, split_count
from .dense_backward import BLOCK_CHANNELS, Options

#: What the names of each layer's arguments start with. The registers hold no more than two weight gradients.
PREFIXES = ("first_", "second_")


def configurations(problem: GroupProblem[Spec], chip: Chip) -> list[Options]:
    """It takes a pair of whatever 1x1 convolutions `hopper_dense_backward` takes, if both or neither are frozen."""
    if len(problem.convs) != len(PREFIXES) or any(conv.filter.size != 1 for conv in problem.convs):
        return []
    first, second = problem.convs
    if (first.weight_gradient is None) != (second.weight_gradient is None):
        return []
    return dense_backward.configurations(first, chip) if dense_backward.configurations(second, chip) else []


def layer_arguments(builder: Builder, conv: ConvBackwardProblem, splits: int) -> dict[str, Any]:
    weight, correction, affine = conv.filter.weight, conv.correction, conv.into.activation.affine
    assert affine is not None
    return {
        **images(gradient=conv.gradient, y=correction.x if correction else None),
        "correction": correction.terms if correction else None,
        "salt": correction.salt if correction else 0,
        "weight": builder.packed(weight, filters.backward_layout(weight), conv.math),
        "affine": affine,
        "affine_pitch": affine.stride(0),
        "sums": builder.sums(conv.into, splits),
        "partials": builder.weight_partials(conv.weight_gradient, filters.backward_layout, splits),
    }


def record(builder: Builder, group: GroupProblem, options: Options) -> list[Tensor | None]:
    into = group.convs[0].into
    channels = into.shape[1]
    batch, height, width = as_planes(into.shape)
    shares = ceil_div(pixels(into.shape), options.least_pixels)
    splits = split_count(shares, ceil_div(channels, BLOCK_CHANNELS), builder.chip)
    layers = {
        prefix + name: value
        for prefix, conv in zip(PREFIXES, group.convs, strict=True)
        for name, value in layer_arguments(builder, conv, splits).items()
    }
    launch(
        builder,
        "hopper_group_backward",
        **layers,
        **images(x=into.x, out=into.tensor),
        channels=channels,
        accumulate=into.accumulate,
        batch=batch,
        height=height,
        width=width,
        splits=splits,
        backwards=builder.turn_around(),
    )
    return [layers[f"{prefix}sums"] for prefix in PREFIXES]
