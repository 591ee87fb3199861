"""Convolutions on Triton kernels, which completes the primitives for any GPU."""

from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from triton.language import constexpr

from . import jobs, tiles
from .operands import activation, aligned_windows, image_windows, rows, windows
from .pointwise import Pointwise
from .primitives import (
    IDENTITY,
    Activation,
    Filter,
    GradientSink,
    Partials,
    Sink,
    packed_shape,
    pixels,
)
from .runtime.recording import Aligned, Long
from .tiles import Problem, Tiles, ceil_div
from .triton import conv, conv_backward, layout
from .triton.arguments import Windows


def split_by_parity(weight: Tensor) -> Tensor:
    """A 7x7 filter of stride 2 as a 4x4 filter of stride 1 over 2x2 blocks of the image."""
    return F.pixel_unshuffle(F.pad(weight, (1, 0, 1, 0)), 2)


def join_parities(blocks: Tensor, height: int, width: int) -> Tensor:
    return F.pixel_shuffle(blocks, 2)[:, :, :height, :width]


class Fused(Pointwise):
    def _choose_math(self, filter: Filter, count: int) -> None:
        if self.tf32 and not self.chip.interpreted:
            outputs, inputs = filter.weight.shape[:2]
            self.math = tiles.tf32_math(Problem(count, inputs, outputs, filter.size**2, "tf32"))

    def _convolve(
        self, x: Windows, before: Activation, weight: Tensor, bias: Tensor | None, out: Sink | GradientSink
    ) -> Any:
        shape = out.tensor.shape if isinstance(out, Sink) else out.shape
        taps = int(x.TAP_ROWS.value * x.TAP_COLUMNS.value)
        rereads = isinstance(out, GradientSink) and out.x is not None
        problem = Problem(pixels(shape), x.rows.channels, shape[1], taps, self.math, not before.identity, rereads)
        problem = problem.reading(x.rows.data.itemsize)
        if chosen := tiles.thin_conv(problem, self.chip):
            kernel, chosen = conv.thin_conv, self._fitting(conv.thin_conv, problem, chosen)
            count = ceil_div(problem.pixels, chosen.pixels - 2)
            x = x._replace(TAP_COLUMNS=constexpr(1), PAD_COLUMNS=constexpr(0))
        else:
            kernel, chosen = conv.conv, self._fitting(conv.conv, problem, tiles.conv(problem, self.chip))
            count = ceil_div(problem.pixels, chosen.pixels)
        target, measured = self._tables(out, count)
        target = target if bias is None else target._replace(bias=bias)
        grid = (count * ceil_div(problem.outputs, chosen.channels), 1)
        values = (x, activation(before), weight, target, problem.pixels, Aligned(problem.outputs))
        self._stream(kernel, grid, chosen, *values, problem=problem)
        return measured

    def _pack_image(self, x: Tensor, before: Activation, filter: Filter) -> Tensor:
        x, shape = self._activated(x, before), packed_shape(x.shape, filter.size, filter.stride)
        packed = self.image(shape) if filter.packed is None else filter.packed
        _, channels, height, width = shape
        count = pixels(packed.shape)
        chosen = replace(tiles.pointwise("pack_image", count, channels, False, self.chip), channels=channels)
        sizes = (count, *x.shape[1:], height, width, filter.size // 2, *map(Long, x.stride()))
        self._stream(layout.pack_image, (ceil_div(count, chosen.pixels), 1), chosen, x, packed, *sizes)
        return packed

    def conv(self, x: Tensor, before: Activation, filter: Filter, out: Sink) -> Partials | None:
        self._choose_math(filter, pixels(out.tensor.shape))
        if filter.reads_image:
            source = image_windows(self._pack_image(x, before, filter), filter, out.tensor.shape)
            before, order = IDENTITY, jobs.image_layout(filter.weight)
        else:
            source = aligned_windows(x, filter.size)
            order = jobs.forward_layout(filter.weight, source.rows.channels)
        partials: Partials | None = self._convolve(source, before, self._packed(filter.weight, order), filter.bias, out)
        return partials

    def _activated(self, x: Tensor, before: Activation) -> Tensor:
        """`before(x)` in memory, for a convolution that has no prologue."""
        if before.identity:
            return x
        active = self.image(x.shape)
        self.average(x, before, 1, Sink(active))
        return active

    def conv_backward(
        self, gradient: Tensor, filter: Filter, into: GradientSink, weight_gradient: Tensor | None
    ) -> Tensor | None:
        self._choose_math(filter, pixels(gradient.shape))
        wants_input = into.tensor is not None or into.sums
        if wants_input and into.x is not None and not filter.reads_image:
            problem = Problem(pixels(gradient.shape), into.shape[1], gradient.shape[1], filter.size**2, self.math)
            problem = problem.reading(into.x.itemsize, gradient.itemsize)
            if chosen := tiles.conv_backward(problem, self.chip):
                return self._both_gradients(gradient, filter, into, weight_gradient, problem, chosen)
        if weight_gradient is not None:
            assert into.x is not None
            self._weight_gradient(gradient, filter, into.x, into.before, weight_gradient)
        return self._input_gradient(gradient, filter, into) if wants_input else None

    def _both_gradients(
        self,
        gradient: Tensor,
        filter: Filter,
        into: GradientSink,
        weight_gradient: Tensor | None,
        problem: Problem,
        chosen: Tiles,
    ) -> Tensor | None:
        chosen = self._fitting(conv_backward.conv_backward, problem, chosen)
        count, across = pixels(gradient.shape), ceil_div(into.shape[1], chosen.channels)
        splits, order = self._splits(count, across, chosen), jobs.backward_layout(filter.weight)
        partials = None if weight_gradient is None else self.table(splits, jobs.size_of(order))
        target, sums = self._tables(into, splits)
        head, tail = tiles.split_columns(filter.size**2 * gradient.shape[1])
        self._stream(
            conv_backward.conv_backward, (across, splits), chosen,
            windows(gradient, filter.size), self._packed(filter.weight, order), target, partials, count,
            HEAD=head, TAIL=tail, PREFETCH=chosen.stages if chosen.prefetch else None, problem=problem,
        )  # fmt: skip
        if partials is not None and weight_gradient is not None:
            self._unpack(partials, jobs.backward_layout(weight_gradient), weight_gradient)
        return sums

    def _weight_gradient(self, gradient: Tensor, filter: Filter, x: Tensor, before: Activation, out: Tensor) -> None:
        if filter.reads_image:
            shifted = image_windows(self._pack_image(x, before, filter), filter, gradient.shape)
            plain, before, order = gradient, IDENTITY, jobs.image_layout(out)
        else:
            plain, shifted, order = x, windows(gradient, filter.size), jobs.backward_layout(out)
        count, channels, width = pixels(gradient.shape), plain.shape[1], shifted.rows.channels
        columns = jobs.size_of(order) // channels
        problem = Problem(count, channels, width, columns // width, self.math)
        problem = problem.reading(plain.itemsize, shifted.rows.data.itemsize)
        chosen = self._fitting(conv_backward.weight_gradient, problem, tiles.weight_gradient(problem, self.chip))
        across = ceil_div(channels, chosen.channels) * ceil_div(columns, chosen.depth)
        partials = self.table(self._splits(count, across, chosen), jobs.size_of(order))
        values = (rows(plain), activation(before), shifted, partials, count)
        self._stream(conv_backward.weight_gradient, (across, len(partials)), chosen, *values, problem=problem)
        self._unpack(partials, order, out)

    def _input_gradient(self, gradient: Tensor, filter: Filter, into: GradientSink) -> Any:
        if filter.stride == 1:
            weight = self._packed(filter.weight, jobs.backward_layout(filter.weight))
            return self._convolve(windows(gradient, filter.size), IDENTITY, weight, None, into)
        outputs, inputs = filter.weight.shape[:2]
        split = self._call(split_by_parity, (outputs, 4 * inputs, 4, 4), filter.weight.dtype, filter.weight)
        weight = self._packed(split, jobs.backward_layout(split), now := jobs.Jobs())
        self._launch_filters(now, self.math)
        dtype = self.dtype if into.tensor is None else into.tensor.dtype
        blocks = self.image((gradient.shape[0], 4 * inputs, *gradient.shape[2:]), dtype)
        self._convolve(windows(gradient, 4), IDENTITY, weight, None, Sink(blocks))
        return self.average_backward(self._call(join_parities, into.shape, dtype, blocks, *into.shape[2:]), 1, into)
