"""Pooling of an activated image, and its gradient. A program owns PIXELS by CHANNELS results."""

import triton
import triton.language as tl

from .epilogues import add_up, emit_values, load_input, send_back, store_pairs
from .prologues import (
    await_inputs,
    claim_tile,
    coefficient,
    divide,
    in_order,
    load_rows,
    normalize,
    place,
    rectify,
    within,
)

NO_WINNER = tl.constexpr(255)


@triton.jit
def max_pool(
    grid, x, before, sink, pixels, height, width, out_height, out_width, winners,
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
            part = tl.zeros((PIXELS, CHANNELS), tl.float32)  # one long sum would lose digits
            for step in tl.static_range(UNROLL):
                tap = start + step
                inside = mine & (tap < rows * columns)
                value = load_rows(x, corner + (tap // columns * width + tap % columns), channel, inside)
                part += tl.where(inside, rectify(normalize(value, before, scale, shift), before), 0.0)
            total += part
        total *= 1.0 / (rows * columns)
    emit_values(sink, total.to(tl.float32), pixel, channels, mine, tile, pixels, PIXELS)


@triton.jit
def collect_wins(gradient, winners, image, row, column, channel, mine, out_height, out_width, SIZE: tl.constexpr):
    """Each input pixel collects from the windows that it won, so nothing needs an atomic."""
    row, column = row + (SIZE - 2), column + (SIZE - 2)
    total = tl.zeros((row.shape[0], channel.shape[1]), tl.float32)
    for window in tl.static_range((SIZE - 1) * (SIZE - 1)):
        out_row, out_column = (row >> 1) - window // 2, (column >> 1) - window % 2
        down, right = row - 2 * out_row, column - 2 * out_column
        inside = mine & (down < SIZE) & (right < SIZE)
        inside &= within(out_row, out_height) & within(out_column, out_width)
        source = (image * out_height + out_row) * out_width + out_column
        at = winners + (source * gradient.channels + channel)
        winner = tl.load(at, inside & (channel < gradient.channels), 0)
        share = load_rows(gradient, source, channel, inside).to(tl.float32)
        share = tl.where(winner == down * SIZE + right, share, 0.0)
        total += share
    return total


@triton.jit
def unpool(
    grid, gradient, winners, into, pixels, height, width, out_height, out_width, rows, columns,
    SIZE: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """The gradient of `max_pool`, given `winners`, or else of `average`.

    Program (i, j) owns block i of the channels and every j-th tile of pixels.
    """
    await_inputs(grid)
    channels = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    channel = channels[None, :]
    scale, shift = coefficient(into.activation, 0, channels), coefficient(into.activation, 1, channels)
    mean = coefficient(into.activation, 2, channels)
    plains, weighteds = tl.zeros((PIXELS, CHANNELS), tl.float32), tl.zeros((PIXELS, CHANNELS), tl.float32)
    tiles = (pixels + PIXELS - 1) // PIXELS
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        pixel = (in_order(grid, tile, tiles) * PIXELS + tl.arange(0, PIXELS))[:, None]
        image, row, column = place(pixel, height, width)
        mine = pixel < pixels
        x = load_input(into, pixel, channel, mine)
        if winners is not None:
            share = collect_wins(gradient, winners, image, row, column, channel, mine, out_height, out_width, SIZE)
        else:
            row, column = divide(row, rows), divide(column, columns)
            source, inside = (image * out_height + row) * out_width + column, (row < out_height) & (column < out_width)
            share = load_rows(gradient, source, channel, mine & inside).to(tl.float32) * (1.0 / (rows * columns))
        plain, weighted = send_back(into, share, x, scale, shift, mean, pixel, channel, mine)
        plains += plain
        weighteds += weighted
    if into.sums is not None:
        store_pairs(into.sums, tl.program_id(1), channels, gradient.channels, add_up(plains, 0), add_up(weighteds, 0))
