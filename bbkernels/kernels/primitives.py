"""The primitives that every schedule is written over.

Images have PyTorch's shape [batch, channels, height, width] and lie channels-last in memory, perhaps
as a range of channels in a wider buffer. Only `conv` on an image filter takes other strides.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from .runtime.recording import contiguous_strides

NO_WINNER = 255
MOST_IMAGE_CHANNELS = 8
PACKED_PIXEL = 4  # the fewest channels of a packed image


@dataclass(frozen=True)
class Activation:
    """An optional norm, as a [4, channels] table of scale, shift, mean and variance; then ReLU."""

    affine: Tensor | None = None
    relu: bool = False

    @property
    def identity(self) -> bool:
        return self.affine is None and not self.relu


IDENTITY = Activation()


@dataclass(frozen=True)
class Filter:
    """A square convolution padded by half its size, with its weight as the module holds it."""

    weight: Tensor
    bias: Tensor | None = None
    stride: int = 1
    packed: Tensor | None = None  # where to leave the packed image, if the caller wants to keep it

    @property
    def size(self) -> int:
        return self.weight.shape[2]

    @property
    def reads_image(self) -> bool:
        return reads_image(self.weight.shape, self.stride)

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[0], self.weight.shape[0], *((size - 1) // self.stride + 1 for size in shape[2:])


def packed_channels(channels: int) -> int:
    return max(PACKED_PIXEL, 1 << (channels - 1).bit_length())


def packed_shape(shape: tuple[int, ...], size: int, stride: int) -> tuple[int, ...]:
    """A packed image has a border of zeros, and room for one more column of the filter."""
    last_row, last_column = ((extent - 1) // stride * stride for extent in shape[2:])
    return shape[0], packed_channels(shape[1]), last_row + size, (last_column + size + 2) // 2 * 2


def inside_border(packed: Tensor, shape: tuple[int, ...], size: int) -> Tensor:
    """The image of `shape` that was packed for a filter of `size`."""
    border = size // 2
    return packed[:, : shape[1], border : border + shape[2], border : border + shape[3]]


def reads_image(weight: tuple[int, ...], stride: int) -> bool:
    """Whether a filter's input has too few channels to be read in place, and is packed first."""
    return stride > 1 or (weight[2] > 1 and weight[1] <= MOST_IMAGE_CHANNELS)


@dataclass(frozen=True)
class Dropout:
    keep: Tensor  # uint8, dense, of the output's shape
    scale: float


@dataclass(frozen=True)
class Pool:
    size: int
    winners: Tensor | None


@dataclass(frozen=True)
class Correction:
    """What batch statistics add to the gradient of `x`: [channels, 2] slopes in x and offsets."""

    x: Tensor
    terms: Tensor
    salt: int  # makes each layer's rounding its own


@dataclass(frozen=True)
class Sink:
    """Where a result goes, after `after` and dropout. With `measure` its writer returns Partials."""

    tensor: Tensor
    after: Activation = IDENTITY
    dropout: Dropout | None = None
    measure: bool = False


@dataclass(frozen=True)
class GradientSink:
    """Where the gradient g of `activation(x)` goes.

    g is masked by the ReLU. `tensor`, if there is one, receives `scale * g`. With `sums` the writer
    returns [rows, channels, 2] partial sums of g and g * (x - mean).
    """

    shape: tuple[int, ...]
    tensor: Tensor | None
    x: Tensor | None = None
    activation: Activation = IDENTITY
    accumulate: bool = False
    sums: bool = False
    rectified: bool = False  # the activation is a ReLU that `x` has already been through

    @property
    def before(self) -> Activation:
        """What turns `x` into the input of the layer that reads it."""
        return IDENTITY if self.rectified else self.activation


@dataclass(frozen=True)
class Partials:
    """Statistics of disjoint sets of pixels: [rows, channels, 2] means and centred sums of squares."""

    table: Tensor
    counts: Tensor


@dataclass(frozen=True)
class NormParameters:
    weight: Tensor | None
    bias: Tensor | None
    eps: float


@dataclass(frozen=True)
class RunningStatistics:
    mean: Tensor
    variance: Tensor
    counter: Tensor
    momentum: Tensor  # one value, since it may change on every step; a negative one asks for the cumulative average


