"""The records that Triton kernels take, and how the primitives' operands become them.

Fields in capitals, and absent ones, are known at compile time.
"""

from typing import Any, NamedTuple

from torch import Tensor
from triton.language import constexpr

from ..operands import Activation, Correction, Filter, GradientSink, Partials, Sink, aligned, as_planes
from ..runtime.recording import Aligned
from ..specs import Spec


class Order(NamedTuple):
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


class AffineRelu(NamedTuple):
    affine: Any  # rows of scale, shift and mean
    pitch: Any
    channels: Any
    RELU: Any


class Epilogue(NamedTuple):
    """Where a forward tile goes, and what happens to it on the way."""

    rows: Rows
    bias: Any
    after: AffineRelu
    keep: Any
    keep_scale: Any
    partials: Any
    counts: Any
    WRITE: Any
    GRADIENT: Any


class CorrectionPrologue(NamedTuple):
    """A gradient's correction, if `terms` is present."""

    x: Rows
    terms: Any
    salt: Any


class GradientEpilogue(NamedTuple):
    """Where the gradient of `activation(x)` goes."""

    rows: Rows
    x: Rows
    addend: Rows
    channels: Any  # `rows` and `x` may reach further
    activation: AffineRelu
    sums: Any
    ACCUMULATE: Any
    GRADIENT: Any


def rows(x: Tensor | None, channels: int = 0) -> Rows:
    if x is None:
        return Rows(None, Aligned(channels), Aligned(channels))
    return Rows(x, Aligned(x.stride(-1)), Aligned(x.shape[1]))


def reach(x: Spec) -> int:
    """How many channels a kernel may touch: whole 16-byte accesses, where the buffer has room for them."""
    return aligned(x.channels) if x.aligned else x.channels


def rows_in_reach(x: Tensor) -> Rows:
    return Rows(x, Aligned(x.stride(-1)), Aligned(reach(Spec.of(x))))


def affine_relu(of: Activation) -> AffineRelu:
    pitch, channels = (0, 0) if of.affine is None else (of.affine.stride(0), of.affine.shape[1])
    return AffineRelu(of.affine, Aligned(pitch), Aligned(channels), constexpr(of.relu))


def correction_prologue(of: Correction | None) -> CorrectionPrologue:
    return CorrectionPrologue(rows(of.x), of.terms, of.salt) if of else CorrectionPrologue(rows(None), None, 0)


def windows(x: Tensor, size: int) -> Windows:
    """`x` under a square filter of stride 1 that keeps its size. Only a 1x1 takes other ranks than 2."""
    taps, pad = constexpr(size), constexpr((size - 1) // 2)
    return Windows(
        rows(x),
        height=as_planes(x.shape)[1],
        width=x.shape[-1],
        line=Aligned(x.shape[-1] * x.stride(-1)),
        image_step=None,
        row_step=None,
        used=None,
        TAP_ROWS=taps,
        TAP_COLUMNS=taps,
        PAD_ROWS=pad,
        PAD_COLUMNS=pad,
    )


def aligned_windows(x: Tensor, size: int) -> Windows:
    """The same out to its `reach`, for a filter that is padded with zeros to match."""
    wider = rows_in_reach(x)
    if wider.channels == x.shape[1]:
        return windows(x, size)
    return windows(x, size)._replace(rows=wider, used=x.shape[1])


def image_windows(packed: Tensor, filter: Filter, out_shape: tuple[int, ...]) -> Windows:
    """A packed image under its filter: one tap for each filter row, which is a run of memory."""
    channels, line = packed.shape[1], packed.stride(2)
    return Windows(
        Rows(packed, Aligned(filter.stride * channels), Aligned((filter.size + 1) * channels)),
        height=out_shape[2],
        width=out_shape[3],
        line=Aligned(line),
        image_step=Aligned(packed.stride(0)),
        row_step=Aligned(filter.stride * line),
        used=constexpr(filter.size * channels),
        TAP_ROWS=constexpr(filter.size),
        TAP_COLUMNS=constexpr(1),
        PAD_ROWS=constexpr(0),
        PAD_COLUMNS=constexpr(0),
    )


def epilogue(out: Sink, partials: Partials | None, bias: Tensor | None = None, writes: bool = True) -> Epilogue:
    return Epilogue(
        rows(out.tensor),
        bias,
        affine_relu(out.after),
        keep=out.dropout and out.dropout.keep,
        keep_scale=out.dropout.scale if out.dropout else 1.0,
        partials=partials and partials.table,
        counts=partials and partials.counts,
        WRITE=constexpr(writes),
        GRADIENT=constexpr(False),
    )


def gradient_epilogue(into: GradientSink, sums: Tensor | None) -> GradientEpilogue:
    target, x = rows(into.tensor, into.shape[1]), rows(into.x, into.shape[1])
    if into.accumulate and into.tensor is not None and into.x is not None:
        # The channels past the end get a gradient of zero, and so are written back as they were.
        target, x = rows_in_reach(into.tensor), rows_in_reach(into.x)
    return GradientEpilogue(
        target,
        x,
        rows(into.addend, into.shape[1]),
        Aligned(into.shape[1]),
        affine_relu(into.activation),
        sums,
        ACCUMULATE=constexpr(into.accumulate),
        GRADIENT=constexpr(True),
    )
