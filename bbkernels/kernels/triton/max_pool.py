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
from .prologues import claim_tile, coefficient, load_rows, normalize, rectify
from .sliding import first_tap, output_place, under_tap
from .tiles import Tiles, elementwise_tiles

NO_WINNER = tl.constexpr(operands.NO_WINNER)


@triton.jit
def max_pool(order, x, before, sink, pixels, windows, winners, PIXELS: tl.constexpr, CHANNELS: tl.constexpr):
    """`winners` gets each window's tap, or NO_WINNER if ReLU cut it."""
    tile, pixel, channels = claim_tile(order, x.channels, PIXELS, CHANNELS)
    channel = channels[None, :]
    place = output_place(windows, pixel)
    scale, shift = coefficient(before, 0, channels), coefficient(before, 1, channels)
    mine = pixel < pixels
    best = tl.full((PIXELS, CHANNELS), -float("inf"), tl.float32)
    winner = tl.broadcast_to(first_tap(windows, place), best.shape)
    for start in range(0, windows.taps, windows.TAPS_AT_ONCE):
        for step in tl.static_range(windows.TAPS_AT_ONCE):
            source, inside = under_tap(windows, place, start + step, mine)
            # The norm comes first, since its scale can be negative.
            value = normalize(load_rows(x, source, channel, inside), before, scale, shift)
            value = tl.where(inside, value.to(tl.float32), -float("inf"))
            if winners is not None:
                winner = tl.where((value > best) | (value != value), start + step, winner)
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
    launch_pool(builder, max_pool, pool, tiles, sink=epilogue(pool.out, partials), winners=pool.winners)
    return partials
