"""A convolution's weight gradient.

It reads one tensor in place and the other through the filter's taps. Program (i, j) owns a block of the weight
gradient and every j-th tile of pixels, and writes one partial sum.
"""

import triton
import triton.language as tl

from .. import filters
from ..builder import Builder
from ..chip import Chip
from ..operands import pixels
from ..problems import WeightGradientProblem
from ..sizes import ceil_div, power_of_two
from ..specs import Spec, operand_type
from .arguments import affine_relu, rows, windows
from .launch import launch_pass
from .prologues import (
    await_inputs,
    coefficient,
    in_order,
    load_rows,
    load_window,
    multiply,
    normalize,
    operand,
    rectify,
)
from .tiles import FULL_PRECISION, Tiles, interpreter_tiles


@triton.jit
def load_columns(x, pixel, column, pixels, MATH: tl.constexpr):
    """Part of the im2col matrix of `x`, whose columns run over taps and then channels."""
    TAPS: tl.constexpr = x.TAP_ROWS * x.TAP_COLUMNS
    if TAPS > 1:
        tap = column // x.rows.channels
        channel = column - tap * x.rows.channels
        tile, _ = load_window(x, pixel, tap, channel, (pixel < pixels) & (tap < TAPS))
    else:
        tile = load_rows(x.rows, pixel, column, pixel < pixels)
    return operand(tile, MATH)


@triton.jit
def store_partial(partials, block, channel, channels, column, columns):
    at = (tl.program_id(1) * channels + channel) * columns + column
    tl.store(partials + at, block, (channel < channels) & (column < columns))


@triton.jit
def weight_gradient(
    order, x, before, shifted, partials, pixels,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, DEPTH: tl.constexpr, MATH: tl.constexpr,
):  # fmt: skip
    """`before(x)` transposed, times the im2col matrix of `shifted`, in CHANNELS by DEPTH blocks."""
    await_inputs(order)
    columns = shifted.TAP_ROWS * shifted.TAP_COLUMNS * shifted.rows.channels
    across = (columns + DEPTH - 1) // DEPTH
    owned = tl.program_id(0) // across * CHANNELS + tl.arange(0, CHANNELS)
    channel = owned[:, None]
    column = (tl.program_id(0) % across * DEPTH + tl.arange(0, DEPTH))[None, :]
    scale, shift = coefficient(before, 0, owned, 1), coefficient(before, 1, owned, 1)
    total = tl.zeros((CHANNELS, DEPTH), tl.float32)
    tiles = (pixels + PIXELS - 1) // PIXELS
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        pixel = in_order(order, tile, tiles) * PIXELS + tl.arange(0, PIXELS)
        plain = load_rows(x, pixel[None, :], channel, pixel[None, :] < pixels)
        plain = operand(rectify(normalize(plain, before, scale, shift), before), MATH)
        total = multiply(plain, load_columns(shifted, pixel[:, None], column, pixels, MATH), total, MATH)
    store_partial(partials, total, channel, x.channels, column, columns)


#: Pixels, channels, depth, warps, stages and waves. The pixels are for 16 bits, and float32 gets half.
TILES = [
    Tiles(64, 128, 128, 4, 3, 2),
    Tiles(64, 64, 256, 4, 3, 2),
    Tiles(32, 64, 256, 4, 4, 2),
    Tiles(64, 128, 256, 8, 3, 1),
    Tiles(32, 64, 128, 4, 4, 4),
    Tiles(64, 64, 64, 4, 4, 4),
    Tiles(128, 64, 128, 4, 3, 2),
]


def tiles_for(
    count: int, channels: int, columns: int, plain_itemsize: int, shifted_itemsize: int, math: str, chip: Chip
) -> list[Tiles]:
    """`count` pixels, of `channels` that are read in place and of `columns` of the other side's im2col matrix."""
    itemsize = operand_type(math).itemsize
    if chip.interpreted:
        return [interpreter_tiles(count, channels, columns)]
    if math in FULL_PRECISION:
        shape = power_of_two(channels, 64), power_of_two(columns, 64)
        return [Tiles(height, *shape, 4, 2, waves=4) for height in ((16, 32) if math == "fp32" else (32, 16))]

    def fitted(tiles: Tiles) -> Tiles:
        height = max(16, tiles.pixels * 2 // itemsize)
        width, depth = power_of_two(channels, tiles.channels, least=64), power_of_two(columns, tiles.depth)
        stage_bytes = height * (width * plain_itemsize + depth * shifted_itemsize)
        tiles = tiles._replace(pixels=height, channels=width, depth=depth)
        return tiles.within(chip, stage_bytes, fixed_bytes=height * (width + depth) * itemsize)

    by_rule = Tiles(64, 128, 256 if channels <= 64 and itemsize == 2 else 128, warps=4, stages=3, waves=2)
    if fitted(by_rule).stages == 1:  # on a chip with little shared memory
        by_rule = by_rule._replace(pixels=32)
    return [fitted(tiles) for tiles in [by_rule, *TILES]]


def configurations(problem: WeightGradientProblem[Spec], chip: Chip) -> list[Tiles]:
    x, gradient = problem.x, problem.gradient
    columns = problem.filter.size**2 * problem.filter.outputs
    itemsizes = x.dtype.itemsize, gradient.dtype.itemsize
    listed = tiles_for(gradient.pixels, x.channels, columns, *itemsizes, problem.math, chip)
    if problem.filter.size > 1 and chip.operands_in_registers and not chip.interpreted:
        # With more pixels, the taps' addresses and the operands do not fit the registers together.
        return [listed[0]._replace(pixels=min(listed[0].pixels, 32)), *listed]
    return listed


def record(builder: Builder, conv: WeightGradientProblem, tiles: Tiles) -> None:
    """The gradient is the thin side, and so the one to shift."""
    filter, count = conv.filter, pixels(conv.gradient.shape)
    across = ceil_div(filter.inputs, tiles.channels) * ceil_div(filter.size**2 * filter.outputs, tiles.depth)
    splits = tiles.weight_splits(count, across, builder.chip)
    launch_pass(
        builder,
        weight_gradient,
        (across, splits),
        tiles,
        x=rows(conv.x),
        before=affine_relu(conv.before),
        shifted=windows(conv.gradient, filter.size),
        partials=builder.weight_partials(conv.out, filters.backward_layout, splits),
        pixels=count,
        DEPTH=tiles.depth,
        MATH=conv.math,
    )
