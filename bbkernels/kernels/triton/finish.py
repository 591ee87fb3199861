"""Adds up the partial sums that a backward kernel left, in a fixed order."""

import triton
import triton.language as tl

from .layout import locate
from .norm import inverse_deviation, load_pairs
from .prologues import await_inputs, divide


@triton.jit
def finish_weight(of, program, ROWS: tl.constexpr, ELEMENTS: tl.constexpr):
    index = program * ELEMENTS + tl.arange(0, ELEMENTS)
    total = tl.zeros((ROWS, ELEMENTS), tl.float32)
    for top in tl.range(0, of.rows, ROWS, loop_unroll_factor=4):
        row = (top + tl.arange(0, ROWS))[:, None]
        total += tl.load(
            of.partials + (row * of.size + index[None, :]), (row < of.rows) & (index < of.size)[None, :], 0.0
        )
    line = divide(index, of.layout.inner)
    at, exists = locate(of.layout, line, index - line * of.layout.inner)
    tl.store(of.out + at, tl.sum(total, 0), exists)


@triton.jit
def finish_norm(of, program, ROWS: tl.constexpr, CHANNELS: tl.constexpr):
    """The parameters' gradients, and the slope and offset in x that batch statistics add to x's."""
    channel = program * CHANNELS + tl.arange(0, CHANNELS)
    inside, terms = channel < of.channels, 2 * channel
    # The kernel's time is all latency, so these loads start before the sums.
    if of.affine is not None:
        scale = tl.load(of.affine + channel, inside, 0.0)
        mean = tl.load(of.affine + 2 * of.channels + channel, inside, 0.0)
        variance = tl.load(of.affine + 3 * of.channels + channel, inside, 1.0)
    slope, offset = tl.zeros((CHANNELS,), tl.float32), tl.zeros((CHANNELS,), tl.float32)
    if of.ACCUMULATE:
        slope, offset = tl.load(of.correction + terms, inside, 0.0), tl.load(of.correction + terms + 1, inside, 0.0)
    plains, weighteds = tl.zeros((ROWS, CHANNELS), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    for top in range(0, of.rows, ROWS):
        first, second = load_pairs(of.sums, top + tl.arange(0, ROWS), of.rows, channel, of.channels)
        plains += first
        weighteds += second
    plain, weighted = tl.sum(plains, 0), tl.sum(weighteds, 0)
    if of.bias is not None:
        tl.store(of.bias + channel, plain, inside)
    if of.affine is not None:
        inverse = inverse_deviation(variance, of.eps)
        if of.weight is not None:
            tl.store(of.weight + channel, weighted * inverse, inside)
        if of.correction is not None:
            own = -scale * inverse * (weighted * inverse * of.per_pixel)
            tl.debug_barrier()  # every warp has read the terms
            tl.store(of.correction + terms, slope + own, inside)
            tl.store(of.correction + terms + 1, offset - scale * plain * of.per_pixel - own * mean, inside)
        # Batch statistics cancel a bias before them.
        plain *= 0.0 if of.BATCH else scale
    if of.conv_bias is not None:
        tl.store(of.conv_bias + channel, plain, inside)


@triton.jit
def finish(
    grid, norm, weight, norm_programs,
    NORM_ROWS: tl.constexpr, CHANNELS: tl.constexpr, WEIGHT_ROWS: tl.constexpr, ELEMENTS: tl.constexpr,
):  # fmt: skip
    """A layer's norm and its weight in one launch. One that is absent has a tile size of 0."""
    await_inputs(grid)
    if tl.program_id(0) < norm_programs:
        if CHANNELS > 0:
            finish_norm(norm, tl.program_id(0), NORM_ROWS, CHANNELS)
    elif ELEMENTS > 0:
        finish_weight(weight, tl.program_id(0) - norm_programs, WEIGHT_ROWS, ELEMENTS)
