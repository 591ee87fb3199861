"""The gradient of either pool."""

import triton
import triton.language as tl
from torch import Tensor

from ..builder import Builder
from ..chip import Chip
from ..operands import pixels, window_of
from ..problems import UnpoolProblem
from ..sizes import ceil_div, power_of_two
from ..specs import Spec
from .arguments import gradient_epilogue, rows
from .epilogues import add_up, load_input, send_back, store_pairs
from .launch import launch_pass
from .prologues import await_inputs, coefficient, divide, in_order, load_rows, place, within
from .tiles import Tiles, elementwise_tiles


@triton.jit
def collect_wins(gradient, winners, image, row, column, channel, mine, out_height, out_width, SIZE: tl.constexpr):
    """Each input pixel collects from the windows that it won, so nothing needs an atomic."""
    row, column = row + (SIZE - 2), column + (SIZE - 2)
    total = tl.zeros((row.shape[0], channel.shape[1]), tl.float32)
    for window in tl.static_range((SIZE - 1) * (SIZE - 1)):
        out_row, out_column = (row >> 1) - window // 2, (column >> 1) - window % 2
        down, right = row - 2 * out_row, column - 2 * out_column
        inside = mine & (down < SIZE) & (right < SIZE)
        inside &= within(out_row, out_height) & within(out_column, out_width)
        source = (image * out_height + out_row) * out_width + out_column
        at = winners + (source * gradient.channels + channel)
        winner = tl.load(at, inside & (channel < gradient.channels), 0)
        share = load_rows(gradient, source, channel, inside).to(tl.float32)
        share = tl.where(winner == down * SIZE + right, share, 0.0)
        total += share
    return total


@triton.jit
def unpool(
    order, gradient, winners, into, pixels, height, width, out_height, out_width, rows, columns,
    SIZE: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """The gradient of `max_pool`, given `winners`, or else of `average`.

    Program (i, j) owns block i of the channels and every j-th tile of pixels.
    """
    await_inputs(order)
    channels = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    channel = channels[None, :]
    scale, shift = coefficient(into.activation, 0, channels), coefficient(into.activation, 1, channels)
    mean = coefficient(into.activation, 2, channels)
    plains, weighteds = tl.zeros((PIXELS, CHANNELS), tl.float32), tl.zeros((PIXELS, CHANNELS), tl.float32)
    tiles = (pixels + PIXELS - 1) // PIXELS
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        pixel = (in_order(order, tile, tiles) * PIXELS + tl.arange(0, PIXELS))[:, None]
        image, row, column = place(pixel, height, width)
        mine = pixel < pixels
        x = load_input(into, pixel, channel, mine)
        if winners is not None:
            share = collect_wins(gradient, winners, image, row, column, channel, mine, out_height, out_width, SIZE)
        else:
            row, column = divide(row, rows), divide(column, columns)
            source, inside = (image * out_height + row) * out_width + column, (row < out_height) & (column < out_width)
            share = load_rows(gradient, source, channel, mine & inside).to(tl.float32) * (1.0 / (rows * columns))
        plain, weighted = send_back(into, share, x, scale, shift, mean, pixel, channel, mine)
        plains += plain
        weighteds += weighted
    if into.sums is not None:
        store_pairs(into.sums, tl.program_id(1), channels, gradient.channels, add_up(plains, 0), add_up(weighteds, 0))


def configurations(problem: UnpoolProblem[Spec], chip: Chip) -> list[Tiles]:
    shape = problem.into.shape
    if chip.interpreted:
        return elementwise_tiles(pixels(shape), shape[1], chip)
    width = power_of_two(shape[1], 128, least=8)
    sizes = [(1024, 4, 6), (1024, 4, 4), (1024, 4, 12), (2048, 4, 4), (2048, 8, 3), (4096, 8, 2)]
    return [Tiles(elements // width, width, warps=warps, waves=waves) for elements, warps, waves in sizes]


def record(builder: Builder, pool: UnpoolProblem, tiles: Tiles) -> Tensor | None:
    shape = pool.into.shape
    across = ceil_div(shape[1], tiles.channels)
    splits = tiles.splits(pixels(shape), across, builder.chip)
    sums = builder.sums(pool.into, splits)
    window_rows, window_columns = window_of(pool.size, shape)
    launch_pass(
        builder,
        unpool,
        (across, splits),
        tiles,
        gradient=rows(pool.gradient),
        winners=pool.winners,
        into=gradient_epilogue(pool.into, sums),
        pixels=pixels(shape),
        height=shape[2],
        width=shape[3],
        out_height=pool.gradient.shape[2],
        out_width=pool.gradient.shape[3],
        rows=window_rows,
        columns=window_columns,
        SIZE=0 if pool.winners is None else pool.size,
    )
    return sums
