"""Batch normalization's work on per-channel vectors, and the correction of its input gradient.

An affine is a [4, channels] table of scale, shift, mean and biased variance.
"""

import triton
import triton.language as tl

from .epilogues import store_rows
from .prologues import await_inputs, claim_tile, load_rows, pick


@triton.jit
def load_optional(vector, channel, channels, ABSENT: tl.constexpr):
    value = tl.full(channel.shape, ABSENT, tl.float32)
    if vector is not None:
        value = tl.load(vector + channel, channel < channels, ABSENT).to(tl.float32)
    return value


@triton.jit
def inverse_deviation(variance, eps):
    return tl.div_rn(1.0, tl.sqrt_rn(variance + eps))


@triton.jit
def store_affine(affine, channel, channels, mean, variance, weight, bias, eps):
    inside, scale = channel < channels, weight * inverse_deviation(variance, eps)
    shift = bias - mean * scale
    tl.store(affine + channel, scale, inside)
    tl.store(affine + channels + channel, shift, inside)
    tl.store(affine + 2 * channels + channel, mean, inside)
    tl.store(affine + 3 * channels + channel, variance, inside)


@triton.jit
def load_pairs(table, row, rows, channel, channels):
    """Two [rows, channels] blocks of a [rows, channels, 2] table, zero outside it."""
    inside = (row < rows)[:, None] & ((channel >= 0) & (channel < channels))[None, :]
    at = (row[:, None] * channels + channel[None, :])[:, :, None] * 2 + tl.arange(0, 2)
    return tl.split(tl.load(table + at, inside[:, :, None], 0.0))


@triton.jit
def fold_running(grid, affine, channels, mean, variance, eps, weight, bias, CHANNELS: tl.constexpr):
    """The affines of many norms from their running statistics. Program (i, j) works on norm j."""
    await_inputs(grid)
    job, channel = tl.program_id(1), tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    count = pick(channels, job)
    store_affine(
        pick(affine, job), channel, count,
        load_optional(pick(mean, job), channel, count, 0.0),
        load_optional(pick(variance, job), channel, count, 1.0),
        load_optional(None if weight is None else pick(weight, job), channel, count, 1.0),
        load_optional(None if bias is None else pick(bias, job), channel, count, 0.0),
        pick(eps, job),
    )  # fmt: skip


@triton.jit
def fold_batch(
    grid, moments, partials, counts, rows, first, fresh, affine, channels, weight, bias, eps,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Merge the `fresh` channels from `first` on into `moments`, then fold a norm over all channels.

    `moments` is [channels, 2]. The merge is Chan's, in a fixed order. A program owns CHANNELS.
    """
    await_inputs(grid)
    start = tl.program_id(0) * CHANNELS
    channel = start + tl.arange(0, CHANNELS)
    # The kernel's time is all latency, so these loads start before the merge.
    gamma, beta = load_optional(weight, channel, channels, 1.0), load_optional(bias, channel, channels, 0.0)
    mean = tl.load(moments + 2 * channel, channel < first, 0.0)
    variance = tl.load(moments + 2 * channel + 1, channel < first, 0.0)
    if partials is not None:
        seen = tl.zeros((CHANNELS,), tl.float32)
        centre, squares = tl.zeros((CHANNELS,), tl.float32), tl.zeros((CHANNELS,), tl.float32)
        for top in range(0, tl.where(start + CHANNELS > first, rows, 0), ROWS):
            row = top + tl.arange(0, ROWS)
            count = tl.load(counts + row, row < rows, 0.0)[:, None]
            means, spreads = load_pairs(partials, row, rows, channel - first, fresh)
            count = tl.broadcast_to(count, means.shape)
            added = tl.sum(count, 0)
            middle = tl.sum(count * means, 0) / tl.maximum(added, 1.0)
            apart = means - middle[None, :]
            share, step = added / tl.maximum(seen + added, 1.0), middle - centre
            squares += tl.sum(spreads + count * apart * apart, 0) + step * step * seen * share
            centre += step * share
            seen += added
        mean = tl.where(channel < first, mean, centre)
        variance = tl.where(channel < first, variance, squares / tl.maximum(seen, 1.0))
        merged = (channel >= first) & (channel < channels)
        tl.store(moments + 2 * channel, mean, merged)
        tl.store(moments + 2 * channel + 1, variance, merged)
    if affine is not None:
        store_affine(affine, channel, channels, mean, variance, gamma, beta, eps)


@triton.jit
def blend(running, batch, share, inside):
    old = tl.load(running, inside).to(tl.float32)
    tl.store(running, (1.0 - share) * old + share * batch, inside)


@triton.jit
def update_running(grid, affine, channels, mean, variance, counter, momentum, unbias, CHANNELS: tl.constexpr):
    """Program (0, j) updates norm j. A negative momentum asks for the cumulative average."""
    await_inputs(grid)
    job = tl.program_id(1)
    count, steps = pick(channels, job), tl.load(pick(counter, job)) + 1
    share = tl.load(pick(momentum, job))
    share = tl.where(share < 0, 1.0 / steps.to(tl.float32), share)
    for start in range(0, count, CHANNELS):
        channel = start + tl.arange(0, CHANNELS)
        batch, inside = pick(affine, job) + 2 * count + channel, channel < count
        blend(pick(mean, job) + channel, tl.load(batch, inside), share, inside)
        unbiased = tl.load(batch + count, inside) * pick(unbias, job)
        blend(pick(variance, job) + channel, unbiased, share, inside)
    tl.debug_barrier()  # every warp has read the counter
    tl.store(pick(counter, job), steps)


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
def settle(
    grid, gradient, x, correction, keep, keep_scale, out, salt, pixels,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """out = (gradient + slope * x + offset) * dropout. A program owns PIXELS by CHANNELS."""
    _, pixel, channels = claim_tile(grid, out.channels, PIXELS, CHANNELS)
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
