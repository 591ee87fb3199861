"""What the rules need to know about a device."""

import functools
import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from . import native

Function = TypeVar("Function", bound=Callable[..., Any])
OLDEST_CAPABILITY = 80
HAS_TRITON = importlib.util.find_spec("triton") is not None


@dataclass(frozen=True)
class Chip:
    capability: int  # 90 for sm_90; 0 for Triton's interpreter
    processors: int
    shared_memory: int  # the most that one program may use, in bytes
    hopper_kernels: bool = False

    @property
    def interpreted(self) -> bool:
        return self.capability == 0


INTERPRETER = Chip(0, 1, 1 << 40)
INTERPRETER_DTYPES = (torch.float16, torch.float32)


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")  # as Triton reads it


@functools.cache
def chip_of(device: torch.device) -> Chip:
    if interpreting():
        return INTERPRETER
    gpu: Any = torch.cuda.get_device_properties(device)
    capability = gpu.major * 10 + gpu.minor
    hopper = capability == 90 and native.why_unavailable() is None
    return Chip(capability, gpu.multi_processor_count, gpu.shared_memory_per_block_optin, hopper)


@constant_when_compiled
def why_no_kernels(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the kernels cannot compute in `dtype` on `device`, or None if they can."""
    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return f"the kernels take float16, bfloat16 and float32, not {dtype}"
    if not HAS_TRITON:
        return "Triton is not installed"
    if interpreting() and device.type in ("cpu", "cuda"):
        return None if dtype in INTERPRETER_DTYPES else f"Triton's interpreter cannot compute in {dtype}"
    if device.type != "cuda" or torch.version.hip:
        return f"the input is on {device}, and the kernels need an NVIDIA GPU"
    if chip_of(device).capability < OLDEST_CAPABILITY:
        return f"the GPU is sm_{chip_of(device).capability}, and the kernels need sm_80 or later"
    return None
