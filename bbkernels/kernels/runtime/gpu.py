"""Which GPU serves a device's tensors, and whether the kernels can run there."""

import functools
import importlib.util
import math
import os
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ... import private, timing
from ...private import constant_when_compiled
from ..chip import INTERPRETER, Chip, interpreting
from . import extension
from .recording import Launch

OLDEST_CAPABILITY = 75
HAS_TRITON = importlib.util.find_spec("triton") is not None
INTERPRETER_DTYPES = (torch.float16, torch.float32)
#: Names a function, as "module:function", that returns a `Gpu` to serve CPU tensors. Child processes inherit it.
SUPPLIER_VARIABLE = "BBKERNELS_CPU_STAND_IN"
_served: set[tuple[torch.device, torch.dtype]] = set()


@dataclass(eq=False)
class Gpu:
    """Everything that a plan asks of a GPU. A simulator supplies a subclass through SUPPLIER_VARIABLE."""

    name: str
    index: int
    chip: Chip
    extension: ModuleType | None  # without it Python issues the launches

    def binary(self, kernel: Any) -> bytes | str:
        """What the extension is to load of a kernel that Triton has compiled: machine code, or PTX."""
        cubin: bytes = kernel.kernel
        return cubin

    def runner(self, plan: Any, launches: Sequence[Launch]) -> Callable[[list[Tensor]], None]:
        """A function that runs the extension's `plan` of `launches` on a call's tensors."""
        index, current_stream = self.index, private.current_stream
        return lambda tensors: plan.run(list(map(Tensor.data_ptr, tensors)), current_stream(index))

    def caller(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """What to call for work that a plan leaves to PyTorch, such as cuDNN's convolutions."""
        return function

    def seconds(self, step: Callable[[], Any], at_least: float = 0) -> float:
        """The time of one call. A quick one is repeated for about `at_least` seconds."""
        with torch.cuda.device(self.index):
            once = timing.seconds(step)
            return once if once >= at_least else timing.seconds(step, math.ceil(at_least / once))


@functools.cache
def gpu_of(device: torch.device) -> Gpu | None:
    """None unless the device is an NVIDIA GPU, or has one standing in for it."""
    if device.type == "cpu" and (supplier := os.environ.get(SUPPLIER_VARIABLE)):
        supplied: Gpu = pkgutil.resolve_name(supplier)()
        return supplied
    if device.type != "cuda" or torch.version.hip:
        return None
    properties: Any = torch.cuda.get_device_properties(device)
    capability = properties.major * 10 + properties.minor
    module = None if extension.why_unavailable() else extension.load()
    hopper = capability == 90 and module is not None
    chip = Chip(capability, properties.multi_processor_count, properties.shared_memory_per_block_optin, hopper)
    return Gpu(properties.name, device.index, chip, module)


@constant_when_compiled
def is_gpu(device: torch.device) -> bool:
    """Of any make or age, or simulated."""
    return device.type == "cuda" or gpu_of(device) is not None


def default_device() -> torch.device:
    """Where commands, tests and benchmarks put their tensors."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@functools.cache
def chip_of(device: torch.device) -> Chip:
    """For a device on which the kernels can run."""
    if interpreting():
        return INTERPRETER
    gpu = gpu_of(device)
    assert gpu is not None
    return gpu.chip


@constant_when_compiled
def why_no_kernels(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the kernels cannot compute in `dtype` on `device`, or None if they can."""
    if (device, dtype) in _served:
        return None
    reason = _find_obstacle(device, dtype)
    if reason is None:
        _served.add((device, dtype))
    return reason


def _find_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return f"the kernels take float16, bfloat16 and float32, not {dtype}"
    if not HAS_TRITON:
        return "Triton is not installed"
    if interpreting() and device.type in ("cpu", "cuda"):
        return None if dtype in INTERPRETER_DTYPES else f"Triton's interpreter cannot compute in {dtype}"
    gpu = gpu_of(device)
    if gpu is None:
        return f"the input is on {device}, and the kernels need an NVIDIA GPU"
    if gpu.chip.capability < OLDEST_CAPABILITY:
        return f"the GPU is sm_{gpu.chip.capability}, and the kernels need sm_75 or later"
    if gpu.chip.capability < 80 and dtype == torch.bfloat16:
        return f"the GPU is sm_{gpu.chip.capability}, and bfloat16 needs sm_80 or later"
    return None
