"""Average pooling of an activated image, which at size 1 is a copy. A program owns PIXELS by CHANNELS results."""

import triton
import triton.language as tl

from ..builder import Builder
from ..chip import Chip
from ..operands import Partials, pixels, window_of
from ..problems import AverageProblem
from ..sizes import ceil_div
from ..specs import Spec
from .arguments import epilogue
from .epilogues import emit_values
from .pooling import launch_pool
from .prologues import claim_tile, coefficient, load_rows, normalize, place, rectify
from .tiles import Tiles, elementwise_tiles


@triton.jit
def average(
    order, x, before, sink, pixels, height, width, out_height, out_width, rows, columns,
    UNROLL: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """The mean over disjoint windows of rows by columns. With UNROLL 1 they are single pixels."""
    tile, pixel, channels = claim_tile(order, x.channels, PIXELS, CHANNELS)
    channel = channels[None, :]
    scale, shift = coefficient(before, 0, channels), coefficient(before, 1, channels)
    mine = pixel < pixels
    if UNROLL == 1:
        total = rectify(normalize(load_rows(x, pixel, channel, mine), before, scale, shift), before)
    else:
        image, row, column = place(pixel, out_height, out_width)
        corner = (image * height + row * rows) * width + column * columns
        total = tl.zeros((PIXELS, CHANNELS), tl.float32)
        for start in range(0, rows * columns, UNROLL):
            part = tl.zeros((PIXELS, CHANNELS), tl.float32)  # one long sum would lose digits
            for step in tl.static_range(UNROLL):
                tap = start + step
                inside = mine & (tap < rows * columns)
                value = load_rows(x, corner + (tap // columns * width + tap % columns), channel, inside)
                part += tl.where(inside, rectify(normalize(value, before, scale, shift), before), 0.0)
            total += part
        total *= 1.0 / (rows * columns)
    emit_values(sink, total.to(tl.float32), pixel, channels, mine, tile, pixels, PIXELS)


GLOBAL_UNROLL = 16  # the pixels that a global pool loads at a time


def configurations(problem: AverageProblem[Spec], chip: Chip) -> list[Tiles]:
    out = problem.out.tensor
    if problem.out.measure:  # taller tiles leave fewer rows of statistics
        return elementwise_tiles(out.pixels, out.channels, chip, widest=64, elements=4096)
    return elementwise_tiles(out.pixels, out.channels, chip)


def record(builder: Builder, pool: AverageProblem, tiles: Tiles) -> Partials | None:
    partials = builder.partials(pool.out, ceil_div(pixels(pool.out.tensor.shape), tiles.pixels))
    sink = epilogue(pool.out, partials, pool.bias, pool.writes)
    height, width = window_of(pool.size, pool.x.shape)
    launch_pool(
        builder, average, pool, tiles, sink=sink, rows=height, columns=width, UNROLL=pool.size**2 or GLOBAL_UNROLL
    )
    return partials
