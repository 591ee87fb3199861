"""Turns a schedule into something to call, on the kernels or on the reference primitives."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..mode import refuse
from ..private import constant_when_compiled
from .chip import Chip
from .primitives import Primitives
from .reference import Reference
from .runtime.gpu import is_gpu
from .runtime.recording import Layout, Recording

Schedule = Callable[[Primitives, Sequence[Tensor]], dict[Any, Tensor]]
CUDNN: Any = torch.backends.cudnn
CONVOLUTIONS = CUDNN.conv
MOST_SHRINKS = 10  # enough to take the largest tiles down to the smallest


class Executable(Protocol):
    failure: str | None  # why it is not on the kernels, though it was meant to be

    @property
    def names(self) -> tuple[Any, ...]: ...

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]: ...


class Immediate:
    """Runs a schedule on the reference primitives as it goes. `names` is known after a call."""

    def __init__(self, schedule: Schedule, primitives: Reference) -> None:
        self.names: tuple[Any, ...] = ()
        self.failure: str | None = None
        self._schedule, self._primitives = schedule, primitives

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with torch.no_grad(), torch.autocast(self._primitives.device.type, enabled=False):
            results = self._schedule(self._primitives, inputs)
        self.names = tuple(results)
        return [tensor.detach() for tensor in results.values()]


class Substitute(Immediate):
    """Stands in for a plan whose kernels could not be compiled or loaded."""

    def __init__(self, schedule: Schedule, primitives: Reference, what: str, error: Exception) -> None:
        super().__init__(schedule, primitives)
        self._what = what
        self.failure = f"a kernel could not be compiled or loaded ({type(error).__name__}: {error})"

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        refuse(self._what, str(self.failure), is_gpu(self._primitives.device))
        return super().__call__(inputs)


class Precision(NamedTuple):
    dtype: torch.dtype  # of the products
    autocast: bool = False
    tf32: bool = False

    @staticmethod
    def of(x: Tensor) -> "Precision":
        """What PyTorch's settings ask of a convolution on `x`."""
        dtype, kind = x.dtype, x.device.type
        autocast = dtype != torch.float64 and torch.is_autocast_enabled(kind)
        return Precision.now(torch.get_autocast_dtype(kind) if autocast else dtype, autocast)

    @staticmethod
    def now(dtype: torch.dtype, autocast: bool) -> "Precision":
        """With TF32 if PyTorch allows it at the moment."""
        return Precision(dtype, autocast, dtype == torch.float32 and convolutions_allow_tf32())


@constant_when_compiled
def convolutions_allow_tf32() -> bool:
    """PyTorch's setting for convolutions is cuDNN's, and NVIDIA's libraries obey their own variable over it."""
    return bool(
        CONVOLUTIONS.fp32_precision == "tf32" and CUDNN.enabled and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    )


@dataclass(frozen=True)
class Backend:
    """Where and how to compute. Without a chip, that is on the reference primitives."""

    device: torch.device
    precision: Precision
    chip: Chip | None
    separate_outputs: bool = False  # no two may share memory

    def current(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self._cuda_index)

    @cached_property
    def _cuda_index(self) -> int:
        return self.device.index if self.device.type == "cuda" else -1

    def record(self, schedule: Schedule, inputs: Sequence[Layout], shrinks: Counter[Any] | None = None) -> Recording:
        """`shrinks` says how often to shrink the rules' tiles, by a kernel's name and its problem."""
        from .hopper import Hopper  # noqa: PLC0415 - the package must import without Triton

        assert self.chip is not None
        recording = Recording(inputs)
        primitives = Hopper(self.precision.dtype, self.precision.tf32, self.chip, recording, shrinks or Counter())
        results = schedule(primitives, recording.inputs)
        primitives.finish()
        recording.outputs = {name: recording.number(tensor) for name, tensor in results.items()}
        return recording

    def prepare_or_substitute(self, schedule: Schedule, inputs: Sequence[Layout], what: str) -> Executable:
        """Preparing launches nothing, so no error of a running kernel is caught here."""
        try:
            return self.prepare(schedule, inputs)
        except Exception as error:
            return Substitute(schedule, Reference(self.precision.dtype, self.device), what, error)

    def prepare(self, schedule: Schedule, inputs: Sequence[Layout]) -> Executable:
        if self.chip is None:
            return Immediate(schedule, Reference(self.precision.dtype, self.device))
        from .runtime.compiler import TooLarge  # noqa: PLC0415
        from .runtime.plan import Plan  # noqa: PLC0415

        # The rules only estimate what tiles need. Where a compiled kernel needs too much, try smaller ones.
        shrinks: Counter[Any] = Counter()
        while True:
            try:
                return Plan(self.record(schedule, inputs, shrinks), self.chip, self.device, self.separate_outputs)
            except TooLarge as error:
                shrinks.update({(launch.name, launch.problem) for launch in error.launches})
                if max(shrinks.values()) > MOST_SHRINKS:
                    raise
