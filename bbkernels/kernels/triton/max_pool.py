"""Max pooling of an activated image. A program owns PIXELS by CHANNELS results."""

import triton
import triton.language as tl

from .. import operands
from ..builder import Builder
from ..chip import Chip
from ..operands import Partials, pixels
from ..problems import MaxPoolProblem
from ..sizes import ceil_div
from ..specs import Spec
from .arguments import epilogue
from .epilogues import emit_values
from .pooling import launch_pool
from .prologues import claim_tile, coefficient, load_rows, normalize, place, rectify, within
from .tiles import Tiles, elementwise_tiles

NO_WINNER = tl.constexpr(operands.NO_WINNER)


@triton.jit
def max_pool(
    order, x, before, sink, pixels, height, width, out_height, out_width, winners,
    SIZE: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Windows of SIZE at stride 2. `winners` gets each one's tap, or NO_WINNER if ReLU cut it."""
    tile, pixel, channels = claim_tile(order, x.channels, PIXELS, CHANNELS)
    channel = channels[None, :]
    image, row, column = place(pixel, out_height, out_width)
    scale, shift = coefficient(before, 0, channels), coefficient(before, 1, channels)
    mine = pixel < pixels
    best = tl.full((PIXELS, CHANNELS), -float("inf"), tl.float32)
    top, left = 2 * row - (SIZE - 2), 2 * column - (SIZE - 2)
    winner = tl.broadcast_to(tl.where(top < 0, SIZE, 0) + tl.where(left < 0, 1, 0), best.shape)
    for tap in tl.static_range(SIZE * SIZE):
        inside = mine & within(top + tap // SIZE, height) & within(left + tap % SIZE, width)
        source = (image * height + top + tap // SIZE) * width + left + tap % SIZE
        # The norm comes first, since its scale can be negative.
        value = normalize(load_rows(x, source, channel, inside), before, scale, shift)
        value = tl.where(inside, value.to(tl.float32), -float("inf"))
        if winners is not None:
            winner = tl.where((value > best) | (value != value), tap, winner)
        best = tl.maximum(best, value, propagate_nan=tl.PropagateNan.ALL)
    if winners is not None:
        if before.RELU:
            winner = tl.where(best <= 0, NO_WINNER, winner)
        tl.store(winners + (pixel * x.channels + channel), winner, mine & (channel < x.channels))
    emit_values(sink, rectify(best, before), pixel, channels, mine, tile, pixels, PIXELS)


def configurations(problem: MaxPoolProblem[Spec], chip: Chip) -> list[Tiles]:
    out = problem.out
    return elementwise_tiles(out.tensor.pixels, out.tensor.channels, chip, widest=64 if out.measure else 128)


def record(builder: Builder, pool: MaxPoolProblem, tiles: Tiles) -> Partials | None:
    partials = builder.partials(pool.out, ceil_div(pixels(pool.out.tensor.shape), tiles.pixels))
    launch_pool(builder, max_pool, pool, tiles, sink=epilogue(pool.out, partials), winners=pool.winners, SIZE=pool.size)
    return partials
