"""A pool's windows over an image of any rank, as its kernels walk them: from a result to its taps, and back.

Every image has three axes here. One that it lacks has no extent, and costs nothing.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr

from ..geometry import Window
from ..sizes import ceil_div
from .prologues import divide, within

MOST_UNROLLED = 9
GLOBAL_UNROLL = 16  # the pixels that a global pool loads at a time


class Axis(NamedTuple):
    """All but the extents are known at compile time, except in a global pool."""

    extent: Any = None
    out_extent: Any = None
    size: Any = None
    stride: Any = None
    padding: Any = None
    dilation: Any = None
    overlap: Any = None  # the most windows that hold one pixel
    counted: Any = None  # the padding that an average divides by
    CLIPPED: Any = None  # a window may reach past the image


class Sliding(NamedTuple):
    depth: Axis
    rows: Axis
    columns: Axis
    taps: Any
    TAPS_AT_ONCE: Any
    OVERLAPS: Any
    OVERLAPS_AT_ONCE: Any


def at_once(counts: list[int]) -> int:
    """How much of a loop over these axes to unroll. It divides the whole."""
    return next((part for part in (math.prod(counts), counts[-1]) if part <= MOST_UNROLLED), 1)


def sliding(window: Window, extents: tuple[int, ...]) -> Sliding:
    one, zero = constexpr(1), constexpr(0)
    if window.copies:
        return Sliding(Axis(), Axis(), Axis(), one, one, one, one)
    if window.whole:  # an image's pixels follow one another, as those of one row would
        count = math.prod(extents)
        row = Axis(count, 1, count, count, zero, one, one, zero, constexpr(False))
        return Sliding(Axis(), Axis(), row, count, constexpr(GLOBAL_UNROLL), one, one)
    overlaps = list(map(ceil_div, window.spans, window.stride))
    axes = [Axis()] * (3 - len(extents))
    for i, out_extent in enumerate(window.positions(extents)):
        padding = window.padding[i]
        fixed = window.size[i], window.stride[i], padding, window.dilation[i], overlaps[i]
        counted, clipped = padding if window.counts_padding else 0, padding > 0 or window.ceil_mode
        axes.append(Axis(extents[i], out_extent, *map(constexpr, (*fixed, counted, clipped))))
    counts = window.taps, at_once(list(window.size)), math.prod(overlaps), at_once(overlaps)
    return Sliding(*axes, *map(constexpr, counts))


@triton.jit
def split(index, size):
    """The quotient and the remainder."""
    outer, inner = index, index * 0
    if size is not None:
        outer = divide(index, size)
        inner = index - outer * size
    return outer, inner


@triton.jit
def unravel(index, planes, rows, columns):
    """An index as its image, plane, row and column."""
    line, column = split(index, columns)
    sheet, row = split(line, rows)
    image, plane = split(sheet, planes)
    return image, plane, row, column


@triton.jit
def input_place(windows, pixel):
    return unravel(pixel, windows.depth.extent, windows.rows.extent, windows.columns.extent)


@triton.jit
def output_place(windows, pixel):
    return unravel(pixel, windows.depth.out_extent, windows.rows.out_extent, windows.columns.out_extent)


@triton.jit
def step_to_tap(axis, source, inside, out, tap):
    if axis.extent is not None:
        at = out * axis.stride - axis.padding + tap * axis.dilation
        source = source * axis.extent + at
        if axis.CLIPPED:
            inside = inside & within(at, axis.extent)
    return source, inside


@triton.jit
def under_tap(windows, place, tap, inside):
    """The input pixel under a tap of each window, and where that is image rather than padding."""
    _, front, down, right = unravel(tap, windows.depth.size, windows.rows.size, windows.columns.size)
    source, inside = step_to_tap(windows.depth, place[0], inside, place[1], front)
    source, inside = step_to_tap(windows.rows, source, inside, place[2], down)
    return step_to_tap(windows.columns, source, inside, place[3], right)


@triton.jit
def skip_padding(axis, tap, out):
    if axis.extent is not None:
        missing = tl.maximum(axis.padding - out * axis.stride, 0)
        tap = tap * axis.size + divide(missing + axis.dilation - 1, axis.dilation)
    return tap


@triton.jit
def first_tap(windows, place):
    """Of each window, the first that is not padding."""
    tap = skip_padding(windows.depth, place[0] * 0, place[1])
    return skip_padding(windows.columns, skip_padding(windows.rows, tap, place[2]), place[3])


@triton.jit
def times_covered(axis, count, out):
    if axis.extent is not None:
        if axis.CLIPPED:
            start = out * axis.stride - axis.padding
            count *= tl.minimum(start + axis.size, axis.extent + axis.counted) - tl.maximum(start, -axis.counted)
        else:
            count *= axis.size
    return count


@triton.jit
def share_of_each(windows, plane, row, column):
    """One over the number of pixels that the average at an output's place divides by."""
    count = times_covered(windows.depth, column * 0 + 1, plane)
    count = times_covered(windows.columns, times_covered(windows.rows, count, row), column)
    return 1.0 / count.to(tl.float32)


@triton.jit
def step_to_window(axis, window, tap, inside, index, back):
    out = index
    if axis.extent is not None:
        out = divide(index + axis.padding, axis.stride) - back
        offset = index + axis.padding - out * axis.stride
        step = divide(offset, axis.dilation)
        inside = inside & within(out, axis.out_extent) & (step < axis.size) & (step * axis.dilation == offset)
        window, tap = window * axis.out_extent + out, tap * axis.size + step
    return window, tap, inside, out


@triton.jit
def window_over(windows, place, which, inside):
    """One of the OVERLAPS windows that may hold each input pixel.

    Returns its output pixel, the tap that the input pixel is, its share of an average, and where there is one.
    """
    _, front, up, left = unravel(which, windows.depth.overlap, windows.rows.overlap, windows.columns.overlap)
    window, tap, inside, plane = step_to_window(windows.depth, place[0], place[0] * 0, inside, place[1], front)
    window, tap, inside, row = step_to_window(windows.rows, window, tap, inside, place[2], up)
    window, tap, inside, column = step_to_window(windows.columns, window, tap, inside, place[3], left)
    return window, tap, share_of_each(windows, plane, row, column), inside
