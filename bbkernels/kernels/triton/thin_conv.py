"""A 3x3 convolution with few outputs, as a dense layer's is."""

from typing import Any

import triton
import triton.language as tl
from triton.language import constexpr

from ..builder import Builder
from ..chip import Chip
from ..problems import ConvProblem, InputGradientProblem
from ..sizes import power_of_two
from ..specs import Spec
from .epilogues import emit
from .gemm import Gemm, gemm_of, launch_gemm, prepare
from .prologues import await_inputs, in_order, load_activated, multiply, place, within
from .tiles import FULL_PRECISION, Tiles, interpreter_tiles


@triton.jit
def thin_conv(
    order, x, before, weight, sink, pixels, outputs,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, DEPTH: tl.constexpr, MATH: tl.constexpr,
):  # fmt: skip
    """A 3x3 convolution with few outputs. A program owns every channel of PIXELS - 2 pixels.

    `x` has three taps, one for each filter row. The filter's columns shift the thin result instead
    of the wide input, which is then loaded and activated three times rather than nine.
    """
    await_inputs(order)
    tile = in_order(order, tl.program_id(0), tl.num_programs(0))
    lane, out = tl.arange(0, PIXELS)[:, None], tl.arange(0, CHANNELS)
    pixel = tile * (PIXELS - 2) - 1 + lane
    exists = within(pixel, pixels)
    channels = x.rows.channels
    chunks = ((channels + DEPTH - 1) // DEPTH).to(tl.int32)
    left = tl.zeros((PIXELS, CHANNELS), tl.float32)
    middle = tl.zeros((PIXELS, CHANNELS), tl.float32)
    right = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for step in range(3 * chunks):
        row = step // chunks
        channel = (step - row * chunks) * DEPTH + tl.arange(0, DEPTH)
        image = load_activated(x, before, pixel, row, channel, exists, MATH)
        taps = weight + ((out[None, :] * 9 + row * 3) * channels + channel[:, None])
        inside = (out[None, :] < outputs) & (channel[:, None] < channels)
        left = multiply(image, tl.load(taps, inside, 0.0), left, MATH)
        middle = multiply(image, tl.load(taps + channels, inside, 0.0), middle, MATH)
        right = multiply(image, tl.load(taps + 2 * channels, inside, 0.0), right, MATH)
    left = tl.gather(left, tl.broadcast_to(tl.maximum(lane - 1, 0), left.shape), 0)
    right = tl.gather(right, tl.broadcast_to(tl.minimum(lane + 1, PIXELS - 1), right.shape), 0)
    _image, _row, column = place(pixel, x.height, x.width)
    # The gathers leave their results in a layout of their own. Added first, they are converted back once.
    total = middle + (tl.where(column > 0, left, 0.0) + tl.where(column < x.width - 1, right, 0.0))
    emit(sink, total, pixel, out, exists & (lane > 0) & (lane < PIXELS - 1), tile, pixels, PIXELS - 2)


MOST_OUTPUTS = 64
#: Pixels, channels, depth, warps and stages.
TILES = [
    Tiles(128, 64, 64, 8, 3), Tiles(128, 64, 64, 4, 2), Tiles(64, 64, 128, 4, 2), Tiles(128, 64, 128, 8, 2),
    Tiles(64, 64, 64, 4, 3), Tiles(128, 64, 32, 4, 4),
]  # fmt: skip


def fitted(tiles: Tiles, gemm: Gemm, chip: Chip) -> Tiles:
    channels, depth = power_of_two(gemm.outputs, MOST_OUTPUTS), power_of_two(gemm.inputs, tiles.depth)
    stage_bytes = (tiles.pixels * gemm.input_itemsize + 3 * channels * gemm.itemsize) * depth
    return tiles._replace(channels=channels, depth=depth).within(chip, stage_bytes)


def configurations(problem: ConvProblem[Spec] | InputGradientProblem[Spec], chip: Chip) -> list[Tiles]:
    gemm = gemm_of(problem)
    if gemm.taps != 9 or problem.filter.stride > 1 or gemm.outputs > MOST_OUTPUTS:
        return []
    if chip.interpreted:
        return [interpreter_tiles(gemm.pixels, gemm.outputs, gemm.inputs)]
    if gemm.math in FULL_PRECISION:
        return []
    if gemm.activated and chip.operands_in_registers:
        # Every warp reads the whole filter from shared memory, so it takes as many pixels as its registers allow.
        tall = gemm.outputs <= 32 and gemm.pixels >= 256 * chip.processors
        step_bytes = 64 if tall or gemm.outputs > 32 else 128  # large accumulators leave room only for short steps
        by_rule = Tiles(128 if tall else 64, MOST_OUTPUTS, step_bytes // gemm.itemsize, warps=4, stages=3)
    elif gemm.activated:
        by_rule = Tiles(64, MOST_OUTPUTS, 256 // gemm.itemsize, warps=4, stages=2)
    else:
        by_rule = Tiles(128, MOST_OUTPUTS, 64, warps=8, stages=6 // gemm.itemsize)
    others = [tiles._replace(depth=tiles.depth * 2 // gemm.itemsize) for tiles in TILES]
    return [fitted(tiles, gemm, chip) for tiles in [by_rule, *others]]


def pays(problem: ConvProblem[Spec] | InputGradientProblem[Spec], chip: Chip) -> bool:
    """Where the input is the wide side, and there are pixels enough to fill the chip."""
    gemm = gemm_of(problem)
    return gemm.inputs >= 2 * gemm.outputs and (chip.interpreted or gemm.pixels >= 32 * chip.processors)


def record(builder: Builder, problem: ConvProblem | InputGradientProblem, tiles: Tiles) -> Any:
    operands = prepare(builder, problem)
    rows_only = operands.x._replace(TAP_COLUMNS=constexpr(1), PAD_COLUMNS=constexpr(0))
    return launch_gemm(builder, thin_conv, operands._replace(x=rows_only), tiles, tiles.pixels - 2)
