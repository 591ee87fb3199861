"""The primitives in plain PyTorch: the kernels' oracle, and the shared buffer on any device."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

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
    Unpooled,
    inside_border,
    pixels,
    window_of,
)
from .primitives import Convs, Primitives
from .runtime.recording import Layout

PIXEL_AXES = (0, 2, 3)


def per_channel(vector: Tensor) -> Tensor:
    return vector[:, None, None]


def round_stochastically(value: Tensor, salt: int, dtype: torch.dtype) -> Tensor:
    """Round a float32 image to a 16-bit type by the same hash as the kernel."""
    batch, channels, height, width = value.shape
    index = torch.arange(salt, salt + value.numel(), device=value.device)
    noise = index.view(batch, height, width, channels).permute(0, 3, 1, 2) * 0x9E3779B1 & 0xFFFFFFFF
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
            x = torch.addcmul(per_channel(activation.affine[1]), x, per_channel(activation.affine[0]))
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
            scaled = gradient if affine is None else gradient * per_channel(affine[0])
            into.tensor.copy_(scaled + into.tensor if into.accumulate else scaled)
        if not into.sums:
            return None
        x = 0 if into.x is None else into.x
        centred = x if affine is None else x - per_channel(affine[2])
        return torch.stack([gradient.sum(PIXEL_AXES), (gradient * centred).sum(PIXEL_AXES)], 1)[None]

    def cast_filter(self, weight: Tensor, out: Tensor) -> None:
        out.copy_(weight)

    def conv(self, x: Tensor, before: Activation, filter: Filter, out: Sink) -> Partials | None:
        x, weight = self._operand(x, before), self._operand(filter.weight)
        if filter.packed is not None:
            inside_border(filter.packed.zero_(), x.shape, filter.size).copy_(x)
        bias = None if filter.bias is None else filter.bias.to(self.exact)
        return self._emit(F.conv2d(x, weight, bias, filter.stride, filter.size // 2), out)

    def fused_stack(self, x: Tensor, before: Activation, convs: Convs, pool: Pool | None, out: Sink) -> bool:
        return False

    def conv_backward(self, conv: ConvBackward) -> Tensor | None:
        gradient, filter, into, weight_gradient = conv.gradient, conv.filter, conv.into, conv.weight_gradient
        if conv.correction:
            gradient = torch.empty_like(gradient)
            self.correct(conv.gradient, conv.correction, None, gradient)
        gradient, geometry = self._operand(gradient), (filter.stride, filter.size // 2)
        if weight_gradient is not None:
            assert into.x is not None
            x = self._operand(into.x, into.activation)
            weight_gradient.copy_(conv2d_weight(x, filter.weight.shape, gradient, *geometry))
        if into.tensor is None and not into.sums:
            return None
        weight = self._operand(filter.weight)
        return self._send_back(conv2d_input(into.shape, weight, gradient, *geometry), into)

    def group_backward(self, convs: Sequence[ConvBackward]) -> list[Tensor | None]:
        return [self.conv_backward(conv) for conv in convs]

    def pooled_weight_gradient(
        self, gradient: Unpooled, correction: Correction | None, filter: Filter, image: Tensor, out: Tensor
    ) -> None:
        shape = filter.output_shape(image.shape)
        unpooled = self.image(shape, self.exact)
        into = GradientSink(shape, unpooled, activation=Activation(gradient.affine))
        self.max_pool_backward(gradient.gradient, gradient.winners, gradient.size, into)
        self.conv_backward(ConvBackward(unpooled, filter, GradientSink(image.shape, None, image), out, correction))

    def _corners(self, pooled: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """The first row and column of each pooling window."""
        rows, columns = (2 * torch.arange(n, device=self.device) - (size - 2) for n in pooled.shape[2:])
        return rows[:, None], columns

    def max_pool(self, x: Tensor, before: Activation, size: int, out: Sink, winners: Tensor | None) -> Partials | None:
        best, index = F.max_pool2d(self._activate(x, before), size, 2, size - 2, return_indices=True)
        if winners is not None:
            top, left = self._corners(best, size)
            tap = (index // x.shape[3] - top) * size + index % x.shape[3] - left
            winners.copy_(tap.masked_fill((best <= 0) & before.relu, NO_WINNER))
        return self._emit(best, out)

    def max_pool_backward(self, gradient: Tensor, winners: Tensor, size: int, into: GradientSink) -> Tensor | None:
        top, left = self._corners(gradient, size)
        index = (top + winners // size) * into.shape[3] + left + winners % size
        index, gradient = (t.masked_fill(winners == NO_WINNER, 0).flatten(2) for t in (index, gradient))
        spread = torch.zeros(into.shape, dtype=self.exact, device=self.device)
        spread.flatten(2).scatter_add_(2, index, gradient.to(self.exact))
        return self._send_back(spread, into)

    def average(self, x: Tensor, before: Activation, size: int, out: Sink) -> Partials | None:
        return self._emit(F.avg_pool2d(self._activate(x, before), window_of(size, x.shape)), out)

    def average_backward(self, gradient: Tensor, size: int, into: GradientSink) -> Tensor | None:
        rows, columns = window_of(size, into.shape)
        share = gradient.to(self.exact) / (rows * columns)
        spread = share.repeat_interleave(rows, 2).repeat_interleave(columns, 3)
        margins = (0, into.shape[3] % columns, 0, into.shape[2] % rows)
        return self._send_back(F.pad(spread, margins), into)

    def measure(self, x: Tensor) -> Partials:
        variance, mean = torch.var_mean(x.to(self.exact), PIXEL_AXES, correction=0)
        count = pixels(x.shape)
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
            counts, total = fresh.counts[:, None], fresh.counts.sum()
            mean = (counts / total * means).sum(0)
            variance = (squares + counts * (means - mean) ** 2).sum(0) / total
            moments[-len(mean) :] = torch.stack([mean, variance], 1)
        if parameters and affine is not None:
            self.fold_running(parameters, moments[:, 0], moments[:, 1], affine)

    def update_running(self, running: RunningStatistics, affine: Tensor, count: int) -> None:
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

    cast_filter = conv = max_pool = average = measure = fold_running = fold_batch = _nothing  # type: ignore[assignment]