@dataclass(frozen=True)
class NormGradients:
    """What `finish_norm` fills. `correction` is [channels, 2]: a slope in x and an offset."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    conv_bias: Tensor | None = None
    correction: Tensor | None = None
    accumulate: bool = False


def pixels(shape: tuple[int, ...]) -> int:
    return shape[0] * shape[2] * shape[3]


def aligned(channels: int) -> int:
    """Rounded up to whole 16-byte accesses."""
    return (channels + 7) // 8 * 8


def channels_last_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    _, channels, height, width = shape
    return height * width * channels, 1, width * channels, channels


def window_of(size: int, shape: tuple[int, ...]) -> tuple[int, int]:
    """The rows and columns that an average of `size` covers. Size 0 is the whole image."""
    return (size, size) if size else (shape[2], shape[3])


@dataclass
class Primitives(ABC):
    """One implementation of the primitives. Products take operands of `dtype`."""

    dtype: torch.dtype
    exact: torch.dtype = field(init=False)
    label: int = field(init=False, default=-1)  # the run being served, for `explain`

    def __post_init__(self) -> None:
        self.exact = torch.promote_types(self.dtype, torch.float32)

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Uninitialized memory."""

    def image(self, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        return self.allocate(shape, channels_last_strides(shape), dtype or self.dtype)

    def table(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.allocate(shape, contiguous_strides(shape), dtype or self.exact)

    @abstractmethod
    def cast_filter(self, weight: Tensor, out: Tensor) -> None:
        """Copy a weight into `out`, which is channels-last and in the products' type."""

    @abstractmethod
    def conv(self, x: Tensor, before: Activation, filter: Filter, out: Sink) -> Partials | None:
        """Convolve `before(x)`, which is padded with zeros after the activation."""

    @abstractmethod
    def conv_backward(
        self, gradient: Tensor, filter: Filter, into: GradientSink, weight_gradient: Tensor | None
    ) -> Tensor | None:
        """Both gradients of `conv`. `into.x` is its input wherever a mask or the weight needs it."""

    @abstractmethod
    def max_pool(self, x: Tensor, before: Activation, size: int, out: Sink, winners: Tensor | None) -> Partials | None:
        """Pool `before(x)` at stride 2: size 2, or size 3 with padding.

        `winners` receives the first tap that holds each maximum, or NO_WINNER where ReLU cut it.
        """

    @abstractmethod
    def max_pool_backward(self, gradient: Tensor, winners: Tensor, size: int, into: GradientSink) -> Tensor | None:
        """Send each gradient to its winner."""

    @abstractmethod
    def average(self, x: Tensor, before: Activation, size: int, out: Sink) -> Partials | None:
        """Average `before(x)` over disjoint windows. Size 1 copies; size 0 is global pooling."""

    @abstractmethod
    def average_backward(self, gradient: Tensor, size: int, into: GradientSink) -> Tensor | None:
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
    def update_running(self, running: RunningStatistics, affine: Tensor, count: int) -> None:
        """Blend in the statistics of a batch of `count` pixels, and count the batch."""

    @abstractmethod
    def finish_norm(
        self, sums: Tensor, affine: Tensor | None, eps: float, count: int | None, out: NormGradients
    ) -> None:
        """Turn a GradientSink's sums into `out`. `count` is None under running statistics."""

    @abstractmethod
    def settle(self, gradient: Tensor, correction: Correction | None, dropout: Dropout | None, out: Tensor) -> None:
        """out = dropout(gradient + slope * x + offset), a corrected value rounded stochastically."""

    def conv_stack(
        self,
        x: Tensor,
        before: Activation,
        convs: Sequence[tuple[Filter, Activation]],
        pool: Pool | None,
        out: Sink,
    ) -> Partials | None:
        """Convolutions, each with the activation after it, and then perhaps a max pool, where
        nothing needs the images between them. An implementation may never write those."""
        if len(convs) > 1:
            # One at a time up to the last two, which an implementation may take together; and then up to the last.
            rest = 2 if len(convs) > 2 else 1
            for filter, after in convs[:-rest]:
                x, before = self._between(x, before, filter, after), IDENTITY
            return self.conv_stack(x, before, convs[-rest:], pool, out)
        filter, after = convs[0]
        if not pool:
            return self.conv(x, before, filter, replace(out, after=after))
        x = self._between(x, before, filter, after)
        # The ReLU again, so that the winners record its mask.
        return self.max_pool(x, Activation(relu=after.relu), pool.size, out, pool.winners)

    def _between(self, x: Tensor, before: Activation, filter: Filter, after: Activation) -> Tensor:
        between = self.image(filter.output_shape(x.shape))
        self.conv(x, before, filter, Sink(between, after))
        return between

    def corrected_conv_backward(
        self,
        gradient: Tensor,
        correction: Correction,
        filter: Filter,
        into: GradientSink,
        weight_gradient: Tensor | None,
    ) -> Tensor | None:
        """`settle` and then `conv_backward`, of a gradient that nothing reads afterwards."""
        self.settle(gradient, correction, None, gradient)
        return self.conv_backward(gradient, filter, into, weight_gradient)
