"""Weight gradients, alone or together with the input's gradient.

Both kernels read one tensor in place and the other through the filter's taps. Program (i, j) owns a
block of the weight gradient and every j-th tile of pixels, and writes one partial sum.
"""

import triton
import triton.language as tl

from .epilogues import add_up, send_back, store_pairs
from .prologues import (
    await_inputs,
    coefficient,
    in_order,
    load_rows,
    load_window,
    multiply,
    normalize,
    operand,
    rectify,
)


@triton.jit
def load_columns(x, pixel, column, pixels, MATH: tl.constexpr):
    """Part of the im2col matrix of `x`, whose columns run over taps and then channels."""
    TAPS: tl.constexpr = x.TAP_ROWS * x.TAP_COLUMNS
    if TAPS > 1:
        tap = column // x.rows.channels
        channel = column - tap * x.rows.channels
        tile, _ = load_window(x, pixel, tap, channel, (pixel < pixels) & (tap < TAPS))
    else:
        tile = load_rows(x.rows, pixel, column, pixel < pixels)
    return operand(tile, MATH)


@triton.jit
def store_partial(partials, block, channel, channels, column, columns):
    at = (tl.program_id(1) * channels + channel) * columns + column
    tl.store(partials + at, block, (channel < channels) & (column < columns))


@triton.jit
def weight_gradient(
    grid, x, before, shifted, partials, pixels,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, DEPTH: tl.constexpr, MATH: tl.constexpr,
):  # fmt: skip
    """`before(x)` transposed, times the im2col matrix of `shifted`, in CHANNELS by DEPTH blocks."""
    await_inputs(grid)
    columns = shifted.TAP_ROWS * shifted.TAP_COLUMNS * shifted.rows.channels
    across = (columns + DEPTH - 1) // DEPTH
    owned = tl.program_id(0) // across * CHANNELS + tl.arange(0, CHANNELS)
    channel = owned[:, None]
    column = (tl.program_id(0) % across * DEPTH + tl.arange(0, DEPTH))[None, :]
    scale, shift = coefficient(before, 0, owned, 1), coefficient(before, 1, owned, 1)
    total = tl.zeros((CHANNELS, DEPTH), tl.float32)
    tiles = (pixels + PIXELS - 1) // PIXELS
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        pixel = in_order(grid, tile, tiles) * PIXELS + tl.arange(0, PIXELS)
        plain = load_rows(x, pixel[None, :], channel, pixel[None, :] < pixels)
        plain = operand(rectify(normalize(plain, before, scale, shift), before), MATH)
        total = multiply(plain, load_columns(shifted, pixel[:, None], column, pixels, MATH), total, MATH)
    store_partial(partials, total, channel, x.channels, column, columns)


@triton.jit
def conv_backward(
    grid, gradient, weight, into, partials, pixels,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr,
    PREFETCH: tl.constexpr, MATH: tl.constexpr,
):  # fmt: skip
    """Input gradient, weight gradient and BN sums from one read of the input.

    The filter's taps times outputs fit HEAD + TAIL columns, two powers of two, so a program keeps
    its CHANNELS rows of the weight and of its gradient throughout. Tiles are [channels, pixels].
    """
    await_inputs(grid)
    channels, before = into.channels, into.activation
    columns = gradient.TAP_ROWS * gradient.TAP_COLUMNS * gradient.rows.channels
    owned = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    channel = owned[:, None]
    scale, shift = coefficient(before, 0, owned, 1), coefficient(before, 1, owned, 1)
    mean = coefficient(before, 2, owned, 1)
    weight += channel * columns
    head = tl.arange(0, HEAD)[None, :]
    head_weight = tl.load(weight + head, (channel < channels) & (head < columns), 0.0)
    head_total = tl.zeros((CHANNELS, HEAD), tl.float32)
    if TAIL > 0:
        tail = HEAD + tl.arange(0, TAIL)[None, :]
        tail_weight = tl.load(weight + tail, (channel < channels) & (tail < columns), 0.0)
        tail_total = tl.zeros((CHANNELS, TAIL), tl.float32)
    plain_sum, weighted_sum = tl.zeros((CHANNELS,), tl.float32), tl.zeros((CHANNELS,), tl.float32)
    tiles = (pixels + PIXELS - 1) // PIXELS
    for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), num_stages=PREFETCH):
        pixel = in_order(grid, tile, tiles) * PIXELS + tl.arange(0, PIXELS)
        mine = pixel[None, :] < pixels
        x = load_rows(into.x, pixel[None, :], channel, mine).to(tl.float32)
        head_gradient = load_columns(gradient, pixel[:, None], head, pixels, MATH)
        back = multiply(head_weight, tl.trans(head_gradient), None, MATH)
        if TAIL > 0:
            tail_gradient = load_columns(gradient, pixel[:, None], tail, pixels, MATH)
            back = multiply(tail_weight, tl.trans(tail_gradient), back, MATH)
        if partials is not None:
            active = operand(rectify(normalize(x, before, scale, shift), before), MATH)
            head_total = multiply(active, head_gradient, head_total, MATH)
            if TAIL > 0:
                tail_total = multiply(active, tail_gradient, tail_total, MATH)
        plain, weighted = send_back(into, back, x, scale, shift, mean, pixel[None, :], channel, mine)
        plain_sum += add_up(plain, 1)
        weighted_sum += add_up(weighted, 1)
    if partials is not None:
        store_partial(partials, head_total, channel, channels, head, columns)
        if TAIL > 0:
            store_partial(partials, tail_total, channel, channels, tail, columns)
    if into.sums is not None:
        store_pairs(into.sums, tl.program_id(1), owned, channels, plain_sum, weighted_sum)
