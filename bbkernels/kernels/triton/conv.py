"""Any convolution. With a transposed filter and a gradient's epilogue it gives the input's gradient."""

from typing import Any

import triton
import triton.language as tl

from ..builder import Builder
from ..chip import Chip
from ..problems import ConvProblem, InputGradientProblem
from ..sizes import next_power_of_two, power_of_two
from ..specs import Spec
from .epilogues import emit
from .gemm import Gemm, gemm_of, launch_gemm, prepare
from .prologues import claim_tile, load_activated, multiply
from .tiles import FULL_PRECISION, Tiles, interpreter_tiles


@triton.jit
def conv(
    order, x, before, weight, sink, pixels, outputs,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, DEPTH: tl.constexpr, MATH: tl.constexpr,
):  # fmt: skip
    """Implicit GEMM of any filter [out, taps, in]. A program owns PIXELS by CHANNELS outputs."""
    TAPS: tl.constexpr = x.TAP_ROWS * x.TAP_COLUMNS
    tile, pixel, out = claim_tile(order, outputs, PIXELS, CHANNELS)
    channels = x.rows.channels
    chunks = ((channels + DEPTH - 1) // DEPTH).to(tl.int32)
    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for step in range(TAPS * chunks):
        tap = step // chunks if TAPS > 1 else step * 0
        channel = (step - tap * chunks) * DEPTH + tl.arange(0, DEPTH)
        image = load_activated(x, before, pixel, tap, channel, pixel < pixels, MATH)
        at = (out[None, :] * TAPS + tap) * channels + channel[:, None]
        inside = (out[None, :] < outputs) & (channel[:, None] < channels)
        total = multiply(image, tl.load(weight + at, inside, 0.0), total, MATH)
    emit(sink, total, pixel, out, pixel < pixels, tile, pixels, PIXELS)


#: Pixels, channels, depth, warps and stages. The depth is for 16 bits, and float32 gets half.
LARGE_TILES = [
    Tiles(128, 128, 64, 4, 3), Tiles(64, 128, 64, 4, 3), Tiles(128, 128, 64, 8, 3), Tiles(128, 128, 32, 4, 4),
    Tiles(256, 128, 64, 8, 3), Tiles(128, 64, 64, 4, 3), Tiles(64, 128, 32, 4, 2), Tiles(64, 128, 64, 4, 4),
]  # fmt: skip
SMALL_TILES = [
    Tiles(64, 128, 64, 4, 3), Tiles(64, 64, 64, 4, 3), Tiles(32, 64, 128, 4, 3), Tiles(32, 32, 128, 4, 3),
    Tiles(16, 32, 256, 4, 3),
]  # fmt: skip
FULL_PRECISION_TILES = [
    Tiles(64, 64, 32, 4, 2), Tiles(64, 64, 64, 4, 3), Tiles(128, 64, 32, 8, 2), Tiles(32, 32, 64, 4, 2),
]  # fmt: skip


def tiles_by_rule(gemm: Gemm, chip: Chip) -> Tiles:
    """From timings on an H100, and for other chips from counts."""
    if gemm.math == "fp32":
        return Tiles(64, 64, 32, warps=4, stages=2)
    if gemm.math == "tf32x3":
        return Tiles(64, 64, 64, warps=4, stages=3)
    tiles = Tiles(128, power_of_two(gemm.outputs, 128), 64, warps=4, stages=3)
    if tiles.covering(gemm.pixels, gemm.outputs) < 4 * chip.processors:
        tiles = tiles._replace(pixels=64)
    elif gemm.rereads and tiles.channels == 128 and (gemm.math == "tf32" or chip.operands_in_registers):
        tiles = tiles._replace(warps=8)  # four would spill registers
    if chip.operands_in_registers and tiles[:2] == (128, 128):
        tiles = tiles._replace(depth=32, stages=4)  # likewise deeper steps
    if tiles.covering(gemm.pixels, gemm.outputs) < chip.processors // 2:
        return Tiles(32, 32, 128, warps=4, stages=3)
    return tiles


def fitted(tiles: Tiles, gemm: Gemm, chip: Chip) -> Tiles:
    """No larger than the product, or than shared memory."""
    channels = power_of_two(gemm.outputs, tiles.channels)
    depth = power_of_two(gemm.inputs, tiles.depth * 2 // gemm.itemsize)
    stage_bytes = (tiles.pixels * gemm.input_itemsize + channels * gemm.itemsize) * depth
    return tiles._replace(channels=channels, depth=depth).within(chip, stage_bytes)


def tiles_for(gemm: Gemm, chip: Chip) -> list[Tiles]:
    if chip.interpreted:
        return [interpreter_tiles(gemm.pixels, gemm.outputs, gemm.inputs)]
    fills_the_chip = next_power_of_two(gemm.pixels) >= 128 * chip.processors
    others = FULL_PRECISION_TILES if gemm.math in FULL_PRECISION else LARGE_TILES if fills_the_chip else SMALL_TILES
    return [fitted(tiles, gemm, chip) for tiles in [tiles_by_rule(gemm, chip), *others]]


def configurations(problem: ConvProblem[Spec] | InputGradientProblem[Spec], chip: Chip) -> list[Tiles]:
    if isinstance(problem, InputGradientProblem) and problem.filter.stride > 1:
        return []
    return tiles_for(gemm_of(problem), chip)


def record(builder: Builder, problem: ConvProblem | InputGradientProblem, tiles: Tiles) -> Any:
    return launch_gemm(builder, conv, prepare(builder, problem), tiles, tiles.pixels)
