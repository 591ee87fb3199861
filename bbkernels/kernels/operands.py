"""What the primitives take.

Images have PyTorch's shape, [batch, channels, height, width] or with one or three spatial axes. They lie channels-last
in memory, perhaps as a range of channels in a wider buffer. Only `conv` on an image filter takes other strides.

The records hold tensors. In a problem (problems.py) the same records hold the tensors' specs.
"""

import math
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol

from torch import Tensor
from typing_extensions import TypeVar

from .collectives import Ranks
from .geometry import Geometry, Window, square
from .sizes import ceil_div, next_power_of_two


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


T = TypeVar("T", bound=Shaped, default=Tensor, covariant=True)

NO_WINNER = 255
MOST_IMAGE_CHANNELS = 8
PACKED_PIXEL = 4  # the fewest channels of a packed image


@dataclass(frozen=True)
class Activation(Generic[T]):
    """An optional norm, as a [4, channels] table of scale, shift, mean and variance; then ReLU.

    The table may be a range of the columns of a wider one.
    """

    affine: T | None = None
    relu: bool = False

    @property
    def identity(self) -> bool:
        return self.affine is None and not self.relu

    @property
    def is_norm_relu(self) -> bool:
        return self.affine is not None and self.relu


IDENTITY: Activation[Any] = Activation()


@dataclass(frozen=True)
class Filter(Generic[T]):
    """A convolution, with its weight as the module holds it."""

    weight: T
    bias: T | None
    geometry: Geometry
    packed: T | None = None  # where the forward pass leaves the packed image, and the backward pass finds it

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    @property
    def inputs(self) -> int:
        return self.weight.shape[1] * self.geometry.groups

    @property
    def size(self) -> int:
        """Of a usual filter, which is square."""
        return self.weight.shape[2]

    @property
    def stride(self) -> int:
        """Likewise."""
        return self.geometry.window.stride[0]

    @property
    def reads_image(self) -> bool:
        return reads_image(self.weight.shape, self.geometry)

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[0], self.outputs, *self.geometry.positions(shape[2:])


def square_filter(weight: Tensor, bias: Tensor | None = None, stride: int = 1) -> Filter:
    """One that is padded by half its size."""
    size = weight.shape[2]
    return Filter(weight, bias, Geometry(square(size, stride, size // 2, rank=weight.dim() - 2)))


def packed_channels(channels: int) -> int:
    return max(PACKED_PIXEL, next_power_of_two(channels))


def packed_shape(shape: tuple[int, ...], size: int, stride: int) -> tuple[int, ...]:
    """A packed image has a border of zeros, and room for one more column of the filter."""
    last_row, last_column = ((extent - 1) // stride * stride for extent in shape[2:])
    return shape[0], packed_channels(shape[1]), last_row + size, (last_column + size + 2) // 2 * 2


def inside_border(packed: Tensor, shape: tuple[int, ...], size: int) -> Tensor:
    """The image of `shape` that was packed for a filter of `size`."""
    border = size // 2
    return packed[:, : shape[1], border : border + shape[2], border : border + shape[3]]


def reads_image(weight: tuple[int, ...], geometry: Geometry) -> bool:
    """Whether a usual filter's input has too few channels to be read in place, and is packed first."""
    narrow = geometry.window.stride[0] > 1 or (weight[2] > 1 and weight[1] <= MOST_IMAGE_CHANNELS)
    return narrow and geometry.is_usual


@dataclass(frozen=True)
class Dropout(Generic[T]):
    keep: T  # uint8, dense, of the output's shape
    scale: float


@dataclass(frozen=True)
class Pool(Generic[T]):
    window: Window
    winners: T | None


@dataclass(frozen=True)
class Correction(Generic[T]):
    """What batch statistics add to the gradient of `x`: [channels, 2] slopes in x and offsets."""

    x: T
    terms: T
    salt: int  # makes each layer's rounding its own


@dataclass(frozen=True)
class Sink(Generic[T]):
    """Where a result goes, after `after` and dropout. With `measure` its writer returns Partials."""

    tensor: T
    after: Activation[T] = IDENTITY
    dropout: Dropout[T] | None = None
    measure: bool = False


@dataclass(frozen=True)
class GradientSink(Generic[T]):
    """Where the gradient g of `activation(x)` goes.

    g, with any `addend`, is masked by the ReLU. `tensor`, if there is one, receives `scale * g`. With `sums` the writer
    returns [rows, channels, 2] partial sums of g and g * (x - mean).
    """

    shape: tuple[int, ...]
    tensor: T | None
    x: T | None = None
    activation: Activation[T] = IDENTITY
    accumulate: bool = False
    sums: bool = False
    rectified: bool = False  # the activation is a ReLU that `x` has already been through
    addend: T | None = None  # the gradient that another reader of `activation(x)` has sent back

    @property
    def before(self) -> Activation[T]:
        """What turns `x` into the input of the layer that reads it."""
        return IDENTITY if self.rectified else self.activation


@dataclass(frozen=True)
class ConvBackward(Generic[T]):
    """The operands of one `conv_backward`."""

    gradient: T
    filter: Filter[T]
    into: GradientSink[T]
    weight_gradient: T | None
    correction: Correction[T] | None = None


@dataclass(frozen=True)
class Unpooled(Generic[T]):
    """A gradient that is never written: `max_pool_backward` of a pooled one, times the scale of `affine`."""

    gradient: T
    winners: T
    window: Window
    affine: T | None


class Grouping(NamedTuple):
    """How the backward pass takes the 1x1 convolutions of a block's next layers."""

    layers: int  # so many share one pass over the channels that they all read
    correct_early: bool  # each bottleneck's gradient is corrected in place, rather than by each kernel that loads it


@dataclass(frozen=True)
class Partials(Generic[T]):
    """Statistics of disjoint sets of pixels: [rows, channels, 2] means and centred sums of squares."""

    table: T
    counts: T


@dataclass(frozen=True)
class NormParameters(Generic[T]):
    weight: T | None
    bias: T | None
    eps: float


@dataclass(frozen=True)
class Synchronized:
    """What a BN keeps that takes its statistics over several ranks."""

    ranks: Ranks
    message: Tensor  # this rank's statistics, as collectives.py describes them
    total: Tensor  # one value: the pixels of all ranks


@dataclass(frozen=True)
class RunningStatistics:
    mean: Tensor
    variance: Tensor
    counter: Tensor
    momentum: Tensor  # one value, since it may change on every step; a negative one asks for the cumulative average


@dataclass(frozen=True)
class NormGradients(Generic[T]):
    """What `finish_norm` fills. `correction` is [channels, 2]: a slope in x and an offset."""

    weight: T | None = None
    bias: T | None = None
    conv_bias: T | None = None
    correction: T | None = None
    accumulate: bool = False


def pixels(shape: tuple[int, ...]) -> int:
    return shape[0] * math.prod(shape[2:])


def aligned(channels: int) -> int:
    """Rounded up to whole 16-byte accesses."""
    return ceil_div(channels, 8) * 8


def channels_last_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [shape[1]]
    for extent in shape[:1:-1]:
        strides.insert(0, strides[0] * extent)
    return strides[0], 1, *strides[1:]


def as_planes(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """The batch, height and width of a 2-D image with the same pixels, for a kernel that takes each by itself."""
    *outer, height, width = (shape[0], 1, shape[2]) if len(shape) == 3 else (shape[0], *shape[2:])
    return math.prod(outer), height, width
