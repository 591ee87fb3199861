"""Average pooling of an activated image, or a copy of it. A program owns PIXELS by CHANNELS results."""

import triton
import triton.language as tl

from ..builder import Builder
from ..chip import Chip
from ..operands import Partials, pixels
from ..problems import AverageProblem
from ..sizes import ceil_div
from ..specs import Spec
from .arguments import epilogue
from .epilogues import emit_values
from .pooling import launch_pool
from .prologues import claim_tile, coefficient, load_rows, normalize, rectify
from .sliding import output_place, share_of_each, under_tap
from .tiles import Tiles, elementwise_tiles


@triton.jit
def average(order, x, before, sink, pixels, windows, PIXELS: tl.constexpr, CHANNELS: tl.constexpr):
    tile, pixel, channels = claim_tile(order, x.channels, PIXELS, CHANNELS)
    channel = channels[None, :]
    scale, shift = coefficient(before, 0, channels), coefficient(before, 1, channels)
    mine = pixel < pixels
    if windows.columns.extent is None:
        total = rectify(normalize(load_rows(x, pixel, channel, mine), before, scale, shift), before)
    else:
        place = output_place(windows, pixel)
        total = tl.zeros((PIXELS, CHANNELS), tl.float32)
        for start in range(0, windows.taps, windows.TAPS_AT_ONCE):
            part = tl.zeros((PIXELS, CHANNELS), tl.float32)  # one long sum would lose digits
            for step in tl.static_range(windows.TAPS_AT_ONCE):
                source, inside = under_tap(windows, place, start + step, mine & (start + step < windows.taps))
                value = load_rows(x, source, channel, inside)
                part += tl.where(inside, rectify(normalize(value, before, scale, shift), before), 0.0)
            total += part
        total *= share_of_each(windows, place[1], place[2], place[3])
    emit_values(sink, total.to(tl.float32), pixel, channels, mine, tile, pixels, PIXELS)


def configurations(problem: AverageProblem[Spec], chip: Chip) -> list[Tiles]:
    out = problem.out.tensor
    if problem.out.measure:  # taller tiles leave fewer rows of statistics
        return elementwise_tiles(out.pixels, out.channels, chip, widest=64, elements=4096)
    return elementwise_tiles(out.pixels, out.channels, chip)


def record(builder: Builder, pool: AverageProblem, tiles: Tiles) -> Partials | None:
    partials = builder.partials(pool.out, ceil_div(pixels(pool.out.tensor.shape), tiles.pixels))
    sink = epilogue(pool.out, partials, pool.bias, pool.writes)
    launch_pool(builder, average, pool, tiles, sink=sink)
    return partials
