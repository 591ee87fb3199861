"""The primitives in plain PyTorch: the kernels' oracle, and the shared buffer on any device."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from . import collectives, functional
from .geometry import Window
from .operands import (
    IDENTITY,
    NO_WINNER,
    Activation,
    ConvBackward,
    Correction,
    Dropout,
    Filter,
    GradientSink,
    NormGradients,
    NormParameters,
    Partials,
    Pool,
    RunningStatistics,
    Sink,
    Synchronized,
    Unpooled,
    inside_border,
    pixels,
)
from .primitives import Convs, Primitives
from .runtime.recording import Layout


def pixel_axes(image: Tensor) -> tuple[int, ...]:
    return 0, *range(2, image.dim())


def along(vector: Tensor, axis: int, image: Tensor) -> Tensor:
    """Shaped to broadcast over the image's other axes."""
    return vector.view(-1, *[1] * (image.dim() - 1 - axis))


def round_stochastically(value: Tensor, salt: int, dtype: torch.dtype) -> Tensor:
    """Round a float32 image to a 16-bit type by the same hash as the kernel."""
    index = torch.arange(salt, salt + value.numel(), device=value.device)
    noise = index.view(value.movedim(1, -1).shape).movedim(-1, 1) * 0x9E3779B1 & 0xFFFFFFFF
    noise = (noise ^ noise >> 15) * 0x85EBCA77 & 0xFFFFFFFF
    # The factor lines float16's subnormals up with float32's.
    dropped_bits, factor = (16, 1.0) if dtype == torch.bfloat16 else (13, 2.0**-112)
    dithered = (value * factor).view(torch.int32) + (noise >> (32 - dropped_bits)).int()
    truncated = (dithered >> dropped_bits) << dropped_bits
    return torch.where(value.isnan(), value, truncated.view(torch.float32) / factor)


