"""The primitives on kernels: each call becomes a problem, for which an implementation is chosen and recorded."""

from typing import Any

import torch
from torch import Tensor

from .builder import Builder
from .jobs import Jobs
from .operands import (
    IDENTITY,
    Activation,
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
    pixels,
)
from .primitives import Convs, Primitives
from .problems import (
    MATH,
    AverageProblem,
    ConvBackwardProblem,
    ConvProblem,
    CorrectProblem,
    FoldBatchProblem,
    MaxPoolProblem,
    NormSums,
    Problem,
    StackProblem,
    UnpoolProblem,
)
from .triton import finish, pack_filters, running


def tf32_math(filter: Filter, count: int) -> str:
    """For a convolution over `count` pixels where TF32 is allowed.

    cuDNN keeps full precision in narrow or small ones even so. Three TF32 products match that, and such convolutions
    are not bound by arithmetic.
    """
    wide = all(channels >= 32 and channels % 8 == 0 for channels in (filter.inputs, filter.outputs))
    return "tf32" if wide and count * filter.weight.numel() > 2**25 else "tf32x3"


class Recorder(Primitives):
    def __init__(self, builder: Builder, tf32: bool) -> None:
        super().__init__(builder.dtype)
        self._builder = builder
        self._tf32 = tf32 and not builder.chip.interpreted
        self._folds = Jobs()
        self._updates = Jobs()

    def finish(self) -> None:
        """Launch what has been put off. The gathered jobs read only the recording's inputs, so they go first."""
        builder, recording = self._builder, self._builder.recording
        finish.add_up_sums(builder, None)
        later, recording.work = recording.work, []
        builder.label = -1
        for math, jobs in builder.packing.items():
            pack_filters.record(builder, jobs, math)
        running.record_folds(builder, self._folds)
        running.record_updates(builder, self._updates)
        recording.work += later

    def _serve(self, problem: Problem) -> Any:
        self._builder.label = self.label
        return self._builder.serve(problem)

    def _math(self, filter: Filter, out: Tensor) -> str:
        return tf32_math(filter, pixels(out.shape)) if self._tf32 else MATH[self.dtype]

    def allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._builder.allocate(shape, strides, dtype)

    def cast_filter(self, weight: Tensor, out: Tensor) -> None:
        self._builder.cast_filter(weight, out)

    def conv(self, x: Tensor, before: Activation, filter: Filter, out: Sink) -> Any:
        return self._serve(ConvProblem(x, before, filter, out, self._math(filter, out.tensor)))

    def fused_stack(self, x: Tensor, before: Activation, convs: Convs, pool: Pool | None, out: Sink) -> Any:
        return self._serve(StackProblem(x, before, tuple(convs), pool, out, MATH[self.dtype]))

    def conv_backward(
        self,
        gradient: Tensor,
        filter: Filter,
        into: GradientSink,
        weight_gradient: Tensor | None,
        correction: Correction | None = None,
    ) -> Any:
        math = self._math(filter, gradient)
        return self._serve(ConvBackwardProblem(gradient, correction, filter, into, weight_gradient, math))

    def max_pool(self, x: Tensor, before: Activation, size: int, out: Sink, winners: Tensor | None) -> Any:
        return self._serve(MaxPoolProblem(x, before, size, out, winners))

    def max_pool_backward(self, gradient: Tensor, winners: Tensor, size: int, into: GradientSink) -> Any:
        return self._serve(UnpoolProblem(gradient, winners, size, into))

    def average(self, x: Tensor, before: Activation, size: int, out: Sink) -> Any:
        return self._serve(AverageProblem(x, before, size, out))

    def average_backward(self, gradient: Tensor, size: int, into: GradientSink) -> Any:
        return self._serve(UnpoolProblem(gradient, None, size, into))

    def measure(self, x: Tensor) -> Any:
        return self._serve(AverageProblem(x, IDENTITY, 1, Sink(x, measure=True), writes=False))

    def fold_running(self, norm: NormParameters, mean: Tensor, variance: Tensor, affine: Tensor) -> None:
        self._folds.add(
            affine=affine,
            channels=len(mean),
            mean=mean,
            variance=variance,
            eps=float(norm.eps),
            weight=norm.weight,
            bias=norm.bias,
        )

    def fold_batch(
        self, moments: Tensor, fresh: Partials | None, parameters: NormParameters | None, affine: Tensor | None
    ) -> None:
        self._serve(FoldBatchProblem(moments, fresh, parameters, affine))

    def update_running(self, running: RunningStatistics, affine: Tensor, count: int) -> None:
        self._updates.add(affine=affine, channels=affine.shape[1], **vars(running), unbias=count / (count - 1))

    def finish_norm(
        self, sums: Tensor, affine: Tensor | None, eps: float, count: int | None, out: NormGradients
    ) -> None:
        finish.add_up_sums(self._builder, NormSums(sums, affine, float(eps), count, out))

    def correct(self, gradient: Tensor, correction: Correction | None, dropout: Dropout | None, out: Tensor) -> None:
        self._serve(CorrectProblem(gradient, correction, dropout, out))
