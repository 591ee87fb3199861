"""Packs an image of few channels, so that each row of a filter's window is one aligned run of memory."""

import triton
import triton.language as tl
from torch import Tensor

from ..builder import Builder
from ..chip import Chip
from ..operands import Activation, Filter, packed_shape, pixels
from ..problems import PackImageProblem
from ..runtime.recording import Long
from ..sizes import ceil_div
from ..specs import Spec
from .launch import launch_pass
from .prologues import await_inputs, place, within
from .tiles import Tiles, elementwise_tiles


@triton.jit
def pack_image(
    order, x, out, pixels, channels, height, width, out_height, out_width, pad,
    image_stride, channel_stride, row_stride, column_stride,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Copy an image of any layout into pixels of CHANNELS channels inside a zero border."""
    await_inputs(order)
    pixel = (tl.program_id(0) * PIXELS + tl.arange(0, PIXELS))[:, None]
    channel = tl.arange(0, CHANNELS)[None, :]
    image, row, column = place(pixel, out_height, out_width)
    row, column = row - pad, column - pad
    inside = (pixel < pixels) & within(row, height) & within(column, width) & (channel < channels)
    at = image * image_stride + row * row_stride + column * column_stride + channel * channel_stride
    tl.store(out + pixel.to(tl.int64) * CHANNELS + channel, tl.load(x + at, inside, 0.0), pixel < pixels)


def configurations(problem: PackImageProblem[Spec], chip: Chip) -> list[Tiles]:
    out = problem.out
    return [tiles._replace(channels=out.channels) for tiles in elementwise_tiles(out.pixels, out.channels, chip)]


def record(builder: Builder, problem: PackImageProblem, tiles: Tiles) -> None:
    x, out = problem.x, problem.out
    image_stride, channel_stride, row_stride, column_stride = map(Long, x.stride())
    launch_pass(
        builder,
        pack_image,
        (ceil_div(pixels(out.shape), tiles.pixels), 1),
        tiles,
        x=x,
        out=out,
        pixels=pixels(out.shape),
        channels=x.shape[1],
        height=x.shape[2],
        width=x.shape[3],
        out_height=out.shape[2],
        out_width=out.shape[3],
        pad=problem.border,
        image_stride=image_stride,
        channel_stride=channel_stride,
        row_stride=row_stride,
        column_stride=column_stride,
    )


def packed_image(builder: Builder, x: Tensor, before: Activation, filter: Filter) -> Tensor:
    """`before(x)`, packed for `filter`."""
    x = builder.activated(x, before)
    out = builder.image(packed_shape(x.shape, filter.size, filter.stride)) if filter.packed is None else filter.packed
    builder.serve(PackImageProblem(x, out, border=filter.size // 2))
    return out
