"""Pooling of an activated image, and its gradient. A program owns PIXELS by CHANNELS results."""

import triton
import triton.language as tl

from .epilogues import emit_gradient, emit_values
from .prologues import claim_tile, coefficient, load_rows, normalize, place, rectify, within

NO_WINNER = tl.constexpr(255)


@triton.jit
def max_pool(
    grid, x, before, sink, winners, pixels, height, width, out_height, out_width,
    SIZE: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Windows of SIZE at stride 2. `winners` gets each one's tap, or NO_WINNER if ReLU cut it."""
    tile, pixel, channels = claim_tile(grid, x.channels, PIXELS, CHANNELS)
    channel = channels[None, :]
    image, row, column = place(pixel, out_height, out_width)
    scale, shift = coefficient(before, 0, channels), coefficient(before, 1, channels)
    mine = pixel < pixels
    best = tl.full((PIXELS, CHANNELS), -float("inf"), tl.float32)
    top, left = 2 * row - (SIZE - 2), 2 * column - (SIZE - 2)
    winner = tl.broadcast_to(tl.where(top < 0, SIZE, 0) + tl.where(left < 0, 1, 0), best.shape)
    for tap in tl.static_range(SIZE * SIZE):
        inside = mine & within(top + tap // SIZE, height) & within(left + tap % SIZE, width)
        source = (image * height + top + tap // SIZE) * width + left + tap % SIZE
        # The norm comes first, since its scale can be negative.
        value = normalize(load_rows(x, source, channel, inside), before, scale, shift)
        value = tl.where(inside, value.to(tl.float32), -float("inf"))
        if winners is not None:
            winner = tl.where((value > best) | (value != value), tap, winner)
        best = tl.maximum(best, value, propagate_nan=tl.PropagateNan.ALL)
    if winners is not None:
        if before.RELU:
            winner = tl.where(best <= 0, NO_WINNER, winner)
        tl.store(winners + (pixel * x.channels + channel), winner, mine & (channel < x.channels))
    emit_values(sink, rectify(best, before), pixel, channels, mine, tile, pixels, PIXELS)


@triton.jit
def max_pool_backward(
    grid, gradient, winners, into, pixels, height, width, out_height, out_width,
    SIZE: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Each input pixel collects from the windows that it won, so nothing needs an atomic."""
    tile, pixel, channels = claim_tile(grid, gradient.channels, PIXELS, CHANNELS)
    channel = channels[None, :]
    image, row, column = place(pixel, height, width)
    row, column, mine = row + (SIZE - 2), column + (SIZE - 2), pixel < pixels
    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for window in tl.static_range((SIZE - 1) * (SIZE - 1)):
        out_row, out_column = (row >> 1) - window // 2, (column >> 1) - window % 2
        down, right = row - 2 * out_row, column - 2 * out_column
        inside = mine & (down < SIZE) & (right < SIZE)
        inside &= within(out_row, out_height) & within(out_column, out_width)
        source = (image * out_height + out_row) * out_width + out_column
        at = winners + (source * gradient.channels + channel)
        winner = tl.load(at, inside & (channel < gradient.channels), 0)
        share = load_rows(gradient, source, channel, inside).to(tl.float32)
        total += tl.where(winner == down * SIZE + right, share, 0.0)
    emit_gradient(into, total, pixel, channels, mine, tile)


@triton.jit
def average(
    grid, x, before, sink, pixels, height, width, out_height, out_width, rows, columns,
    UNROLL: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """The mean over disjoint windows of rows by columns. With UNROLL 1 they are single pixels."""
    tile, pixel, channels = claim_tile(grid, x.channels, PIXELS, CHANNELS)
    channel = channels[None, :]
    scale, shift = coefficient(before, 0, channels), coefficient(before, 1, channels)
    mine = pixel < pixels
    if UNROLL == 1:
        total = rectify(normalize(load_rows(x, pixel, channel, mine), before, scale, shift), before)
    else:
        image, row, column = place(pixel, out_height, out_width)
        corner = (image * height + row * rows) * width + column * columns
        total = tl.zeros((PIXELS, CHANNELS), tl.float32)
        for start in range(0, rows * columns, UNROLL):
            for step in tl.static_range(UNROLL):
                tap = start + step
                inside = mine & (tap < rows * columns)
                value = load_rows(x, corner + (tap // columns * width + tap % columns), channel, inside)
                total += tl.where(inside, rectify(normalize(value, before, scale, shift), before), 0.0)
        total *= 1.0 / (rows * columns)
    emit_values(sink, total.to(tl.float32), pixel, channels, mine, tile, pixels, PIXELS)


@triton.jit
def average_backward(
    grid, gradient, into, pixels, height, width, out_height, out_width, rows, columns,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    tile, pixel, channels = claim_tile(grid, gradient.channels, PIXELS, CHANNELS)
    channel = channels[None, :]
    image, row, column = place(pixel, height, width)
    row, column, mine = row // rows, column // columns, pixel < pixels
    source = (image * out_height + row) * out_width + column
    share = load_rows(gradient, source, channel, mine & (row < out_height) & (column < out_width))
    emit_gradient(into, share.to(tl.float32) * (1.0 / (rows * columns)), pixel, channels, mine, tile)
