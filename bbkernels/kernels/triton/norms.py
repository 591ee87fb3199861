"""What the kernels that work on a norm's per-channel vectors share.

An affine is a [4, channels] table of scale, shift, mean and biased variance.
"""

import triton
import triton.language as tl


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
