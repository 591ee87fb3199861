"""The problems that kernels solve.

Each record holds a primitive's operands. With tensors in it, it is what an implementation launches on. `describe`
puts a `Spec` in each tensor's place, which makes it a complete and hashable description, all that a choice may depend
on. A problem's `summary` leaves out what little matters to speed, and so names the class that shares a tuned choice.
"""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from . import filters
from .operands import (
    Activation,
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
    pixels,
)
from .sizes import next_power_of_two

#: How products are computed is one of these names, or in float32 "tf32", or "tf32x3" for three such products.
MATH = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


def operand_type(math: str) -> torch.dtype:
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(math, torch.float32)


class Spec(NamedTuple):
    """A tensor without its values or its address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool  # of an image: each pixel starts on a multiple of 8 elements

    @staticmethod
    def of(tensor: Tensor) -> "Spec":
        strides = tensor.stride()
        aligned = int(tensor.storage_offset()) % 8 == 0 and strides[-1] % 8 == 0
        return Spec(tuple(tensor.shape), strides, tensor.dtype, aligned)

    @property
    def channels(self) -> int:
        return self.shape[1]

    @property
    def pixels(self) -> int:
        return pixels(self.shape)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def describe(operand: Any) -> Any:
    if operand is None or isinstance(operand, int | float | str):
        return operand
    if isinstance(operand, Tensor):
        return Spec.of(operand)
    if isinstance(operand, tuple):
        return tuple(map(describe, operand))
    return type(operand)(*map(describe, vars(operand).values()))


def specs_in(problem: Any) -> Iterator[Spec]:
    if isinstance(problem, Spec):
        yield problem
    elif isinstance(problem, tuple) or dataclasses.is_dataclass(problem):
        for part in problem if isinstance(problem, tuple) else vars(problem).values():
            yield from specs_in(part)


def phrase(*parts: Any) -> str:
    """The parts that are present."""
    return ", ".join(part for part in parts if part)


def size_class(size: int, unit: str) -> str:
    return f"{next_power_of_two(size)} {unit}"


def image_class(image: Spec) -> str:
    pixel_count = f"2^{(image.pixels - 1).bit_length()} pixels"
    unaligned = not image.aligned or image.channels % 8
    return phrase(pixel_count, MATH[image.dtype], size_class(image.channels, "channels"), unaligned and "unaligned")


def filter_class(filter: Filter[Spec], math: str) -> str:
    return f"{filter.size}x{filter.size} in {math} from {next_power_of_two(filter.inputs)}"


def prologue_class(before: Activation[Spec]) -> str:
    return "norm first" if before.affine else "ReLU first" if before.relu else ""


def gradient_class(into: GradientSink[Spec]) -> str:
    return phrase(not into.activation.identity and "activated", into.accumulate and "accumulating")


def flops_of(filter: Filter[Spec], out: Spec) -> int:
    return 2 * out.pixels * math.prod(filter.weight.shape)


class Problem:
    """Its methods are for the described form."""

    def summary(self) -> str:
        raise NotImplementedError

    def flops(self) -> int:
        return 0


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

    def of_weight(self) -> "WeightGradientProblem[T] | None":
        if self.weight_gradient is None:
            return None
        into = self.into
        assert into.x is not None
        return WeightGradientProblem(self.gradient, self.filter, into.x, into.before, self.weight_gradient, self.math)

    def of_input(self) -> "InputGradientProblem[T] | None":
        return InputGradientProblem(self.gradient, self.filter, self.into, self.math) if self.wants_input else None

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
    size: int
    out: Sink[T]
    winners: T | None

    def summary(self: "MaxPoolProblem[Spec]") -> str:
        out = self.out
        return phrase(
            f"max pool {self.size}", image_class(out.tensor), self.winners and "winners", out.measure and "statistics"
        )


@dataclass(frozen=True)
class AverageProblem(Problem, Generic[T]):
    """Size 1 is a copy, which may add a `bias`. Without `writes` it only measures."""

    x: T
    before: Activation[T]
    size: int
    out: Sink[T]
    bias: T | None = None
    writes: bool = True

    def summary(self: "AverageProblem[Spec]") -> str:
        name = f"average {self.size or 'of all'}" if self.writes else "measure"
        return phrase(name, image_class(self.out.tensor), self.out.measure and "statistics")


@dataclass(frozen=True)
class UnpoolProblem(Problem, Generic[T]):
    """The gradient of a max pool, given `winners`, or else of an average."""

    gradient: T
    winners: T | None
    size: int
    into: GradientSink[T]

    def summary(self: "UnpoolProblem[Spec]") -> str:
        name = f"unpool {'max' if self.winners else 'average'} {self.size or 'of all'}"
        return phrase(name, image_class(self.gradient), gradient_class(self.into))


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
    layout: filters.FilterLayout
    out: T


@dataclass(frozen=True)
class FinishProblem(Problem, Generic[T]):
    norm: NormSums[T] | None
    weight: WeightSums[T] | None

    def summary(self: "FinishProblem[Spec]") -> str:
        norm, weight = self.norm, self.weight
        return phrase(
            "finish",
            norm and size_class(norm.sums.shape[0], "rows of a norm's sums"),
            weight and size_class(weight.partials.shape[0], "rows of a weight's"),
        )
