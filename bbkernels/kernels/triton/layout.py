"""Kernels that move images and filters between PyTorch's layouts and ours."""

import triton
import triton.language as tl

from .arguments import FilterLayout
from .prologues import await_inputs, operand, pick, place, within


@triton.jit
def pack_image(
    grid, x, out, pixels, channels, height, width, out_height, out_width, pad,
    image_stride, channel_stride, row_stride, column_stride,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Copy an image of any layout into pixels of CHANNELS channels inside a zero border."""
    await_inputs(grid)
    pixel = (tl.program_id(0) * PIXELS + tl.arange(0, PIXELS))[:, None]
    channel = tl.arange(0, CHANNELS)[None, :]
    image, row, column = place(pixel, out_height, out_width)
    row, column = row - pad, column - pad
    inside = (pixel < pixels) & within(row, height) & within(column, width) & (channel < channels)
    at = image * image_stride + row * row_stride + column * column_stride + channel * channel_stride
    tl.store(out + pixel.to(tl.int64) * CHANNELS + channel, tl.load(x + at, inside, 0.0), pixel < pixels)


@triton.jit
def locate(layout, line, inner):
    """Where an element of a packed filter lies in the weight, and whether it is there at all."""
    outer, row, column = place(line, layout.rows, layout.columns)
    at = layout.origin + outer * layout.outer_stride + row * layout.row_stride + column * layout.column_stride
    exists = (line < layout.lines) & (column < layout.used_columns)
    return at + inner * layout.inner_stride, exists & (inner < layout.used_inner)


@triton.jit
def pack_filters(grid, weight, out, layouts, LINES: tl.constexpr, INNER: tl.constexpr, MATH: tl.constexpr):
    """Cast and reorder many weights. Program (i, j) takes every i-th tile of weight j."""
    await_inputs(grid)
    job = tl.program_id(1)
    layout = FilterLayout(*[pick(field, job) for field in layouts])
    source, target = pick(weight, job), pick(out, job)
    across = (layout.inner + INNER - 1) // INNER
    for tile in range(tl.program_id(0), (layout.lines + LINES - 1) // LINES * across, tl.num_programs(0)):
        line = (tile // across * LINES + tl.arange(0, LINES))[:, None]
        inner = (tile % across * INNER + tl.arange(0, INNER))[None, :]
        at, exists = locate(layout, line, inner)
        value = operand(tl.load(source + at, exists, 0.0).to(tl.float32), MATH)
        tl.store(target + (line * layout.inner + inner), value, (line < layout.lines) & (inner < layout.inner))
