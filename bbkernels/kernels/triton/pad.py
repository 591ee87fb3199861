"""Writes an activated image with its border, for cuDNN. A program owns PIXELS by CHANNELS of the result."""

import triton
import triton.language as tl

from ..builder import Builder
from ..chip import Chip
from ..operands import pixels
from ..problems import PadProblem
from ..specs import Spec
from .arguments import affine_relu, rows
from .borders import edges
from .epilogues import store_rows
from .launch import launch_pass
from .prologues import activate, claim_tile, load_rows, within
from .sliding import unravel
from .tiles import Tiles, elementwise_tiles


@triton.jit
def step_to_original(edge, source, inside, position, MODE: tl.constexpr):
    if edge.extent is not None:
        at, last = position - edge.before, edge.extent - 1
        if MODE == "reflect":
            at = last - tl.abs(last - tl.abs(at))
        elif MODE == "replicate":
            at = tl.minimum(tl.maximum(at, 0), last)
        elif MODE == "circular":
            at = tl.where(at < 0, at + edge.extent, tl.where(at > last, at - edge.extent, at))
        else:
            inside = inside & within(at, edge.extent)
        source = source * edge.extent + at
    return source, inside


@triton.jit
def pad(order, x, before, out, pixels, border, MODE: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr):
    _, pixel, channels = claim_tile(order, x.channels, PIXELS, CHANNELS)
    mine = pixel < pixels
    image, plane, row, column = unravel(pixel, border.depth.padded, border.rows.padded, border.columns.padded)
    source, inside = step_to_original(border.depth, image, mine, plane, MODE)
    source, inside = step_to_original(border.rows, source, inside, row, MODE)
    source, inside = step_to_original(border.columns, source, inside, column, MODE)
    value = activate(load_rows(x, source, channels[None, :], inside), before, channels)
    store_rows(out, tl.where(inside, value.to(tl.float32), 0.0), pixel, channels[None, :], mine)


def configurations(problem: PadProblem[Spec], chip: Chip) -> list[Tiles]:
    return elementwise_tiles(problem.out.pixels, problem.out.channels, chip)


def record(builder: Builder, problem: PadProblem, tiles: Tiles) -> None:
    x, count = problem.x, pixels(problem.out.shape)
    launch_pass(
        builder,
        pad,
        (tiles.covering(count, x.shape[1]), 1),
        tiles,
        x=rows(x),
        before=affine_relu(problem.before),
        out=rows(problem.out),
        pixels=count,
        border=edges(problem.border, x.shape[2:]),
        MODE=problem.border.mode,
    )