class Reference(Primitives):
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(dtype)
        self.device = device

    def allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return Layout(shape, strides, dtype).empty(self.device)

    def _activate(self, x: Tensor, activation: Activation) -> Tensor:
        x = x.to(self.exact)
        if activation.affine is not None:
            x = torch.addcmul(along(activation.affine[1], 1, x), x, along(activation.affine[0], 1, x))
        return x.relu() if activation.relu else x

    def _operand(self, x: Tensor, activation: Activation = IDENTITY) -> Tensor:
        return self._activate(x, activation).to(self.dtype).to(self.exact)

    def _emit(self, values: Tensor, out: Sink) -> Partials | None:
        values = self._activate(values, out.after)
        if out.dropout:
            values = values * out.dropout.keep * out.dropout.scale
        out.tensor.copy_(values)
        return self.measure(out.tensor) if out.measure else None

    def _send_back(self, gradient: Tensor, into: GradientSink) -> Tensor | None:
        affine = into.activation.affine
        if into.addend is not None:
            gradient = gradient + into.addend
        if into.activation.relu:
            assert into.x is not None
            gradient = gradient.masked_fill(self._activate(into.x, into.activation) <= 0, 0)
        if into.tensor is not None:
            scaled = gradient if affine is None else gradient * along(affine[0], 1, gradient)
            into.tensor.copy_(scaled + into.tensor if into.accumulate else scaled)
        if not into.sums:
            return None
        x = 0 if into.x is None else into.x
        centred = x if affine is None else x - along(affine[2], 1, gradient)
        axes = pixel_axes(gradient)
        return torch.stack([gradient.sum(axes), (gradient * centred).sum(axes)], 1)[None]

    def cast_filter(self, weight: Tensor, out: Tensor) -> None:
        out.copy_(weight)

    def conv(self, x: Tensor, before: Activation, filter: Filter, out: Sink) -> Partials | None:
        x, weight = self._operand(x, before), self._operand(filter.weight)
        if filter.packed is not None:
            inside_border(filter.packed.zero_(), x.shape, filter.size).copy_(x)
        bias = None if filter.bias is None else filter.bias.to(self.exact)
        return self._emit(functional.convolve_with_border(x, weight, bias, filter.geometry), out)

    def fused_stack(self, x: Tensor, before: Activation, convs: Convs, pool: Pool | None, out: Sink) -> bool:
        return False

    def conv_backward(self, conv: ConvBackward) -> Tensor | None:
        gradient, filter, into, weight_gradient = conv.gradient, conv.filter, conv.into, conv.weight_gradient
        if conv.correction:
            gradient = torch.empty_like(gradient)
            self.correct(conv.gradient, conv.correction, None, gradient)
        gradient, weight, geometry = self._operand(gradient), self._operand(filter.weight), filter.geometry
        sliding = geometry.window, geometry.groups
        if weight_gradient is not None:
            assert into.x is not None
            x = functional.with_border(self._operand(into.x, into.activation), geometry.border)
            weight_gradient.copy_(functional.convolution_gradient(gradient, x, weight, *sliding, of="weight"))
        if into.tensor is None and not into.sums:
            return None
        x = functional.placeholder(gradient, (*into.shape[:2], *geometry.padded(into.shape[2:])))
        padded = functional.convolution_gradient(gradient, x, weight, *sliding, of="input")
        return self._send_back(functional.border_gradient(padded, geometry.border), into)

    def group_backward(self, convs: Sequence[ConvBackward]) -> list[Tensor | None]:
        return [self.conv_backward(conv) for conv in convs]

    def pooled_weight_gradient(
        self, gradient: Unpooled, correction: Correction | None, filter: Filter, image: Tensor, out: Tensor
    ) -> None:
        shape = filter.output_shape(image.shape)
        unpooled = self.image(shape, self.exact)
        into = GradientSink(shape, unpooled, activation=Activation(gradient.affine))
        self.max_pool_backward(gradient.gradient, gradient.winners, gradient.window, into)
        self.conv_backward(ConvBackward(unpooled, filter, GradientSink(image.shape, None, image), out, correction))

    def _axes(self, pooled: Tensor, extents: tuple[int, ...], window: Window) -> Iterator[tuple[Tensor, int, int, int]]:
        """From the last axis to the first: where each window starts, and the extent, window size and dilation."""
        for axis in reversed(range(len(extents))):
            starts = torch.arange(pooled.shape[2 + axis], device=self.device) * window.stride[axis]
            yield (
                along(starts - window.padding[axis], 2 + axis, pooled),
                extents[axis],
                window.size[axis],
                window.dilation[axis],
            )

    def max_pool(
        self, x: Tensor, before: Activation, window: Window, out: Sink, winners: Tensor | None
    ) -> Partials | None:
        best, index = functional.max_pool(self._activate(x, before), window)
        if winners is not None:
            tap, taps_inside = torch.zeros_like(index), 1
            for starts, extent, size, dilation in self._axes(best, x.shape[2:], window):
                tap += (index % extent - starts) // dilation * taps_inside
                index, taps_inside = index // extent, taps_inside * size
            winners.copy_(tap.masked_fill((best <= 0) & before.relu, NO_WINNER))
        return self._emit(best, out)

    def max_pool_backward(self, gradient: Tensor, winners: Tensor, window: Window, into: GradientSink) -> Tensor | None:
        tap, lost = winners.long(), winners == NO_WINNER
        index, pixels_inside = torch.zeros_like(tap), 1
        for starts, extent, size, dilation in self._axes(gradient, into.shape[2:], window):
            position = starts + tap % size * dilation
            lost |= (position < 0) | (position >= extent)  # a dilated window can miss the image altogether
            index += position * pixels_inside
            tap, pixels_inside = tap // size, pixels_inside * extent
        index, gradient = (t.masked_fill(lost, 0).flatten(2) for t in (index, gradient))
        spread = torch.zeros(into.shape, dtype=self.exact, device=self.device)
        spread.flatten(2).scatter_add_(2, index, gradient.to(self.exact))
        return self._send_back(spread, into)

    def average(self, x: Tensor, before: Activation, window: Window, out: Sink) -> Partials | None:
        return self._emit(functional.average(self._activate(x, before), window), out)

    def average_backward(self, gradient: Tensor, window: Window, into: GradientSink) -> Tensor | None:
        return self._send_back(functional.average_gradient(gradient.to(self.exact), into.shape, window), into)

    def measure(self, x: Tensor) -> Partials:
        count = pixels(x.shape)
        if count == 0:  # on a rank without a batch
            return Partials(self.table(1, x.shape[1], 2).zero_(), self.table(1).zero_())
        variance, mean = torch.var_mean(x.to(self.exact), pixel_axes(x), correction=0)
        return Partials(torch.stack([mean, variance * count], 1)[None], mean.new_full((1,), count))

    def fold_running(self, norm: NormParameters, mean: Tensor, variance: Tensor, affine: Tensor) -> None:
        mean, variance = mean.to(self.exact), variance.to(self.exact)
        scale = (1 if norm.weight is None else norm.weight) / (variance + norm.eps).sqrt()
        shift = (0 if norm.bias is None else norm.bias) - mean * scale
        affine.copy_(torch.stack([scale, shift, mean, variance]))

    def fold_batch(
        self, moments: Tensor, fresh: Partials | None, parameters: NormParameters | None, affine: Tensor | None
    ) -> None:
        if fresh:
            means, squares = fresh.table.unbind(2)
            counts, total = fresh.counts[:, None], fresh.counts.sum().clamp_min(1)
            mean = (counts / total * means).sum(0)
            variance = (squares + counts * (means - mean) ** 2).sum(0) / total
            moments[-len(mean) :] = torch.stack([mean, variance], 1)
        if parameters and affine is not None:
            self.fold_running(parameters, moments[:, 0], moments[:, 1], affine)

    def fold_ranks(
        self, moments: Tensor, count: int, parameters: NormParameters, affine: Tensor, sync: Synchronized
    ) -> None:
        sync.message.copy_(
            torch.cat([moments[:, 0], (moments[:, 1] + parameters.eps).rsqrt(), moments.new_full((1,), count)])
        )
        means, inverses, counts = collectives.all_gather(sync.message, sync.ranks).split([len(moments)] * 2 + [1], 1)
        variances = torch.where(counts > 0, (inverses**-2 - parameters.eps).clamp_min(0), 0)
        sync.total.copy_(counts.sum())
        ranks = Partials(torch.stack([means, variances * counts], 2), counts[:, 0])
        self.fold_batch(torch.empty_like(moments), ranks, parameters, affine)

    def repeat_gather(self, sync: Synchronized) -> None:
        collectives.all_gather(sync.message, sync.ranks)

    def update_running(self, running: RunningStatistics, affine: Tensor, count: int | Tensor) -> None:
        running.counter.add_(1)
        share = torch.where(running.momentum < 0, 1 / running.counter.to(self.exact), running.momentum)
        for old, new in ((running.mean, affine[2]), (running.variance, affine[3] * count / (count - 1))):
            # Through .data, since stock's update does not count as a write for autograd either.
            old.data.copy_((1 - share) * old.to(self.exact) + share * new)

    def finish_norm(
        self, sums: Tensor, affine: Tensor | None, eps: float, count: int | None, out: NormGradients
    ) -> None:
        plain, weighted = sums.sum(0).unbind(1)
        if out.bias is not None:
            out.bias.copy_(plain)
        if affine is not None:
            scale, _, mean, variance = affine
            if out.weight is not None:
                out.weight.copy_(weighted / (variance + eps).sqrt())
            if out.correction is not None and count:
                slope = -scale * weighted / (variance + eps) / count
                terms = torch.stack([slope, -scale * plain / count - slope * mean], 1)
                out.correction.copy_(terms + out.correction if out.accumulate else terms)
            plain = plain * (0 if count else scale)
        if out.conv_bias is not None:
            out.conv_bias.copy_(plain)

    def finish_ranks(self, sums: Tensor, affine: Tensor, eps: float, sync: Synchronized, out: NormGradients) -> None:
        plain, weighted = collectives.all_reduce(sums, sync.ranks) / sync.total.clamp_min(1)
        scale, _, mean, variance = affine
        slope = -scale * weighted / (variance + eps)
        if out.correction is not None:
            terms = torch.stack([slope, -scale * plain - slope * mean], 1)
            out.correction.copy_(terms + out.correction if out.accumulate else terms)
        if out.conv_bias is not None:
            own_mean, own_count = sync.message[: len(mean)], sync.message[-1]
            out.conv_bias.add_(own_count * (slope * (own_mean - mean) - scale * plain))

    def correct(self, gradient: Tensor, correction: Correction | None, dropout: Dropout | None, out: Tensor) -> None:
        value = gradient.to(self.exact)
        if correction:
            value = value + self._activate(correction.x, Activation(correction.terms.T))
        if dropout:
            value = value * dropout.keep * dropout.scale
        if correction and out.dtype != self.exact:
            value = round_stochastically(value, correction.salt, out.dtype)
        out.copy_(value)


class ShapesOnly(Reference):
    """Allocates what a schedule asks for and computes nothing."""

    def _nothing(self, *_: Any) -> Any:
        return None

    cast_filter = conv = max_pool = average = measure = fold_running = _nothing  # type: ignore[assignment]
    fold_batch = fold_ranks = _nothing  # type: ignore[assignment]
