"""The primitives on Triton kernels. Each one records its launches; a Plan replays them."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv
from triton.language import constexpr

from . import jobs, tiles
from .chip import Chip
from .operands import activation, aligned_windows, gradient_sink, image_windows, rows, sink, windows
from .primitives import (
    IDENTITY,
    Activation,
    Correction,
    Dropout,
    Filter,
    GradientSink,
    NormGradients,
    NormParameters,
    Partials,
    Primitives,
    RunningStatistics,
    Sink,
    pixels,
    window_of,
)
from .recording import Aligned, Launch, Layout, Long, Recording
from .tiles import Problem, Tiles
from .triton import arguments, conv, conv_backward, finish, layout, norm, pool
from .triton.arguments import FilterLayout, Windows

MATH = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


def split_by_parity(weight: Tensor) -> Tensor:
    """A 7x7 filter of stride 2 as a 4x4 filter of stride 1 over 2x2 blocks of the image."""
    return F.pixel_unshuffle(F.pad(weight, (1, 0, 1, 0)), 2)


def join_parities(blocks: Tensor, height: int, width: int) -> Tensor:
    return F.pixel_shuffle(blocks, 2)[:, :, :height, :width]


@dataclass
class Fused(Primitives):
    tf32: bool
    chip: Chip
    recording: Recording
    math: str = field(init=False)  # of the convolution being recorded
    _filters: dict[str, jobs.Jobs] = field(default_factory=lambda: defaultdict(jobs.Jobs))
    _folds: jobs.Jobs = field(default_factory=jobs.Jobs)
    _updates: jobs.Jobs = field(default_factory=jobs.Jobs)
    _weight_sums: arguments.WeightSums | None = None  # waiting to share a launch with a norm's
    _backwards: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.math = MATH[self.dtype]

    def _choose_math(self, filter: Filter, count: int) -> None:
        if self.tf32 and not self.chip.interpreted:
            outputs, inputs = filter.weight.shape[:2]
            self.math = tiles.tf32_math(Problem(count, inputs, outputs, filter.size**2, "tf32"))

    def allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self.recording.allocate(Layout(tuple(shape), tuple(strides), dtype))

    def _launch(self, kernel: Any, grid: tuple[int, int], shape: Tiles, *values: Any, **constants: Any) -> None:
        order = arguments.Grid(int(self._backwards), constexpr(self.chip.capability >= 90))
        constants = {name: constants[name] for name in kernel.arg_names[1 + len(values) :]}
        launch = Launch(kernel, self.recording.refer((order, *values)), grid, constants, shape.warps, shape.stages, self.label)
        self.recording.work.append(launch)

    def _stream(self, kernel: Any, grid: tuple[int, int], shape: Tiles, *values: Any, **constants: Any) -> None:
        """Launch a kernel that passes over an image, the other way round from the last such one."""
        self._backwards = not self._backwards
        sizes = {"PIXELS": shape.pixels, "CHANNELS": shape.channels, "DEPTH": shape.depth, "MATH": self.math}
        self._launch(kernel, grid, shape, *values, **sizes, **constants)

    def finish(self) -> None:
        """Launch the gathered jobs. They read only the recording's inputs, so they can go first."""
        self._finish_sums(None)
        rest, self.recording.work, self.label = self.recording.work, [], -1
        for math, filters in self._filters.items():
            self._launch_filters(filters, math)
        for count, fields in self._folds.batches():
            width = 4096 if self.chip.interpreted else 256
            self._launch(norm.fold_running, (cdiv(max(fields[1]), width), count), Tiles(1, 1), *fields, CHANNELS=width)
        for count, fields in self._updates.batches():
            self._launch(norm.update_running, (1, count), Tiles(1, 1, warps=8), *fields, CHANNELS=1024)
        self.recording.work += rest

    def _launch_filters(self, filters: jobs.Jobs, math: str) -> None:
        for count, (weights, outs, *fields) in filters.batches():
            layouts = FilterLayout(*fields)
            chosen = tiles.pack(max(layouts.lines), max(layouts.inner), self.chip)
            most = max(cdiv(a, chosen.pixels) * cdiv(b, chosen.channels) for a, b in zip(layouts.lines, layouts.inner, strict=True))
            grid = (min(most, cdiv(chosen.waves * self.chip.processors, count)), count)
            self._launch(layout.pack_filters, grid, chosen, weights, outs, layouts, LINES=chosen.pixels, INNER=chosen.channels, MATH=math)

    def _packed(self, weight: Tensor, order: FilterLayout, filters: jobs.Jobs | None = None) -> Tensor:
        if weight.dtype == self.dtype and self.math != "tf32" and jobs.is_packed(order):
            return weight
        out = self.table(jobs.size_of(order), dtype=self.dtype)
        (filters or self._filters[self.math]).add(weight, out, *order)
        return out

    def _tables(self, out: Sink | GradientSink, count: int) -> tuple[Any, Any]:
        """The kernel's view of a sink that `count` rows of tiles write, and what they measure."""
        if isinstance(out, GradientSink):
            sums = self.table(count, out.shape[1], 2) if out.sums else None
            return gradient_sink(out, sums), sums
        partials = self._new_partials(out, count)
        return sink(out, partials), partials

    def _new_partials(self, out: Sink, count: int) -> Partials | None:
        return Partials(self.table(count, out.tensor.shape[1], 2), self.table(count)) if out.measure else None

    def _convolve(
        self, x: Windows, before: Activation, weight: Tensor, bias: Tensor | None, out: Sink | GradientSink
    ) -> Any:
        shape, reduces = (out.tensor.shape, out.measure) if isinstance(out, Sink) else (out.shape, out.sums)
        taps = int(x.TAP_ROWS.value * x.TAP_COLUMNS.value)
        problem = Problem(pixels(shape), x.rows.channels, shape[1], taps, self.math, not before.identity, reduces)
        if chosen := tiles.thin_conv(problem, self.chip):
            kernel, count = conv.thin_conv, cdiv(problem.pixels, chosen.pixels - 2)
            x = x._replace(TAP_COLUMNS=constexpr(1), PAD_COLUMNS=constexpr(0))
        else:
            chosen = tiles.conv(problem, self.chip)
            kernel, count = conv.conv, cdiv(problem.pixels, chosen.pixels)
        target, measured = self._tables(out, count)
        target = target if bias is None else target._replace(bias=bias)
        grid = (count * cdiv(problem.outputs, chosen.channels), 1)
        self._stream(kernel, grid, chosen, x, activation(before), weight, target, problem.pixels, Aligned(problem.outputs), JOINED=chosen.prefetch)
        return measured

    def _pack_image(self, x: Tensor, before: Activation, filter: Filter) -> Tensor:
        x, order, shape = self._activated(x, before), jobs.image_layout(filter.weight), filter.output_shape(x.shape)
        height = (shape[2] - 1) * filter.stride + order.rows
        width = cdiv((shape[3] - 1) * filter.stride + order.columns, 2) * 2
        packed = self.image((shape[0], order.inner, height, width))
        count = pixels(packed.shape)
        chosen = replace(tiles.pointwise("pack_image", count, order.inner, False, self.chip), channels=order.inner)
        sizes = (count, *x.shape[1:], height, width, filter.size // 2, *map(Long, x.stride()))
        self._stream(layout.pack_image, (cdiv(count, chosen.pixels), 1), chosen, x, packed, *sizes)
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
        problem = Problem(pixels(gradient.shape), into.shape[1], gradient.shape[1], filter.size**2, self.math)
        together = wants_input and into.x is not None and not filter.reads_image
        if together and (chosen := tiles.conv_backward(problem, self.chip)):
            return self._both_gradients(gradient, filter, into, weight_gradient, chosen)
        if weight_gradient is not None:
            assert into.x is not None
            self._weight_gradient(gradient, filter, into.x, into.before, weight_gradient)
        return self._input_gradient(gradient, filter, into) if wants_input else None

    def _splits(self, count: int, across: int, chosen: Tiles) -> int:
        """How many programs share the pixels, given `across` programs for each of them."""
        return max(1, min(chosen.waves * self.chip.processors // across, cdiv(count, 2 * chosen.pixels)))

    def _both_gradients(
        self, gradient: Tensor, filter: Filter, into: GradientSink, weight_gradient: Tensor | None, chosen: Tiles
    ) -> Tensor | None:
        count, across = pixels(gradient.shape), cdiv(into.shape[1], chosen.channels)
        splits, order = self._splits(count, across, chosen), jobs.backward_layout(filter.weight)
        partials = None if weight_gradient is None else self.table(splits, jobs.size_of(order))
        target, sums = self._tables(into, splits)
        head, tail = tiles.split_columns(filter.size**2 * gradient.shape[1])
        self._stream(
            conv_backward.conv_backward, (across, splits), chosen,
            windows(gradient, filter.size), self._packed(filter.weight, order), target, partials, count,
            HEAD=head, TAIL=tail, PREFETCH=chosen.stages if chosen.prefetch else None,
        )  # fmt: skip
        if partials is not None and weight_gradient is not None:
            self._unpack(partials, jobs.backward_layout(weight_gradient), weight_gradient)
        return sums  # type: ignore[no-any-return]

    def _weight_gradient(self, gradient: Tensor, filter: Filter, x: Tensor, before: Activation, out: Tensor) -> None:
        if filter.reads_image:
            shifted = image_windows(self._pack_image(x, before, filter), filter, gradient.shape)
            plain, before, order = gradient, IDENTITY, jobs.image_layout(out)
        else:
            plain, shifted, order = x, windows(gradient, filter.size), jobs.backward_layout(out)
        count, channels, width = pixels(gradient.shape), plain.shape[1], shifted.rows.channels
        columns = jobs.size_of(order) // channels
        chosen = tiles.weight_gradient(Problem(count, channels, width, columns // width, self.math), self.chip)
        across = cdiv(channels, chosen.channels) * cdiv(columns, chosen.depth)
        partials = self.table(self._splits(count, across, chosen), jobs.size_of(order))
        values = (rows(plain), activation(before), shifted, partials, count)
        self._stream(conv_backward.weight_gradient, (across, len(partials)), chosen, *values)
        self._unpack(partials, order, out)

    def _unpack(self, partials: Tensor, order: FilterLayout, out: Tensor) -> None:
        self._finish_sums(None)
        self._weight_sums = arguments.WeightSums(partials, len(partials), Aligned(jobs.size_of(order)), order, out)

    def _finish_sums(self, norm: arguments.NormSums | None) -> None:
        weight, self._weight_sums = self._weight_sums, None
        if norm is None and weight is None:
            return
        channels, size = norm.channels if norm else 0, weight.size if weight else 0
        by_channel = tiles.merge_sums(norm.rows if norm else 0, channels, self.chip)
        by_element = tiles.unpack(weight.rows if weight else 0, size, self.chip)
        first = cdiv(channels, by_channel.channels)
        self._launch(
            finish.finish, (first + cdiv(size, by_element.channels), 1), by_element, norm, weight, first,
            NORM_ROWS=by_channel.pixels, CHANNELS=by_channel.channels if norm else 0,
            WEIGHT_ROWS=by_element.pixels, ELEMENTS=by_element.channels if weight else 0,
        )  # fmt: skip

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

    def _call(self, function: Any, shape: tuple[int, ...], dtype: torch.dtype, *values: Any) -> Tensor:
        return self.recording.call(function, self.label, self.image(shape, dtype), *values)

    def _pool(self, kernel: Any, x: Tensor, before: Activation, out: Sink, *rest: Any, changes: Any = (), **constants: Any) -> Any:
        count, channels = pixels(out.tensor.shape), out.tensor.shape[1]
        chosen = tiles.pointwise(kernel.__name__, count, channels, out.measure, self.chip)
        target, partials = self._tables(out, cdiv(count, chosen.pixels))
        grid = (cdiv(count, chosen.pixels) * cdiv(channels, chosen.channels), 1)
        sizes = (count, *x.shape[2:], *out.tensor.shape[2:])
        self._stream(kernel, grid, chosen, rows(x), activation(before), target._replace(**dict(changes)), *sizes, *rest, **constants)
        return partials

    def _unpool(self, gradient: Tensor, winners: Tensor | None, size: int, into: GradientSink) -> Any:
        count, channels = pixels(into.shape), into.shape[1]
        chosen = tiles.unpool(0 if winners is None else size, count, channels, self.chip)
        across = cdiv(channels, chosen.channels)
        splits = self._splits(count, across, chosen)
        target, sums = self._tables(into, splits)
        sizes = (count, *into.shape[2:], *gradient.shape[2:], *window_of(size, into.shape))
        self._stream(pool.unpool, (across, splits), chosen, rows(gradient), winners, target, *sizes, SIZE=0 if winners is None else size)
        return sums

    def max_pool(self, x: Tensor, before: Activation, size: int, out: Sink, winners: Tensor | None) -> Any:
        return self._pool(pool.max_pool, x, before, out, winners, SIZE=size)

    def max_pool_backward(self, gradient: Tensor, winners: Tensor, size: int, into: GradientSink) -> Any:
        return self._unpool(gradient, winners, size, into)

    def average(self, x: Tensor, before: Activation, size: int, out: Sink, **changes: Any) -> Any:
        return self._pool(pool.average, x, before, out, *window_of(size, x.shape), changes=changes, UNROLL=size * size or 16)

    def average_backward(self, gradient: Tensor, size: int, into: GradientSink) -> Any:
        return self._unpool(gradient, None, size, into)

    def measure(self, x: Tensor) -> Any:
        return self.average(x, IDENTITY, 1, Sink(x, measure=True), WRITE=constexpr(False))

    def fold_running(self, norm: NormParameters, mean: Tensor, variance: Tensor, affine: Tensor) -> None:
        self._folds.add(affine, len(mean), mean, variance, float(norm.eps), norm.weight, norm.bias)

    def fold_batch(
        self, moments: Tensor, fresh: Partials | None, parameters: NormParameters | None, affine: Tensor | None
    ) -> None:
        count, width = fresh.table.shape[:2] if fresh else (0, 0)
        table = (fresh.table, fresh.counts) if fresh else (None, None)
        weights = (parameters.weight, parameters.bias, float(parameters.eps)) if parameters else (None, None, 0.0)
        channels = len(moments)
        chosen = tiles.merge(count, channels, self.chip)
        values = (moments, *table, count, channels - width, width, affine, channels, *weights)
        self._launch(norm.fold_batch, (cdiv(channels, chosen.channels), 1), chosen, *values, ROWS=chosen.pixels, CHANNELS=chosen.channels)

    def update_running(self, running: RunningStatistics, affine: Tensor, count: int) -> None:
        momentum = -1.0 if running.momentum is None else float(running.momentum)
        self._updates.add(affine, affine.shape[1], running.mean, running.variance, running.counter, momentum, count / (count - 1))

    def finish_norm(self, sums: Tensor, affine: Tensor | None, eps: float, count: int | None, out: NormGradients) -> None:
        targets = out.weight, out.bias, out.conv_bias, out.correction
        flags = constexpr(count is not None), constexpr(out.accumulate)
        self._finish_sums(arguments.NormSums(sums, *sums.shape[:2], affine, float(eps), 1 / (count or 1), *targets, *flags))

    def settle(self, gradient: Tensor, correction: Correction | None, dropout: Dropout | None, out: Tensor) -> None:
        count, channels = pixels(out.shape), out.shape[1]
        chosen = tiles.pointwise("settle", count, channels, False, self.chip)
        grid = (cdiv(count, chosen.pixels) * cdiv(channels, chosen.channels), 1)
        mask = (dropout.keep, dropout.scale) if dropout else (None, 1.0)
        *terms, salt = (rows(correction.x), correction.terms, correction.salt) if correction else (None, None, 0)
        self._stream(norm.settle, grid, chosen, rows(gradient), *terms, *mask, rows(out), salt, count)
