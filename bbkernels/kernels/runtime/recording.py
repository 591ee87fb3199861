"""A schedule's work as data: buffers, and the launches and PyTorch calls that use them.

A schedule is recorded once for each shape, on meta tensors, so recording needs no device.
"""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

ALIGNMENT = 16


class Aligned(int):
    """A channel count or pitch. Kernels are specialized on its power-of-two factor, up to 8, and
    take it as 64 bits where a tensor is too large for 32-bit offsets."""


class Long(int):
    """An integer that kernels always take as 64 bits."""


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Layout:
    """PyTorch can answer these questions about a meta tensor, but only after importing SymPy, which
    would double the time of a first call."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def span(self) -> int:
        return 1 + sum(map(operator.mul, self.shape, self.strides)) - sum(self.strides)

    @property
    def contiguous(self) -> "Layout":
        return Layout(self.shape, contiguous_strides(self.shape), self.dtype)

    @property
    def dense(self) -> "Layout":
        """Itself if it has neither gaps nor overlaps, and otherwise contiguous: autograd's layout for a gradient."""
        filled = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride != filled:
                return self.contiguous
            filled *= size
        return self

    @property
    def suggests_channels_last(self) -> bool:
        """Whether PyTorch's operators take this image to be channels-last, gaps or not."""
        if len(self.shape) < 4:
            return False
        least = 1
        for axis in (1, *range(len(self.shape) - 1, 1, -1), 0):
            if self.strides[axis] < least or (axis == 0 and least == self.strides[1]):
                return False
            least = self.strides[axis] * self.shape[axis]
        return True

    def empty(self, device: torch.device | str) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


@dataclass(frozen=True)
class View:
    """Part of a buffer, `offset` elements in."""

    buffer: int
    offset: int
    layout: Layout
    alignment: int  # in bytes

    @property
    def byte_offset(self) -> int:
        return self.offset * self.layout.dtype.itemsize

    def within(self, memory: Tensor, byte_offset: int) -> Tensor:
        """The view, so far into `memory`: its own buffer, or an arena of another type."""
        layout = self.layout
        typed = memory if memory.dtype == layout.dtype else memory.view(layout.dtype)
        return typed.as_strided(layout.shape, layout.strides, typed.storage_offset() + byte_offset // typed.itemsize)


class Work:
    """A launch or a call."""

    arguments: tuple[Any, ...]

    @functools.cached_property
    def leaves(self) -> list[Any]:
        return flatten(self.arguments)

    @functools.cached_property
    def views(self) -> list[View]:
        return [leaf for leaf in self.leaves if type(leaf) is View]


@dataclass(frozen=True)
class Launch(Work):
    """A Triton kernel, or by name one of the extension's. Arguments may nest in tuples."""

    kernel: Any
    arguments: tuple[Any, ...]
    grid: tuple[int, int] = (1, 1)
    constants: dict[str, Any] = field(default_factory=dict)
    warps: int = 4
    stages: int = 1
    label: int = -1
    problem: Hashable = None  # for which it was chosen
    names: tuple[str, ...] = ()  # of the arguments

    def argument(self, name: str) -> Any:
        return self.arguments[self.names.index(name)]

    @property
    def is_native(self) -> bool:
        return isinstance(self.kernel, str)

    @property
    def name(self) -> str:
        return str(self.kernel if self.is_native else self.kernel.__name__)


@dataclass(frozen=True)
class Call(Work):
    """A PyTorch function. What it returns becomes buffer `result`."""

    function: Callable[..., Tensor]
    arguments: tuple[Any, ...]
    result: int
    label: int

    @property
    def name(self) -> str:
        return self.function.__name__


def flatten(tree: tuple[Any, ...]) -> list[Any]:
    found = []
    for branch in tree:
        found += flatten(branch) if isinstance(branch, tuple) else [branch]
    return found


def map_leaves(function: Callable[[Any], Any], tree: tuple[Any, ...]) -> tuple[Any, ...]:
    branches = [map_leaves(function, branch) if isinstance(branch, tuple) else function(branch) for branch in tree]
    return tuple.__new__(type(tree), branches)  # named or not


class Recording:
    """Buffers are numbered, the inputs first. `outputs` names the ones that the caller gets."""

    def __init__(self, inputs: Sequence[Layout]) -> None:
        self.buffers: list[Layout] = []
        self.work: list[Launch | Call] = []
        self.outputs: dict[Any, int] = {}
        self.decisions: list[Any] = []  # what was chosen for each problem, as choice.py describes it
        self._numbers: dict[torch.UntypedStorage, int] = {}
        self.inputs = [self.allocate(layout) for layout in inputs]

    def allocate(self, layout: Layout) -> Tensor:
        tensor = layout.empty("meta")
        self._numbers[tensor.untyped_storage()] = len(self.buffers)
        self.buffers.append(layout)
        return tensor

    def number(self, tensor: Tensor) -> int:
        return self._numbers[tensor.untyped_storage()]

    def refer(self, arguments: tuple[Any, ...]) -> Any:
        """Replace the tensors in `arguments` by views."""
        return map_leaves(lambda leaf: self._view(leaf) if isinstance(leaf, Tensor) else leaf, arguments)

    def _view(self, tensor: Tensor) -> View:
        buffer, offset = self.number(tensor), int(tensor.storage_offset())
        # Parameters can start anywhere in a flat buffer. Callers align the images that they pass.
        known = 1 if buffer < len(self.inputs) and tensor.dim() == 1 else ALIGNMENT
        return View(buffer, offset, Layout.of(tensor), math.gcd(offset * tensor.itemsize, known))

    def call(self, function: Callable[..., Tensor], label: int, result: Tensor, *arguments: Any) -> Tensor:
        """Record that `function(*arguments)` makes `result`, a whole buffer that is so far unused."""
        self.work.append(Call(function, self.refer(arguments), self.number(result), label))
        return result
