"""The gradient of `pad`. Each pixel collects from its copies, so nothing needs an atomic."""

import math

import triton
import triton.language as tl
from torch import Tensor

from ..builder import Builder
from ..chip import Chip
from ..operands import pixels
from ..problems import UnpadProblem
from ..sizes import ceil_div
from ..specs import Spec
from .arguments import gradient_epilogue, rows
from .borders import edges
from .epilogues import emit_gradient
from .launch import launch_pass
from .prologues import claim_tile, load_rows, within
from .sliding import unravel
from .tiles import Tiles, elementwise_tiles


@triton.jit
def step_to_copy(edge, source, inside, index, which, MODE: tl.constexpr):
    """Copy 0 is the pixel itself. The others lie in the border, those before the image first."""
    if edge.extent is not None:
        last = edge.extent - 1
        if MODE == "reflect":
            at = tl.where(which == 1, -index, 2 * last - index)
            exists = index != tl.where(which == 1, 0, last)
        elif MODE == "circular":
            at = tl.where(which == 1, index - edge.extent, index + edge.extent)
            exists = index >= 0
        else:
            at = index + tl.where(which <= edge.before, -which, which - edge.before)
            exists = index == tl.where(which <= edge.before, 0, last)
        at = tl.where(which == 0, index, at) + edge.before
        inside = inside & (exists | (which == 0)) & within(at, edge.padded)
        source = source * edge.padded + at
    return source, inside


@triton.jit
def unpad(
    order, gradient, into, pixels, border,
    COPIES: tl.constexpr, MODE: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """A program owns PIXELS by CHANNELS."""
    tile, pixel, channels = claim_tile(order, gradient.channels, PIXELS, CHANNELS)
    mine = pixel < pixels
    image, plane, row, column = unravel(pixel, border.depth.extent, border.rows.extent, border.columns.extent)
    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for copy in range(COPIES):
        _, front, down, right = unravel(copy, border.depth.COPIES, border.rows.COPIES, border.columns.COPIES)
        source, inside = step_to_copy(border.depth, image, mine, plane, front, MODE)
        source, inside = step_to_copy(border.rows, source, inside, row, down, MODE)
        source, inside = step_to_copy(border.columns, source, inside, column, right, MODE)
        total += load_rows(gradient, source, channels[None, :], inside).to(tl.float32)
    emit_gradient(into, total, pixel, channels, mine, tile)


def configurations(problem: UnpadProblem[Spec], chip: Chip) -> list[Tiles]:
    """Taller tiles leave fewer rows of sums."""
    shape = problem.into.shape
    return elementwise_tiles(pixels(shape), shape[1], chip, widest=64, elements=4096)


def record(builder: Builder, problem: UnpadProblem, tiles: Tiles) -> Tensor | None:
    shape = problem.into.shape
    count, border = pixels(shape), edges(problem.border, shape[2:])
    sums = builder.sums(problem.into, ceil_div(count, tiles.pixels))
    launch_pass(
        builder,
        unpad,
        (tiles.covering(count, shape[1]), 1),
        tiles,
        gradient=rows(problem.gradient),
        into=gradient_epilogue(problem.into, sums),
        pixels=count,
        border=border,
        COPIES=math.prod(edge.COPIES.value for edge in border if edge.extent is not None),
        MODE=problem.border.mode,
    )
    return sums
