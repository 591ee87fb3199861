"""Translates the primitives' operands into the records that Triton kernels take."""

from torch import Tensor
from triton.language import constexpr

from .primitives import Activation, Filter, GradientSink, Partials, Sink, aligned
from .runtime.recording import Aligned
from .triton import arguments


def rows(x: Tensor | None, channels: int = 0) -> arguments.Rows:
    if x is None:
        return arguments.Rows(None, Aligned(channels), Aligned(channels))
    return arguments.Rows(x, Aligned(x.stride(3)), Aligned(x.shape[1]))


def reach(x: Tensor) -> int:
    """How many channels a kernel may touch: whole 16-byte accesses, where the buffer has room for them."""
    return aligned(x.shape[1]) if x.stride(3) % 8 == x.storage_offset() % 8 == 0 else x.shape[1]


def activation(of: Activation) -> arguments.Activation:
    return arguments.Activation(of.affine, Aligned(0 if of.affine is None else of.affine.shape[1]), constexpr(of.relu))


def windows(x: Tensor, size: int) -> arguments.Windows:
    """`x` under a square filter of stride 1 that keeps its size."""
    taps, pad = constexpr(size), constexpr((size - 1) // 2)
    return arguments.Windows(
        rows(x), x.shape[2], x.shape[3], Aligned(x.stride(2)), None, None, None, taps, taps, pad, pad
    )


def aligned_windows(x: Tensor, size: int) -> arguments.Windows:
    """The same out to its `reach`, for a filter that is padded with zeros to match."""
    plain = windows(x, size)
    return (
        plain
        if reach(x) == x.shape[1]
        else plain._replace(rows=plain.rows._replace(channels=Aligned(reach(x))), used=x.shape[1])
    )


def image_windows(packed: Tensor, filter: Filter, out_shape: tuple[int, ...]) -> arguments.Windows:
    """A packed image under its filter: one tap for each filter row, which is a run of memory."""
    channels, line = packed.shape[1], packed.stride(2)
    return arguments.Windows(
        arguments.Rows(packed, Aligned(filter.stride * channels), Aligned((filter.size + 1) * channels)),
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


def sink(out: Sink, partials: Partials | None) -> arguments.Sink:
    return arguments.Sink(
        rows(out.tensor),
        None,
        activation(out.after),
        keep=out.dropout and out.dropout.keep,
        keep_scale=out.dropout.scale if out.dropout else 1.0,
        partials=partials and partials.table,
        counts=partials and partials.counts,
        WRITE=constexpr(True),
        GRADIENT=constexpr(False),
    )


def gradient_sink(into: GradientSink, sums: Tensor | None) -> arguments.GradientSink:
    target, x = rows(into.tensor, into.shape[1]), rows(into.x, into.shape[1])
    if into.accumulate and into.tensor is not None and into.x is not None:
        # The channels past the end get a gradient of zero, and so are written back as they were.
        target, x = target._replace(channels=Aligned(reach(into.tensor))), x._replace(channels=Aligned(reach(into.x)))
    return arguments.GradientSink(
        target,
        x,
        Aligned(into.shape[1]),
        activation(into.activation),
        sums,
        ACCUMULATE=constexpr(into.accumulate),
        GRADIENT=constexpr(True),
    )
