"""The problems that kernels solve. Each holds a primitive's operands, as tensors or as their specs (specs.py)."""

import math
from dataclasses import dataclass
from typing import Any, Generic

from .filters import FilterLayout
from .geometry import Border, Window
from .operands import (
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
    Sink,
    T,
    Unpooled,
    pixels,
)
from .specs import (
    MATH,
    Problem,
    Spec,
    filter_class,
    flops_of,
    gradient_class,
    image_class,
    phrase,
    prologue_class,
    size_class,
)


@dataclass(frozen=True)
class ConvProblem(Problem, Generic[T]):
    x: T
    before: Activation[T]
    filter: Filter[T]
    out: Sink[T]
    math: str

    def summary(self: "ConvProblem[Spec]") -> str:
        out = self.out
        name = f"conv {filter_class(self.filter, self.math)} {MATH[self.x.dtype]}"
        return phrase(name, image_class(out.tensor), prologue_class(self.before), out.measure and "statistics")

    def flops(self: "ConvProblem[Spec]") -> int:
        return flops_of(self.filter, self.out.tensor)


@dataclass(frozen=True)
class StackProblem(Problem, Generic[T]):
    """One or two convolutions, each with the activation after it, and perhaps a max pool."""

    x: T
    before: Activation[T]
    convs: tuple[tuple[Filter[T], Activation[T]], ...]
    pool: Pool[T] | None
    out: Sink[T]
    math: str

    def first_conv(self) -> ConvProblem[T]:
        """As if it wrote the stack's result."""
        return ConvProblem(self.x, self.before, self.convs[0][0], self.out, self.math)

    def summary(self: "StackProblem[Spec]") -> str:
        layers = " and ".join(filter_class(filter, self.math) for filter, _ in self.convs)
        pool = self.pool
        return phrase(
            f"stack {layers}", image_class(self.out.tensor), pool and "pooled", pool and pool.winners and "winners"
        )

    def flops(self: "StackProblem[Spec]") -> int:
        return sum(flops_of(filter, self.x) // filter.stride**2 for filter, _ in self.convs)

    def filters(self) -> list[Filter[Any]]:
        return [filter for filter, _ in self.convs]


@dataclass(frozen=True)
class ConvBackwardProblem(Problem, Generic[T]):
    """Whichever of a convolution's two gradients are wanted."""

    gradient: T
    correction: Correction[T] | None
    filter: Filter[T]
    into: GradientSink[T]
    weight_gradient: T | None
    math: str

    @property
    def wants_input(self) -> bool:
        return self.into.tensor is not None or self.into.sums

    def of_weight(self) -> "WeightGradientProblem[T] | ImageWeightGradientProblem[T] | None":
        if self.weight_gradient is None:
            return None
        into = self.into
        assert into.x is not None
        operands = self.filter, into.x, into.before, self.weight_gradient, self.math
        if self.filter.reads_image:
            return ImageWeightGradientProblem(self.gradient, self.correction, *operands)
        return WeightGradientProblem(self.gradient, *operands)

    def of_input(self) -> "InputGradientProblem[T] | None":
        return InputGradientProblem(self.gradient, self.filter, self.into, self.math) if self.wants_input else None

    @staticmethod
    def of(conv: ConvBackward, math: str) -> "ConvBackwardProblem":
        return ConvBackwardProblem(conv.gradient, conv.correction, conv.filter, conv.into, conv.weight_gradient, math)

    def summary(self: "ConvBackwardProblem[Spec]") -> str:
        return phrase(
            f"backward {filter_class(self.filter, self.math)}",
            image_class(self.gradient),
            self.correction and "corrected",
            gradient_class(self.into),
            not self.weight_gradient and "frozen",
            not self.wants_input and "weight only",
        )

    def flops(self: "ConvBackwardProblem[Spec]") -> int:
        return sum(part.flops() for part in (self.of_weight(), self.of_input()) if part)


@dataclass(frozen=True)
class GroupProblem(Problem, Generic[T]):
    """The backward passes of 1x1 convolutions whose sinks differ only in their activations."""

    convs: tuple[ConvBackwardProblem[T], ...]

    def summary(self: "GroupProblem[Spec]") -> str:
        return f"group of {len(self.convs)}, {self.convs[0].summary()}"

    def flops(self: "GroupProblem[Spec]") -> int:
        return sum(conv.flops() for conv in self.convs)

    def filters(self) -> list[Filter[Any]]:
        return [conv.filter for conv in self.convs]


@dataclass(frozen=True)
class ImageWeightGradientProblem(Problem, Generic[T]):
    """Of a convolution of an image. The gradient of its result may have yet to be unpooled and corrected."""

    gradient: T | Unpooled[T]
    correction: Correction[T] | None
    filter: Filter[T]
    x: T
    before: Activation[T]
    out: T
    math: str

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the convolution's result."""
        return self.filter.output_shape(self.x.shape)

    def summary(self: "ImageWeightGradientProblem[Spec]") -> str:
        pooled = isinstance(self.gradient, Unpooled)
        return phrase(
            f"weight gradient {filter_class(self.filter, self.math)}",
            image_class(self.gradient.gradient if isinstance(self.gradient, Unpooled) else self.gradient),
            pooled and "pooled",
            self.correction and "corrected",
        )

    def flops(self: "ImageWeightGradientProblem[Spec]") -> int:
        return 2 * pixels(self.shape) * math.prod(self.filter.weight.shape)


@dataclass(frozen=True)
class WeightGradientProblem(Problem, Generic[T]):
    gradient: T
    filter: Filter[T]
    x: T
    before: Activation[T]
    out: T
    math: str

    def summary(self: "WeightGradientProblem[Spec]") -> str:
        name = f"weight gradient {filter_class(self.filter, self.math)}"
        return phrase(name, image_class(self.gradient), prologue_class(self.before))

    def flops(self: "WeightGradientProblem[Spec]") -> int:
        return flops_of(self.filter, self.gradient)


@dataclass(frozen=True)
class InputGradientProblem(Problem, Generic[T]):
    gradient: T
    filter: Filter[T]
    into: GradientSink[T]
    math: str

    def summary(self: "InputGradientProblem[Spec]") -> str:
        name = f"input gradient {filter_class(self.filter, self.math)}"
        return phrase(name, image_class(self.gradient), gradient_class(self.into))

    def flops(self: "InputGradientProblem[Spec]") -> int:
        return flops_of(self.filter, self.gradient)


@dataclass(frozen=True)
class MaxPoolProblem(Problem, Generic[T]):
    x: T
    before: Activation[T]
    window: Window
    out: Sink[T]
    winners: T | None

    def summary(self: "MaxPoolProblem[Spec]") -> str:
        out = self.out
        return phrase(
            f"max pool {self.window.name}",
            image_class(out.tensor),
            self.winners and "winners",
            out.measure and "statistics",
        )


@dataclass(frozen=True)
class AverageProblem(Problem, Generic[T]):
    """ONE_PIXEL is a copy, which may add a `bias`. Without `writes` it only measures."""

    x: T
    before: Activation[T]
    window: Window
    out: Sink[T]
    bias: T | None = None
    writes: bool = True

    def summary(self: "AverageProblem[Spec]") -> str:
        name = f"average {self.window.name}" if self.writes else "measure"
        return phrase(name, image_class(self.out.tensor), self.out.measure and "statistics")


@dataclass(frozen=True)
class UnpoolProblem(Problem, Generic[T]):
    """The gradient of a max pool, given `winners`, or else of an average."""

    gradient: T
    winners: T | None
    window: Window
    into: GradientSink[T]

    def summary(self: "UnpoolProblem[Spec]") -> str:
        name = f"unpool {'max' if self.winners else 'average'} {self.window.name}"
        return phrase(name, image_class(self.gradient), gradient_class(self.into))


@dataclass(frozen=True)
class PadProblem(Problem, Generic[T]):
    """`before(x)` with a border."""

    x: T
    before: Activation[T]
    border: Border
    out: T

    def summary(self: "PadProblem[Spec]") -> str:
        return phrase(f"pad {self.border.mode}", image_class(self.out))


@dataclass(frozen=True)
class UnpadProblem(Problem, Generic[T]):
    """The gradient of that."""

    gradient: T
    border: Border
    into: GradientSink[T]

    def summary(self: "UnpadProblem[Spec]") -> str:
        return phrase(f"unpad {self.border.mode}", image_class(self.gradient), gradient_class(self.into))


@dataclass(frozen=True)
class CorrectProblem(Problem, Generic[T]):
    gradient: T
    correction: Correction[T] | None
    dropout: Dropout[T] | None
    out: T

    def summary(self: "CorrectProblem[Spec]") -> str:
        return phrase("correct", image_class(self.out))


@dataclass(frozen=True)
class PackImageProblem(Problem, Generic[T]):
    x: T
    out: T
    border: int

    def summary(self: "PackImageProblem[Spec]") -> str:
        return phrase(f"pack image from {MATH[self.x.dtype]}", image_class(self.out))


@dataclass(frozen=True)
class FoldBatchProblem(Problem, Generic[T]):
    moments: T
    fresh: Partials[T] | None
    parameters: NormParameters[T] | None
    affine: T | None

    @property
    def rows(self) -> int:
        return self.fresh.table.shape[0] if self.fresh else 0

    def summary(self: "FoldBatchProblem[Spec]") -> str:
        return phrase("fold batch", size_class(self.rows, "rows"))


@dataclass(frozen=True)
class NormSums(Generic[T]):
    """The operands of `finish_norm`."""

    sums: T
    affine: T | None
    eps: float
    count: int | None
    out: NormGradients[T]


@dataclass(frozen=True)
class WeightSums(Generic[T]):
    """[rows, size] partial gradients of a packed filter, and the tensor that gets their sum."""

    partials: T
    layout: FilterLayout
    out: T


@dataclass(frozen=True)
class FinishProblem(Problem, Generic[T]):
    """Norms of the same channels, which add into one correction; any weights; and then perhaps `correct` on the last
    of those channels."""

    norms: tuple[NormSums[T], ...]
    weights: tuple[WeightSums[T], ...]
    then: CorrectProblem[T] | None = None

    @property
    def norm_rows(self) -> int:
        return max((norm.sums.shape[0] for norm in self.norms), default=0)

    @property
    def weight_rows(self) -> int:
        return max((weight.partials.shape[0] for weight in self.weights), default=0)

    def summary(self: "FinishProblem[Spec]") -> str:
        return phrase(
            "finish",
            self.norms and size_class(self.norm_rows, "rows of a norm's sums"),
            self.weights and size_class(self.weight_rows, "rows of a weight's"),
            self.then and self.then.summary(),
        )


@dataclass(frozen=True)
class GroupingProblem(Problem, Generic[T]):
    """The operands of `Primitives.grouping`."""

    x: T
    weights: tuple[T, ...]
    corrected: bool
    recomputed: bool
    math: str

    def summary(self: "GroupingProblem[Spec]") -> str:
        name = f"grouping of up to {len(self.weights)} layers to {self.weights[0].shape[0]} in {self.math}"
        return phrase(name, image_class(self.x), self.corrected and "corrected", self.recomputed and "recomputed")

    def flops(self: "GroupingProblem[Spec]") -> int:
        """More than any one of its layers, so that it is tuned before them."""
        return 16 * self.x.pixels * math.prod(self.weights[0].shape)


@dataclass(frozen=True)
class StageProblem(Problem, Generic[T]):
    """The operands of `Primitives.images_at_a_time`."""

    x: T
    bytes_per_image: int

    def summary(self: "StageProblem[Spec]") -> str:
        batch = size_class(self.x.shape[0], "images")
        return phrase("stage", batch, f"2^{(self.bytes_per_image - 1).bit_length()} bytes each", image_class(self.x))
