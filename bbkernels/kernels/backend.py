"""Turns a schedule into something to call, on the kernels or on the reference primitives."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..mode import refuse
from ..private import constant_when_compiled
from .builder import Builder
from .chip import Chip
from .primitives import Primitives
from .reference import Reference
from .runtime.gpu import gpu_of, is_gpu
from .runtime.recording import Layout, Recording
from .tuning_file import TuningWarning, choices_for

if TYPE_CHECKING:
    from .choice import Chooser
    from .runtime.plan import Plan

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

    def tuned_choices(self) -> Mapping[str, str]:
        gpu = gpu_of(self.device)
        return choices_for(gpu.name) if gpu and self.chip and not self.chip.interpreted else {}

    def record(self, schedule: Schedule, inputs: Sequence[Layout], chooser: "Chooser | None" = None) -> Recording:
        """Without a `chooser`, by the GPU's tuned choices and the rules."""
        from .choice import Chooser  # noqa: PLC0415 - these import Triton, and the package must import without it
        from .recorder import Recorder  # noqa: PLC0415

        assert self.chip is not None
        recording = Recording(inputs)
        builder = Builder(self.precision.dtype, recording, chooser or Chooser(self.chip, self.tuned_choices()))
        recorder = Recorder(builder, self.precision.tf32)
        results = schedule(recorder, recording.inputs)
        recorder.finish()
        recording.outputs = {name: recording.number(tensor) for name, tensor in results.items()}
        return recording

    def plan(self, recording: Recording) -> "Plan":
        from .runtime.plan import Plan  # noqa: PLC0415

        assert self.chip is not None
        return Plan(recording, self.chip, self.device, self.separate_outputs)

    def fitting_plan(self, schedule: Schedule, inputs: Sequence[Layout], chooser: "Chooser") -> "Plan":
        """Configurations only estimate what tiles need. Where a compiled kernel needs too much, try smaller ones."""
        from .runtime.compiler import TooLarge  # noqa: PLC0415

        while True:
            try:
                return self.plan(self.record(schedule, inputs, chooser))
            except TooLarge as error:
                chooser.too_large.update({launch.problem for launch in error.launches})
                if max(chooser.too_large.values()) > MOST_SHRINKS:
                    raise

    def prepare_or_substitute(self, schedule: Schedule, inputs: Sequence[Layout], what: str) -> Executable:
        """Preparing launches nothing, so no error of a running kernel is caught here."""
        try:
            return self.prepare(schedule, inputs)
        except Exception as error:
            return Substitute(schedule, Reference(self.precision.dtype, self.device), what, error)

    def prepare(self, schedule: Schedule, inputs: Sequence[Layout]) -> Executable:
        if self.chip is None:
            return Immediate(schedule, Reference(self.precision.dtype, self.device))
        from .choice import Chooser  # noqa: PLC0415

        tuned = self.tuned_choices()
        try:
            return self.fitting_plan(schedule, inputs, Chooser(self.chip, tuned))
        except Exception as error:
            if not tuned:
                raise
            # A choice may have been tuned under another release of Triton.
            by_rule = self.fitting_plan(schedule, inputs, Chooser(self.chip, {}))
            message = f"A tuned kernel could not be compiled ({error}), so the rules choose. Tune with retune=True"
            warnings.warn(message, TuningWarning, stacklevel=1)
            return by_rule
