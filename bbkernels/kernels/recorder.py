"""The primitives on kernels: each call becomes a problem, for which an implementation is chosen and recorded."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .builder import Builder
from .geometry import ONE_PIXEL, Window
from .jobs import Jobs
from .operands import (
    IDENTITY,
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
    pixels,
    square_filter,
)
from .primitives import Convs, Primitives
from .problems import (
    AverageProblem,
    ConvBackwardProblem,
    ConvProblem,
    CorrectProblem,
    FinishProblem,
    FoldBatchProblem,
    GroupingProblem,
    GroupProblem,
    ImageWeightGradientProblem,
    MaxPoolProblem,
    NormSums,
    StackProblem,
    StageProblem,
    UnpoolProblem,
)
from .specs import MATH, Problem
from .triton import pack_filters, ranks, running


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
        self._tf32 = tf32 and builder.chip.capability >= 80
        self._folds = Jobs()
        self._updates = Jobs()
        #: They wait for one another, and for a `correct` that could share their launch.
        self._norms: list[NormSums] = []

    def finish(self) -> None:
        """Launch what has been put off. The gathered jobs read only the recording's inputs, so they go first."""
        builder, recording = self._builder, self._builder.recording
        self._add_up_sums()
        later, recording.work = recording.work, []
        builder.label = -1
        for math, jobs in builder.packing.items():
            pack_filters.record(builder, jobs, math)
        running.record_folds(builder, self._folds)
        running.record_updates(builder, self._updates)
        recording.work += later

    def _serve(self, problem: Problem) -> Any:
        # Partial weight gradients wait for a norm's sums, but no longer than until the next convolution.
        if self._norms or isinstance(problem, ConvBackwardProblem | GroupProblem | ImageWeightGradientProblem):
            self._add_up_sums()
        self._builder.label = self.label
        return self._builder.serve(problem)

    def _math(self, filter: Filter, shape: tuple[int, ...]) -> str:
        return tf32_math(filter, pixels(shape)) if self._tf32 else MATH[self.dtype]

    def allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._builder.allocate(shape, strides, dtype)

    def cast_filter(self, weight: Tensor, out: Tensor) -> None:
        self._builder.cast_filter(weight, out)

    def conv(self, x: Tensor, before: Activation, filter: Filter, out: Sink) -> Any:
        return self._serve(ConvProblem(x, before, filter, out, self._math(filter, out.tensor.shape)))

    def fused_stack(self, x: Tensor, before: Activation, convs: Convs, pool: Pool | None, out: Sink) -> Any:
        return self._serve(StackProblem(x, before, tuple(convs), pool, out, MATH[self.dtype]))

    def conv_backward(self, conv: ConvBackward) -> Any:
        return self._serve(ConvBackwardProblem.of(conv, self._math(conv.filter, conv.gradient.shape)))

    def group_backward(self, convs: Sequence[ConvBackward]) -> Any:
        math = self._math(convs[0].filter, convs[0].gradient.shape)
        return self._serve(GroupProblem(tuple(ConvBackwardProblem.of(conv, math) for conv in convs)))

    def pooled_weight_gradient(
        self, gradient: Unpooled, correction: Correction | None, filter: Filter, image: Tensor, out: Tensor
    ) -> None:
        math = self._math(filter, filter.output_shape(image.shape))
        self._serve(ImageWeightGradientProblem(gradient, correction, filter, image, IDENTITY, out, math))

    def max_pool(self, x: Tensor, before: Activation, window: Window, out: Sink, winners: Tensor | None) -> Any:
        return self._serve(MaxPoolProblem(x, before, window, out, winners))

    def max_pool_backward(self, gradient: Tensor, winners: Tensor, window: Window, into: GradientSink) -> Any:
        return self._serve(UnpoolProblem(gradient, winners, window, into))

    def average(self, x: Tensor, before: Activation, window: Window, out: Sink) -> Any:
        return self._serve(AverageProblem(x, before, window, out))

    def average_backward(self, gradient: Tensor, window: Window, into: GradientSink) -> Any:
        return self._serve(UnpoolProblem(gradient, None, window, into))

    def measure(self, x: Tensor) -> Any:
        return self._serve(AverageProblem(x, IDENTITY, ONE_PIXEL, Sink(x, measure=True), writes=False))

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

    def fold_ranks(
        self, moments: Tensor, count: int, parameters: NormParameters, affine: Tensor, sync: Synchronized
    ) -> None:
        ranks.record_fold(self._builder, moments, count, parameters, affine, sync)

    def repeat_gather(self, sync: Synchronized) -> None:
        ranks.record_gather(self._builder, sync)

    def update_running(self, running: RunningStatistics, affine: Tensor, count: int | Tensor) -> None:
        total, unbias = (count, None) if isinstance(count, Tensor) else (None, count / (count - 1))
        self._updates.add(affine=affine, channels=affine.shape[1], **vars(running), unbias=unbias, total=total)

    def finish_norm(
        self, sums: Tensor, affine: Tensor | None, eps: float, count: int | None, out: NormGradients
    ) -> None:
        if self._norms and not self._same_terms(self._norms[-1].out.correction, out.correction):
            self._add_up_sums()
        self._norms.append(NormSums(sums, affine, float(eps), count, out))

    def finish_ranks(self, sums: Tensor, affine: Tensor, eps: float, sync: Synchronized, out: NormGradients) -> None:
        self._add_up_sums()
        ranks.record_finish(self._builder, sums, affine, eps, sync, out)

    def correct(self, gradient: Tensor, correction: Correction | None, dropout: Dropout | None, out: Tensor) -> None:
        problem = CorrectProblem(gradient, correction, dropout, out)
        pending = self._norms[-1].out.correction if self._norms else None
        if correction and pending is not None and self._same_terms(pending[-len(correction.terms) :], correction.terms):
            self._add_up_sums(then=problem)
        else:
            self._serve(problem)

    def grouping(self, x: Tensor, weights: Sequence[Tensor], corrected: bool, recomputed: bool) -> Any:
        if not self._builder.chip.multiplies:
            return super().grouping(x, weights, corrected, recomputed)
        math = self._math(square_filter(weights[0]), x.shape)
        return self._builder.serve(GroupingProblem(x, tuple(weights), corrected, recomputed, math))

    def images_at_a_time(self, x: Tensor, bytes_per_image: int) -> Any:
        return self._serve(StageProblem(x, bytes_per_image))

    def _same_terms(self, one: Tensor | None, other: Tensor | None) -> bool:
        views = self._builder.recording.refer((one, other))
        return views[0] is not None and views[0] == views[1]

    def _add_up_sums(self, then: CorrectProblem | None = None) -> None:
        """Finish the waiting norms and weights in one launch."""
        norms, self._norms = tuple(self._norms), []
        weights, self._builder.weight_sums = tuple(self._builder.weight_sums), []
        if norms or weights:
            self._builder.serve(FinishProblem(norms, weights, then))
