"""Turns a schedule into something to call, on the kernels or on the reference primitives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from .chip import Chip
from .primitives import Primitives
from .recording import Layout, Recording
from .reference import Reference

Schedule = Callable[[Primitives, Sequence[Tensor]], dict[Any, Tensor]]


class Executable(Protocol):
    @property
    def names(self) -> tuple[Any, ...]: ...

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]: ...


class Immediate:
    """Runs a schedule on the reference primitives as it goes. `names` is known after a call."""

    def __init__(self, schedule: Schedule, primitives: Reference) -> None:
        self.names: tuple[Any, ...] = ()
        self._schedule, self._primitives = schedule, primitives

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with torch.no_grad(), torch.autocast(self._primitives.device.type, enabled=False):
            results = self._schedule(self._primitives, inputs)
        self.names = tuple(results)
        return [tensor.detach() for tensor in results.values()]


@dataclass(frozen=True)
class Backend:
    """Where and how to compute. Without a chip, that is on the reference primitives."""

    device: torch.device
    dtype: torch.dtype
    chip: Chip | None
    tf32: bool = False

    def record(self, schedule: Schedule, inputs: Sequence[Layout]) -> Recording:
        from .hopper import Hopper  # noqa: PLC0415 - the package must import without Triton

        assert self.chip is not None
        recording = Recording(inputs)
        primitives = Hopper(self.dtype, self.tf32, self.chip, recording)
        results = schedule(primitives, recording.inputs)
        primitives.finish()
        recording.outputs = {name: recording.number(tensor) for name, tensor in results.items()}
        return recording

    def prepare(self, schedule: Schedule, inputs: Sequence[Layout]) -> Executable:
        if self.chip is None:
            return Immediate(schedule, Reference(self.dtype, self.device))
        from .plan import Plan  # noqa: PLC0415

        return Plan(self.record(schedule, inputs), self.chip, self.device)
