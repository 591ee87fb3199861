"""What is installed, and what will serve."""

import argparse
import importlib.metadata
import platform

import torch

import bbkernels

from ..kernels import native
from ..kernels.chip import HAS_TRITON, chip_of, interpreting, why_no_kernels
from ..nn.mode import current_mode


def versions() -> dict[str, str]:
    return {
        "bbkernels": bbkernels.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": importlib.metadata.version("triton") if HAS_TRITON else "not installed",
    }


def describe(device: torch.device) -> str:
    if reason := why_no_kernels(device, torch.float16):
        return f"PyTorch's operators: {reason}"
    if interpreting():
        return "Triton's interpreter"
    return "Triton and Hopper CUDA kernels" if chip_of(device).hopper_kernels else "Triton kernels"


def run(_: argparse.Namespace) -> int:
    lines = versions() | {"extension": native.why_unavailable() or "in use", "fusion": current_mode()}
    for index in range(torch.cuda.device_count()):
        lines[f"cuda:{index}"] = f"{torch.cuda.get_device_name(index)}; {describe(torch.device('cuda', index))}"
    if not torch.cuda.is_available():
        lines["no GPU"] = describe(torch.device("cpu"))
    print("\n".join(f"{name:10} {value}" for name, value in lines.items()))
    return 0
