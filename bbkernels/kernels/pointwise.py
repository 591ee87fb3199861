"""Pools and norms on Triton kernels."""

from typing import Any

from torch import Tensor
from triton.language import constexpr

from . import tiles
from .operands import activation, rows
from .primitives import (
    IDENTITY,
    Activation,
    Correction,
    Dropout,
    GradientSink,
    NormGradients,
    NormParameters,
    Partials,
    RunningStatistics,
    Sink,
    pixels,
    window_of,
)
from .recorder import Recorder
from .tiles import ceil_div
from .triton import arguments, norm, pool


class Pointwise(Recorder):
    def _pool(
        self, kernel: Any, x: Tensor, before: Activation, out: Sink, *rest: Any, changes: Any = (), **constants: Any
    ) -> Any:
        count, channels = pixels(out.tensor.shape), out.tensor.shape[1]
        chosen = tiles.pointwise(kernel.__name__, count, channels, out.measure, self.chip)
        target, partials = self._tables(out, ceil_div(count, chosen.pixels))
        grid = (ceil_div(count, chosen.pixels) * ceil_div(channels, chosen.channels), 1)
        sizes = (count, *x.shape[2:], *out.tensor.shape[2:])
        self._stream(
            kernel,
            grid,
            chosen,
            rows(x),
            activation(before),
            target._replace(**dict(changes)),
            *sizes,
            *rest,
            **constants,
        )
        return partials

    def _unpool(self, gradient: Tensor, winners: Tensor | None, size: int, into: GradientSink) -> Any:
        count, channels = pixels(into.shape), into.shape[1]
        chosen = tiles.unpool(count, channels, self.chip)
        across = ceil_div(channels, chosen.channels)
        splits = self._splits(count, across, chosen)
        target, sums = self._tables(into, splits)
        sizes = (count, *into.shape[2:], *gradient.shape[2:], *window_of(size, into.shape))
        self._stream(
            pool.unpool,
            (across, splits),
            chosen,
            rows(gradient),
            winners,
            target,
            *sizes,
            SIZE=0 if winners is None else size,
        )
        return sums

    def max_pool(self, x: Tensor, before: Activation, size: int, out: Sink, winners: Tensor | None) -> Any:
        return self._pool(pool.max_pool, x, before, out, winners, SIZE=size)

    def max_pool_backward(self, gradient: Tensor, winners: Tensor, size: int, into: GradientSink) -> Any:
        return self._unpool(gradient, winners, size, into)

    def average(self, x: Tensor, before: Activation, size: int, out: Sink, **changes: Any) -> Any:
        return self._pool(
            pool.average, x, before, out, *window_of(size, x.shape), changes=changes, UNROLL=size * size or 16
        )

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
        self._launch(
            norm.fold_batch,
            (ceil_div(channels, chosen.channels), 1),
            chosen,
            *values,
            ROWS=chosen.pixels,
            CHANNELS=chosen.channels,
        )

    def update_running(self, running: RunningStatistics, affine: Tensor, count: int) -> None:
        tensors = running.mean, running.variance, running.counter, running.momentum
        self._updates.add(affine, affine.shape[1], *tensors, count / (count - 1))

    def finish_norm(
        self, sums: Tensor, affine: Tensor | None, eps: float, count: int | None, out: NormGradients
    ) -> None:
        targets = out.weight, out.bias, out.conv_bias, out.correction
        flags = constexpr(count is not None), constexpr(out.accumulate)
        self._finish_sums(
            arguments.NormSums(
                sums, sums.shape[0], sums.shape[1], affine, float(eps), 1 / (count or 1), *targets, *flags
            )
        )

    def settle(self, gradient: Tensor, correction: Correction | None, dropout: Dropout | None, out: Tensor) -> None:
        count, channels = pixels(out.shape), out.shape[1]
        chosen = tiles.pointwise("settle", count, channels, False, self.chip)
        grid = (ceil_div(count, chosen.pixels) * ceil_div(channels, chosen.channels), 1)
        mask = (dropout.keep, dropout.scale) if dropout else (None, 1.0)
        *terms, salt = (rows(correction.x), correction.terms, correction.salt) if correction else (None, None, 0)
        self._stream(norm.settle, grid, chosen, rows(gradient), *terms, *mask, rows(out), salt, count)
