"""What kernels do to their results, going forward and going backward."""

import triton
import triton.language as tl

from .prologues import activate, coefficient, load_rows, normalize

# A GPU adds in a tree. The interpreter adds its far larger tiles in order, and needs more digits.
SUM_TYPE = tl.constexpr(tl.float64 if triton.knobs.runtime.interpret else tl.float32)


@triton.jit
def add_up(tile, AXIS: tl.constexpr):
    return tl.sum(tile.to(SUM_TYPE), AXIS).to(tl.float32)


@triton.jit
def store_rows(out, tile, pixel, channel, inside):
    tl.store(out.data + (pixel * out.pitch + channel), tile, inside & (channel < out.channels))


@triton.jit
def store_pairs(table, row, channel, channels, first, second):
    """Fill part of one row of a [rows, channels, 2] table from two vectors."""
    at = (row * channels + channel)[:, None] * 2 + tl.arange(0, 2)[None, :]
    tl.store(table + at, tl.join(first, second), (channel < channels)[:, None])


@triton.jit
def emit_values(sink, tile, pixel, channels, mine, row, pixels, SPAN: tl.constexpr):
    channel = channels[None, :]
    inside = channel < sink.rows.channels
    if sink.bias is not None:
        tile += tl.load(sink.bias + channels, channels < sink.rows.channels, 0.0).to(tl.float32)[None, :]
    tile = activate(tile, sink.after, channels)
    if sink.keep is not None:
        keep = tl.load(sink.keep + (pixel * sink.rows.channels + channel), mine & inside, 0)
        tile *= keep.to(tl.float32) * sink.keep_scale
    tile = tile.to(sink.rows.data.dtype.element_ty)
    if sink.WRITE:
        store_rows(sink.rows, tile, pixel, channel, mine)
    if sink.partials is not None:
        # Statistics describe the rounded values, since those are what later layers normalize.
        stored = tl.where(mine, tile.to(tl.float32), 0.0)
        count = tl.minimum(pixels - row * SPAN, SPAN).to(tl.float32)
        mean = add_up(stored, 0) / count
        centred = tl.where(mine, stored - mean[None, :], 0.0)
        squares = add_up(centred * centred, 0)
        store_pairs(sink.partials, row, channels, sink.rows.channels, mean, squares)
        tl.store(sink.counts + row, count)


@triton.jit
def load_input(into, pixel, channel, mine):
    x = tl.zeros((pixel.shape[0], channel.shape[1]), tl.float32)
    if into.x.data is not None:
        x = load_rows(into.x, pixel, channel, mine).to(tl.float32)
    return x


@triton.jit
def through_activation(into, gradient, x, scale, shift, pixel, channel, mine):
    """The gradient of the activation of `x` after the ReLU's mask, and then after the norm's scale."""
    if into.addend.data is not None:
        gradient += load_rows(into.addend, pixel, channel, mine).to(tl.float32)
    if into.activation.RELU:
        gradient = tl.where(normalize(x, into.activation, scale, shift) <= 0, 0.0, gradient)
    scaled = gradient
    if into.activation.affine is not None:
        scaled = gradient * scale
    return gradient, scaled


@triton.jit
def send_back(into, gradient, x, scale, shift, mean, pixel, channel, mine):
    """Take `gradient` through the activation of `x`, and store it. Returns the terms of BN's two sums."""
    gradient, scaled = through_activation(into, gradient, x, scale, shift, pixel, channel, mine)
    if into.rows.data is not None:
        if into.ACCUMULATE:
            scaled += load_rows(into.rows, pixel, channel, mine).to(tl.float32)
        store_rows(into.rows, scaled, pixel, channel, mine)
    return gradient, gradient * (x - mean)


@triton.jit
def emit_gradient(into, gradient, pixel, channels, mine, row):
    channel = channels[None, :]
    x = load_input(into, pixel, channel, mine)
    scale = coefficient(into.activation, 0, channels)
    shift = coefficient(into.activation, 1, channels)
    mean = coefficient(into.activation, 2, channels)
    gradient = tl.where(mine, gradient, 0.0)
    plain, weighted = send_back(into, gradient, x, scale, shift, mean, pixel, channel, mine)
    if into.sums is not None:
        plain, weighted = add_up(plain, 0), add_up(weighted, 0)
        store_pairs(into.sums, row, channels, into.channels, plain, weighted)


@triton.jit
def emit(sink, tile, pixel, channel, mine, row, pixels, SPAN: tl.constexpr):
    """Finish a float32 [pixels, channels] tile, the `row`-th of those that own SPAN pixels each."""
    if sink.GRADIENT:
        emit_gradient(sink, tile, pixel, channel, mine, row)
    else:
        emit_values(sink, tile, pixel, channel, mine, row, pixels, SPAN)
