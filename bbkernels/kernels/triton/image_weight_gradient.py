"""The weight gradient of a convolution of a packed image.

The gradient of that convolution's result is the network's largest image. This kernel can unpool and correct it on the
way in, so that it is never written. Program (i, j) owns a block of the weight gradient and every j-th tile of pixels.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .. import filters
from ..builder import Builder
from ..chip import Chip
from ..operands import Activation, Unpooled, packed_channels, pixels
from ..problems import ImageWeightGradientProblem
from ..sizes import ceil_div, power_of_two
from ..specs import Spec, operand_type
from .arguments import AffineRelu, Rows, affine_relu, correction_prologue, image_windows, rows
from .corrections import corrected, load_terms, rounded
from .launch import launch_pass
from .pack_image import packed_image
from .prologues import await_inputs, coefficient, in_order, load_rows, multiply, operand
from .sliding import Sliding, sliding
from .tiles import FULL_PRECISION, Tiles
from .unpool import collect
from .weight_gradient import load_columns, store_partial, tiles_for


@triton.jit
def load_gradient(source, scale, pixel, channel, mine):
    if source.winners is not None:
        gradient = collect(source.gradient, source.winners, source.windows, pixel, channel, mine)
        if source.norm.affine is not None:
            gradient *= scale
    else:
        gradient = load_rows(source.gradient, pixel, channel, mine)
    return gradient


@triton.jit
def image_weight_gradient(
    order, source, correction, image, partials, pixels,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, DEPTH: tl.constexpr, MATH: tl.constexpr,
):  # fmt: skip
    """The gradient transposed, times the im2col matrix of the image, in CHANNELS by DEPTH blocks."""
    await_inputs(order)
    channels, columns = source.gradient.channels, image.TAP_ROWS * image.rows.channels
    across = (columns + DEPTH - 1) // DEPTH
    owned = tl.program_id(0) // across * CHANNELS + tl.arange(0, CHANNELS)
    channel = owned[None, :]
    column = (tl.program_id(0) % across * DEPTH + tl.arange(0, DEPTH))[None, :]
    scale = coefficient(source.norm, 0, owned)
    slope, offset = load_terms(correction, owned, channels)
    total = tl.zeros((CHANNELS, DEPTH), tl.float32)
    tiles = (pixels + PIXELS - 1) // PIXELS
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        pixel = (in_order(order, tile, tiles) * PIXELS + tl.arange(0, PIXELS))[:, None]
        mine = pixel < pixels
        gradient = load_gradient(source, scale, pixel, channel, mine)
        if correction.terms is not None:
            gradient = corrected(gradient, correction, slope[None, :], offset[None, :], pixel, channel, mine)
            gradient = rounded(gradient, correction, pixel, channel, source.gradient.data.dtype.element_ty)
        # Past the last pixel the image reads as zero, so the offset there does not count.
        patches = load_columns(image, pixel, column, pixels, MATH)
        total = multiply(tl.trans(operand(gradient, MATH)), patches, total, MATH)
    store_partial(partials, total, owned[:, None], channels, column, columns)


class Source(NamedTuple):
    """The gradient, which with `winners` is that of a max pool over `windows`, after a `norm`."""

    gradient: Rows
    winners: Any
    norm: AffineRelu
    windows: Sliding | None


def columns_of(problem: ImageWeightGradientProblem[Any]) -> int:
    filter = problem.filter
    return filter.size * (filter.size + 1) * packed_channels(filter.inputs)


def configurations(problem: ImageWeightGradientProblem[Spec], chip: Chip) -> list[Tiles]:
    pooled = isinstance(problem.gradient, Unpooled)
    gradient = problem.gradient.gradient if isinstance(problem.gradient, Unpooled) else problem.gradient
    itemsizes = gradient.dtype.itemsize, operand_type(problem.math).itemsize
    listed = tiles_for(pixels(problem.shape), gradient.channels, columns_of(problem), *itemsizes, problem.math, chip)
    if chip.interpreted or not (pooled or problem.correction):
        return listed
    # The prologue needs registers. Every block of columns repeats it, so the first tiles take them all.
    listed = [tiles._replace(pixels=max(16, tiles.pixels // 2)) for tiles in listed]
    if problem.math in FULL_PRECISION:
        return listed
    first, depth = listed[0], power_of_two(columns_of(problem), 256)
    warps = 4 if first.channels * depth <= 64 * 256 else 8
    return [first._replace(pixels=16, depth=depth, warps=warps, stages=3, waves=8 // warps), *listed]


def record(builder: Builder, conv: ImageWeightGradientProblem, tiles: Tiles) -> None:
    filter, count, pooled = conv.filter, pixels(conv.shape), conv.gradient
    packed = packed_image(builder, conv.x, conv.before, filter) if filter.packed is None else filter.packed
    if isinstance(pooled, Unpooled):
        norm = affine_relu(Activation(pooled.affine))
        source = Source(rows(pooled.gradient), pooled.winners, norm, sliding(pooled.window, conv.shape[2:]))
    else:
        source = Source(rows(pooled), None, affine_relu(Activation()), None)
    across = ceil_div(filter.outputs, tiles.channels) * ceil_div(columns_of(conv), tiles.depth)
    splits = tiles.weight_splits(count, across, builder.chip)
    launch_pass(
        builder,
        image_weight_gradient,
        (across, splits),
        tiles,
        source=source,
        correction=correction_prologue(conv.correction),
        image=image_windows(packed, filter, conv.shape),
        partials=builder.weight_partials(conv.out, filters.image_layout, splits),
        pixels=count,
        DEPTH=tiles.depth,
        MATH=conv.math,
    )
