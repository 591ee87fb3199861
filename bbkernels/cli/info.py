"""What is installed, and what will serve."""

import argparse
import importlib.metadata
import platform
from collections import Counter

import torch

import bbkernels

from .. import private
from ..kernels import tuning_file
from ..kernels.chip import interpreting
from ..kernels.runtime import extension
from ..kernels.runtime.gpu import HAS_TRITON, Gpu, chip_of, gpu_of, why_no_kernels
from ..kernels.runtime.tally import kernels_run
from ..mode import current_mode, fusion


def versions() -> dict[str, str]:
    return {
        "bbkernels": bbkernels.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": importlib.metadata.version("triton") if HAS_TRITON else "not installed",
    }


def describe(device: torch.device) -> str:
    """The GPU, if there is one, and what serves it."""
    if reason := private.WHY_UNSUPPORTED or why_no_kernels(device, torch.float16):
        served = f"PyTorch's operators: {reason}"
    elif interpreting():
        served = "Triton's interpreter"
    else:
        served = "Triton and Hopper CUDA kernels" if chip_of(device).hopper_kernels else "Triton kernels"
    gpu = gpu_of(device)
    return f"{gpu.name}; {served}" if gpu else served


def describe_tuning(gpu: Gpu) -> str:
    sources = {
        f"in {tuning_file.user_file(gpu.name)}": tuning_file.user_choices(gpu.name),
        "shipped with the package": tuning_file.read(tuning_file.shipped_file(gpu.name)),
    }
    found = [f"{len(choices)} classes of problem {where}" for where, choices in sources.items() if choices]
    return "; ".join(found) or "nothing; run python -m bbkernels tune"


def listed(kernels: Counter[str]) -> str:
    return ", ".join(f"{name} x{count}" for name, count in kernels.most_common())


def try_out(device: torch.device) -> str:
    """The kernels that run for a small DenseNet."""
    model = bbkernels.DenseNet(32, (2,), 64).to(device, torch.float16).eval()
    with fusion("strict"), torch.no_grad(), kernels_run() as kernels:
        model(torch.randn(1, 3, 32, 32).to(device, torch.float16))
    return f"{listed(kernels)}, for a DenseNet of two layers"


def run(_: argparse.Namespace) -> int:
    lines = versions() | {"extension": extension.why_unavailable() or "in use", "fusion": current_mode()}
    for index in range(torch.cuda.device_count()):
        lines[f"cuda:{index}"] = describe(torch.device("cuda", index))
    cpu = torch.device("cpu")
    if gpu_of(cpu):
        lines |= {"extension": "in use, built for the simulator", "cpu": describe(cpu), "ran": try_out(cpu)}
    elif not torch.cuda.is_available():
        lines["no GPU"] = describe(cpu)
    gpus = [gpu_of(cpu), *(gpu_of(torch.device("cuda", index)) for index in range(torch.cuda.device_count()))]
    if tuned := {describe_tuning(gpu) for gpu in gpus if gpu}:
        lines["tuned"] = "; ".join(sorted(tuned))
    print("\n".join(f"{name:10} {value}" for name, value in lines.items()))
    return 0
