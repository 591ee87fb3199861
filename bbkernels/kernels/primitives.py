"""The primitives that every schedule is written over."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .geometry import Window
from .operands import (
    IDENTITY,
    Activation,
    ConvBackward,
    Correction,
    Dropout,
    Filter,
    GradientSink,
    Grouping,
    NormGradients,
    NormParameters,
    Partials,
    Pool,
    RunningStatistics,
    Sink,
    Synchronized,
    Unpooled,
    channels_last_strides,
)
from .runtime.recording import contiguous_strides

Convs = Sequence[tuple[Filter, Activation]]


class Allocator(ABC):
    """Images are of `dtype`, as the operands of products are. Tables of sums are of `exact`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.exact = torch.promote_types(dtype, torch.float32)

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Uninitialized memory."""

    def image(self, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        return self.allocate(shape, channels_last_strides(shape), dtype or self.dtype)

    def table(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.allocate(shape, contiguous_strides(shape), dtype or self.exact)


class Primitives(Allocator):
    """`Reference` computes them at once in PyTorch, and `Recorder` records launches of kernels."""

    label = -1  # the run being served, for `explain`

    @abstractmethod
    def cast_filter(self, weight: Tensor, out: Tensor) -> None:
        """Copy a weight into `out`, which is channels-last and in the products' type."""

    @abstractmethod
    def conv(self, x: Tensor, before: Activation, filter: Filter, out: Sink) -> Partials | None:
        """Convolve `before(x)`, which is padded with zeros after the activation."""

    @abstractmethod
    def conv_backward(self, conv: ConvBackward) -> Tensor | None:
        """Both gradients of `conv`. `into.x` is its input wherever a mask or the weight needs it.

        With a `correction` it takes the gradient as `correct` would give it.
        """

    @abstractmethod
    def group_backward(self, convs: Sequence[ConvBackward]) -> list[Tensor | None]:
        """`conv_backward` of several 1x1 convolutions that read one `x`, and add into one gradient of it."""

    @abstractmethod
    def pooled_weight_gradient(
        self, gradient: Unpooled, correction: Correction | None, filter: Filter, image: Tensor, out: Tensor
    ) -> None:
        """The weight gradient of a convolution of an image, whose result went through a norm and a max pool."""

    @abstractmethod
    def max_pool(
        self, x: Tensor, before: Activation, window: Window, out: Sink, winners: Tensor | None
    ) -> Partials | None:
        """Pool `before(x)`.

        `winners` receives the first tap that holds each maximum, or NO_WINNER where ReLU cut it.
        """

    @abstractmethod
    def max_pool_backward(self, gradient: Tensor, winners: Tensor, window: Window, into: GradientSink) -> Tensor | None:
        """Send each gradient to its winner."""

    @abstractmethod
    def average(self, x: Tensor, before: Activation, window: Window, out: Sink) -> Partials | None:
        """Average `before(x)` over each window. ONE_PIXEL makes it a copy."""

    @abstractmethod
    def average_backward(self, gradient: Tensor, window: Window, into: GradientSink) -> Tensor | None:
        """Spread each gradient over its window."""

    @abstractmethod
    def measure(self, x: Tensor) -> Partials:
        """The statistics of an image that no primitive of ours wrote."""

    @abstractmethod
    def fold_running(self, norm: NormParameters, mean: Tensor, variance: Tensor, affine: Tensor) -> None:
        """Fill `affine` from running statistics."""

    @abstractmethod
    def fold_batch(
        self, moments: Tensor, fresh: Partials | None, parameters: NormParameters | None, affine: Tensor | None
    ) -> None:
        """Merge `fresh` into the last rows of `moments`, [channels, 2] means and variances. Then
        fill `affine` from all of them, if there is a norm."""

    @abstractmethod
    def fold_ranks(
        self, moments: Tensor, count: int, parameters: NormParameters, affine: Tensor, sync: Synchronized
    ) -> None:
        """Fill `affine` and `sync` from the statistics of every rank. This one has `moments`, of `count` pixels."""

    @abstractmethod
    def repeat_gather(self, sync: Synchronized) -> None:
        """Send this rank's statistics again, for ranks that are recomputing the norm."""

    @abstractmethod
    def update_running(self, running: RunningStatistics, affine: Tensor, count: int | Tensor) -> None:
        """Blend in the statistics of a batch of `count` pixels, and count the batch."""

    @abstractmethod
    def finish_norm(
        self, sums: Tensor, affine: Tensor | None, eps: float, count: int | None, out: NormGradients
    ) -> None:
        """Turn a GradientSink's sums into `out`. `count` is None under running statistics."""

    @abstractmethod
    def finish_ranks(self, sums: Tensor, affine: Tensor, eps: float, sync: Synchronized, out: NormGradients) -> None:
        """After `finish_norm` without a count, add what all ranks' sums contribute to `correction` and `conv_bias`."""

    @abstractmethod
    def correct(self, gradient: Tensor, correction: Correction | None, dropout: Dropout | None, out: Tensor) -> None:
        """out = dropout(gradient + slope * x + offset), a corrected value rounded stochastically.

        Nothing else may read those terms afterwards, since the `finish_norm` just before may have left them unwritten.
        """

    def grouping(self, x: Tensor, weights: Sequence[Tensor], corrected: bool, recomputed: bool) -> Grouping:
        """A schedule's option. `weights` are those of the 1x1 convolutions that could form a group, the last layer's
        first, and `x` is that layer's input."""
        return Grouping(layers=1, correct_early=True)

    def images_at_a_time(self, x: Tensor, bytes_per_image: int) -> int:
        """A schedule's option: how much of the batch `x` goes through a stage together, in inference."""
        return x.shape[0]

    @abstractmethod
    def fused_stack(self, x: Tensor, before: Activation, convs: Convs, pool: Pool | None, out: Sink) -> bool:
        """Do a whole `conv_stack` of one or two convolutions in one kernel, or else do nothing and say so."""

    def conv_stack(self, x: Tensor, before: Activation, convs: Convs, pool: Pool | None, out: Sink) -> Partials | None:
        """Convolutions, each with the activation after it, and then perhaps a max pool, where nothing needs the
        images between them. Those may never be written."""
        for index, (filter, after) in enumerate(convs):
            remaining = convs[index:]
            if len(remaining) == 1 and not pool:
                return self.conv(x, before, filter, replace(out, after=after))
            if len(remaining) <= 2 and not out.measure and self.fused_stack(x, before, remaining, pool, out):
                return None
            between = self.image(filter.output_shape(x.shape))
            self.conv(x, before, filter, Sink(between, after))
            x, before = between, IDENTITY
        assert pool is not None
        # The ReLU again, so that the winners record its mask.
        return self.max_pool(x, Activation(relu=after.relu), pool.window, out, pool.winners)
