"""Convolutions. With a transposed filter and a gradient sink they give the input's gradient."""

import triton
import triton.language as tl

from .epilogues import emit
from .prologues import await_inputs, claim_tile, in_order, load_activated, multiply, place, within


@triton.jit
def conv(
    grid, x, before, weight, sink, pixels, outputs,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, DEPTH: tl.constexpr, MATH: tl.constexpr,
):  # fmt: skip
    """Implicit GEMM of any filter [out, taps, in]. A program owns PIXELS by CHANNELS outputs."""
    TAPS: tl.constexpr = x.TAP_ROWS * x.TAP_COLUMNS
    tile, pixel, out = claim_tile(grid, outputs, PIXELS, CHANNELS)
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


@triton.jit
def thin_conv(
    grid, x, before, weight, sink, pixels, outputs,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, DEPTH: tl.constexpr, MATH: tl.constexpr,
):  # fmt: skip
    """A 3x3 convolution with few outputs. A program owns every channel of PIXELS - 2 pixels.

    `x` has three taps, one for each filter row. The filter's columns shift the thin result instead
    of the wide input, which is then loaded and activated three times rather than nine.
    """
    await_inputs(grid)
    tile = in_order(grid, tl.program_id(0), tl.num_programs(0))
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
    total = middle + tl.where(column > 0, left, 0.0) + tl.where(column < x.width - 1, right, 0.0)
    emit(sink, total, pixel, out, exists & (lane > 0) & (lane < PIXELS - 1), tile, pixels, PIXELS - 2)
