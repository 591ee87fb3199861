"""The backward pass of either of a dense layer's convolutions: both gradients and the norm's sums, from one read."""

from typing import NamedTuple

from torch import Tensor

from .. import filters
from ..builder import Builder
from ..chip import Chip
from ..operands import as_planes, pixels
from ..problems import ConvBackwardProblem
from ..sizes import ceil_div
from ..specs import Spec
from .common import BOTTLENECK, GROWTH, images, is_plain, launch, split_count, takes

BLOCK_CHANNELS = 128


class Options(NamedTuple):
    least_pixels: int  # for each block. More means fewer blocks at a small batch, and so fewer partial gradients


def configurations(problem: ConvBackwardProblem[Spec], chip: Chip) -> list[Options]:
    filter, into, correction = problem.filter, problem.into, problem.correction
    narrowing = is_plain(filter, 1, BOTTLENECK)
    growing = is_plain(filter, 3, GROWTH) and not into.accumulate and not correction
    if not ((narrowing or growing) and into.activation.is_norm_relu and into.tensor and not into.addend):
        return []
    if not takes(chip, problem.math, problem.gradient, into.tensor, into.x, correction.x if correction else None):
        return []
    return [Options(128), Options(256), Options(512)]


def record(builder: Builder, conv: ConvBackwardProblem, options: Options) -> Tensor | None:
    into, correction = conv.into, conv.correction
    affine = into.activation.affine
    assert affine is not None
    channels = into.shape[1]
    batch, height, width = as_planes(into.shape)
    shares = ceil_div(pixels(into.shape), options.least_pixels)
    splits = split_count(shares, ceil_div(channels, BLOCK_CHANNELS), builder.chip)
    layout = filters.backward_layout(conv.filter.weight)
    sums = builder.sums(into, splits)
    partials = builder.weight_partials(conv.weight_gradient, filters.backward_layout, splits)
    launch(
        builder,
        "hopper_dense_backward",
        **images(gradient=conv.gradient, y=correction.x if correction else None, x=into.x, out=into.tensor),
        taps=conv.filter.size**2,
        correction=correction.terms if correction else None,
        salt=correction.salt if correction else 0,
        weight=builder.packed(conv.filter.weight, layout, conv.math),
        channels=channels,
        affine=affine,
        affine_pitch=affine.stride(0),
        accumulate=into.accumulate,
        sums=sums,
        partials=partials,
        batch=batch,
        height=height,
        width=width,
        splits=splits,
        backwards=builder.turn_around(),
    )
    return sums
