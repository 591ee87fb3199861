"""What batch statistics add to a gradient, for the kernels that apply it."""

import triton
import triton.language as tl

from .epilogues import store_rows
from .prologues import load_rows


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
def load_terms(correction, channel, channels):
    """The slopes and offsets of a vector of channels. Without a correction they go unused."""
    slope, offset = tl.zeros(channel.shape, tl.float32), tl.zeros(channel.shape, tl.float32)
    if correction.terms is not None:
        pairs = tl.load(correction.terms + (2 * channel[:, None] + tl.arange(0, 2)), (channel < channels)[:, None], 0.0)
        slope, offset = tl.split(pairs)
    return slope, offset


@triton.jit
def corrected(gradient, correction, slope, offset, pixel, channel, mine):
    """A tile of the gradient with its correction, in float32."""
    value = gradient.to(tl.float32)
    if correction.terms is not None:
        value += load_rows(correction.x, pixel, channel, mine).to(tl.float32) * slope + offset
    return value


@triton.jit
def rounded(value, correction, pixel, channel, DTYPE: tl.constexpr):
    """A corrected tile in DTYPE's precision. The correction is often under half a unit, which nearest would drop."""
    if correction.terms is not None and tl.float32 != DTYPE:
        value = round_stochastically(value, pixel * correction.x.channels + channel + correction.salt, DTYPE)
    return value


@triton.jit
def correct_tile(of, slope, offset, pixel, channel):
    """out = (gradient + slope * x + offset) * dropout"""
    mine = pixel < of.pixels
    value = corrected(load_rows(of.gradient, pixel, channel, mine), of.correction, slope, offset, pixel, channel, mine)
    if of.keep is not None:
        keep = tl.load(of.keep + (pixel * of.out.channels + channel), mine & (channel < of.out.channels), 0)
        value *= keep.to(tl.float32) * of.keep_scale
    value = rounded(value, of.correction, pixel, channel, of.out.data.dtype.element_ty)
    store_rows(of.out, value, pixel, channel, mine)
