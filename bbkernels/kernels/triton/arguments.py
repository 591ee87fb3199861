"""The records that kernels take. Fields in capitals, and absent ones, are known at compile time."""

from typing import Any, NamedTuple


class Grid(NamedTuple):
    """How a launch relates to the one before it."""

    backwards: Any  # start at the last tile, which the previous kernel left in L2
    OVERLAP: Any  # programmatic dependent launch


class Rows(NamedTuple):
    data: Any
    pitch: Any
    channels: Any


class Windows(NamedTuple):
    """An image seen through a convolution's taps, one row for each output pixel.

    A packed image carries its own zero border and is addressed by `image_step` and `row_step`. Its
    "channels" are a whole row of the filter. Where `used` is present, only so many channels count.
    """

    rows: Rows
    height: Any
    width: Any
    line: Any  # elements from one filter row to the next
    image_step: Any
    row_step: Any
    used: Any
    TAP_ROWS: Any
    TAP_COLUMNS: Any
    PAD_ROWS: Any
    PAD_COLUMNS: Any


class Activation(NamedTuple):
    affine: Any  # rows of scale, shift and mean
    channels: Any
    RELU: Any


class Sink(NamedTuple):
    """Where a forward tile goes, and what happens to it on the way."""

    rows: Rows
    bias: Any
    after: Activation
    keep: Any
    keep_scale: Any
    partials: Any
    counts: Any
    WRITE: Any
    GRADIENT: Any


class GradientSink(NamedTuple):
    """Where the gradient of `activation(x)` goes."""

    rows: Rows
    x: Rows
    channels: Any  # `rows` and `x` may reach further
    activation: Activation
    sums: Any
    ACCUMULATE: Any
    GRADIENT: Any


class FilterLayout(NamedTuple):
    """Maps a dense [outer, rows, columns, inner] array onto a convolution's weight."""

    lines: Any  # outer * rows * columns
    rows: Any
    columns: Any
    inner: Any
    used_columns: Any
    used_inner: Any
    origin: Any
    outer_stride: Any
    row_stride: Any
    column_stride: Any
    inner_stride: Any


class WeightSums(NamedTuple):
    """[rows, size] partial gradients of a packed filter, and the tensor that gets their sum."""

    partials: Any
    rows: Any
    size: Any
    layout: FilterLayout
    out: Any


class NormSums(NamedTuple):
    """[rows, channels, 2] partial sums of g and g * (x - mean), and the tensors that they fill."""

    sums: Any
    rows: Any
    channels: Any
    affine: Any
    eps: Any
    per_pixel: Any
    weight: Any
    bias: Any
    conv_bias: Any
    correction: Any
    BATCH: Any
    ACCUMULATE: Any
