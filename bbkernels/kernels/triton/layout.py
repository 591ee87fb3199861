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
def locate(layout, index):
    """Where element `index` of a packed filter lies in the weight, and whether it is there at all."""
    line, column, inner = place(index, layout.columns, layout.inner)
    outer, row = line // layout.rows, line % layout.rows
    at = layout.origin + outer * layout.outer_stride + row * layout.row_stride
    at += column * layout.column_stride + inner * layout.inner_stride
    return at, (index < layout.size) & (column < layout.used_columns) & (inner < layout.used_inner)


@triton.jit
def pack_filters(grid, weight, out, layouts, ELEMENTS: tl.constexpr, MATH: tl.constexpr):
    """Cast and reorder many weights. Program (i, j) works on weight j."""
    await_inputs(grid)
    job = tl.program_id(1)
    layout = FilterLayout(*[pick(field, job) for field in layouts])
    source, target = pick(weight, job), pick(out, job)
    for start in range(tl.program_id(0) * ELEMENTS, layout.size, tl.num_programs(0) * ELEMENTS):
        index = start + tl.arange(0, ELEMENTS)
        at, exists = locate(layout, index)
        value = tl.load(source + at, exists, 0.0).to(tl.float32)
        tl.store(target + index, operand(value, MATH), index < layout.size)


@triton.jit
def unpack_gradient(grid, partials, rows, layout, out, ROWS: tl.constexpr, ELEMENTS: tl.constexpr):
    """Add up [rows, size] partial gradients of a packed filter into the weight's own layout."""
    await_inputs(grid)
    index = tl.program_id(0) * ELEMENTS + tl.arange(0, ELEMENTS)
    total = tl.zeros((ROWS, ELEMENTS), tl.float32)
    for top in range(0, rows, ROWS):
        row = (top + tl.arange(0, ROWS))[:, None]
        inside = (row < rows) & (index < layout.size)[None, :]
        total += tl.load(partials + (row * layout.size + index[None, :]), inside, 0.0)
    at, exists = locate(layout, index)
    tl.store(out + at, tl.sum(total, 0), exists)
