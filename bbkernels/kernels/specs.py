"""How a primitive's operands become a problem, and the words that name its class.

With tensors in it, a problem's record is what an implementation launches on. `describe` puts a `Spec` in each tensor's
place, which makes it a complete and hashable description: all that a choice may depend on. Its `summary` leaves out
what matters little to speed, and so names the class of problems that share a tuned choice.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .geometry import Geometry, Window
from .operands import (
    Activation,
    Filter,
    GradientSink,
    pixels,
)
from .runtime.recording import Layout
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
    def is_dense(self) -> bool:
        layout = Layout(self.shape, self.strides, self.dtype)
        return layout.span == math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def describe(operand: Any) -> Any:
    if operand is None or isinstance(operand, int | float | str | Geometry | Window):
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
    geometry = filter.geometry
    notes = [geometry.window.name, geometry.groups > 1 and "grouped", geometry.border and geometry.border.mode]
    return f"{phrase(*notes)} in {math} from {next_power_of_two(filter.inputs)}"


def prologue_class(before: Activation[Spec]) -> str:
    return "norm first" if before.affine else "ReLU first" if before.relu else ""


def gradient_class(into: GradientSink[Spec]) -> str:
    return phrase(
        not into.activation.identity and "activated", into.accumulate and "accumulating", into.addend and "tapped"
    )


def flops_of(filter: Filter[Spec], out: Spec) -> int:
    return 2 * out.pixels * math.prod(filter.weight.shape)


class Problem:
    """Its methods are for the described form."""

    def summary(self) -> str:
        raise NotImplementedError

    def flops(self) -> int:
        return 0

    def filters(self) -> list[Filter[Any]]:
        """Of the convolutions that it holds."""
        return [part for part in vars(self).values() if isinstance(part, Filter)]
