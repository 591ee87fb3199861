"""The orders in which kernels read a convolution's weight."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from .operands import packed_channels


class FilterLayout(NamedTuple):
    """Maps a dense [outer, rows, columns, inner] array, the packed filter, onto a weight. Kernels take it as it is."""

    lines: Any  # outer * rows * columns
    rows: Any
    columns: Any
    inner: Any
    used_columns: Any  # the others are zeros
    used_inner: Any
    origin: Any
    outer_stride: Any
    row_stride: Any
    column_stride: Any
    inner_stride: Any


def _layout(weight: Tensor, transposed: bool, columns: int, inner: int) -> FilterLayout:
    outer_axis, inner_axis = (1, 0) if transposed else (0, 1)
    rows, right = math.prod(weight.shape[2:-1]), weight.stride(-1)
    # The planes of a 3-D filter follow one another, so their rows count as one axis.
    down = weight.stride(-3 if weight.dim() == 5 and weight.shape[3] == 1 else -2)
    last_tap = (rows - 1) * down + (weight.shape[-1] - 1) * right
    return FilterLayout(
        lines=weight.shape[outer_axis] * rows * columns,
        rows=rows,
        columns=columns,
        inner=int(inner),
        used_columns=weight.shape[-1],
        used_inner=weight.shape[inner_axis],
        origin=last_tap if transposed else 0,
        outer_stride=weight.stride(outer_axis),
        row_stride=-down if transposed else down,
        column_stride=-right if transposed else right,
        inner_stride=weight.stride(inner_axis),
    )


def forward_layout(weight: Tensor, inputs: int | None = None) -> FilterLayout:
    """[outputs, rows, columns, inputs], perhaps padded to more inputs."""
    return _layout(weight, transposed=False, columns=weight.shape[-1], inner=inputs or weight.shape[1])


def backward_layout(weight: Tensor) -> FilterLayout:
    """[inputs, rows, columns, outputs] with the taps reversed: the transposed convolution's filter."""
    return _layout(weight, transposed=True, columns=weight.shape[-1], inner=weight.shape[0])


def image_layout(weight: Tensor) -> FilterLayout:
    """The forward layout, padded so that each filter row is an aligned run of a packed image."""
    return _layout(weight, transposed=False, columns=weight.shape[-1] + 1, inner=packed_channels(weight.shape[1]))


def size_of(layout: FilterLayout) -> int:
    return int(layout.lines * layout.inner)


def is_packed(layout: FilterLayout) -> bool:
    """Whether the weight already lies as `layout` would put it."""
    row = layout.columns * layout.inner
    unpadded = (layout.inner, layout.columns) == (layout.used_inner, layout.used_columns)
    taps_in_order = (layout.rows == 1 or layout.row_stride == row) and (
        layout.columns == 1 or layout.column_stride == layout.inner
    )
    return bool(unpadded and taps_in_order and layout.inner_stride == 1 and layout.outer_stride == layout.rows * row)
