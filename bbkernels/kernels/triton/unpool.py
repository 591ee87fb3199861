"""The gradient of either pool."""

import triton
import triton.language as tl
from torch import Tensor

from ..builder import Builder
from ..chip import Chip
from ..operands import pixels
from ..problems import UnpoolProblem
from ..sizes import ceil_div, power_of_two
from ..specs import Spec
from .arguments import gradient_epilogue, rows
from .epilogues import add_up, load_input, send_back, store_pairs
from .launch import launch_pass
from .prologues import await_inputs, coefficient, in_order, load_rows
from .sliding import input_place, sliding, window_over
from .tiles import Tiles, elementwise_tiles


@triton.jit
def collect(gradient, winners, windows, pixel, channel, mine):
    """Each input pixel collects from the windows that hold it, or that it won, so nothing needs an atomic."""
    place = input_place(windows, pixel)
    total = tl.zeros((pixel.shape[0], channel.shape[1]), tl.float32)
    for start in range(0, windows.OVERLAPS, windows.OVERLAPS_AT_ONCE):
        for step in tl.static_range(windows.OVERLAPS_AT_ONCE):
            window, tap, share, inside = window_over(windows, place, start + step, mine)
            value = load_rows(gradient, window, channel, inside).to(tl.float32)
            if winners is not None:
                at = winners + (window * gradient.channels + channel)
                total += tl.where(tl.load(at, inside & (channel < gradient.channels), 0) == tap, value, 0.0)
            else:
                total += tl.where(inside, value * share, 0.0)
    return total


@triton.jit
def unpool(order, gradient, winners, into, pixels, windows, PIXELS: tl.constexpr, CHANNELS: tl.constexpr):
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
        mine = pixel < pixels
        x = load_input(into, pixel, channel, mine)
        share = collect(gradient, winners, windows, pixel, channel, mine)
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
    launch_pass(
        builder,
        unpool,
        (across, splits),
        tiles,
        gradient=rows(pool.gradient),
        winners=pool.winners,
        into=gradient_epilogue(pool.into, sums),
        pixels=pixels(shape),
        windows=sliding(pool.window, shape[2:]),
    )
    return sums
