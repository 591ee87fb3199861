"""Adds to a gradient what batch statistics contribute, and applies dropout's mask."""

import triton
import triton.language as tl

from ..builder import Builder
from ..chip import Chip
from ..operands import pixels
from ..problems import CorrectProblem, Spec
from .arguments import rows
from .epilogues import store_rows
from .launch import launch_pass
from .norms import load_pairs
from .prologues import claim_tile, load_rows
from .tiles import Tiles, elementwise_tiles


@triton.jit
def round_stochastically(value, index, DTYPE: tl.constexpr):
    """Round up or down with odds that keep the mean, decided by a hash of `index`."""
    noise = index.to(tl.uint32) * 0x9E3779B1
    noise = (noise ^ (noise >> 15)) * 0x85EBCA77
    if tl.bfloat16 == DTYPE:
        bits = (value.to(tl.uint32, bitcast=True) + (noise >> 16)) & 0xFFFF0000
        rounded = bits.to(tl.float32, bitcast=True)
    else:
        # The factor lines float16's subnormals up with float32's.
        bits = (value * 2.0**-112).to(tl.uint32, bitcast=True)
        rounded = ((bits + (noise >> 19)) & 0xFFFFE000).to(tl.float32, bitcast=True) * 2.0**112
    return tl.where(value == value, rounded, value)


@triton.jit
def correct(
    order, gradient, x, correction, keep, keep_scale, out, salt, pixels,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """out = (gradient + slope * x + offset) * dropout. A program owns PIXELS by CHANNELS."""
    _, pixel, channels = claim_tile(order, out.channels, PIXELS, CHANNELS)
    channel = channels[None, :]
    mine, inside, index = pixel < pixels, channel < out.channels, pixel * out.channels + channel
    value = load_rows(gradient, pixel, channel, mine).to(tl.float32)
    if correction is not None:
        slope, offset = load_pairs(correction, tl.arange(0, 1), 1, channels, out.channels)
        value += load_rows(x, pixel, channel, mine).to(tl.float32) * slope + offset
    if keep is not None:
        value *= tl.load(keep + index, mine & inside, 0).to(tl.float32) * keep_scale
    if correction is not None and out.data.dtype.element_ty != tl.float32:
        # The correction is often under half a unit of the gradient: nearest would always drop it.
        value = round_stochastically(value, index + salt, out.data.dtype.element_ty)
    store_rows(out, value, pixel, channel, mine)


def configurations(problem: CorrectProblem[Spec], chip: Chip) -> list[Tiles]:
    return elementwise_tiles(problem.out.pixels, problem.out.channels, chip)


def record(builder: Builder, problem: CorrectProblem, tiles: Tiles) -> None:
    correction, dropout, out = problem.correction, problem.dropout, problem.out
    launch_pass(
        builder,
        correct,
        (tiles.covering(pixels(out.shape), out.shape[1]), 1),
        tiles,
        gradient=rows(problem.gradient),
        x=rows(correction.x) if correction else None,
        correction=correction.terms if correction else None,
        salt=correction.salt if correction else 0,
        keep=dropout.keep if dropout else None,
        keep_scale=dropout.scale if dropout else 1.0,
        out=rows(out),
        pixels=pixels(out.shape),
    )
