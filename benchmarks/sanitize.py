"""Runs every Hopper kernel, in every mode, under compute-sanitizer: `python -m benchmarks.sanitize`."""

import dataclasses
import subprocess
import sys
from unittest import mock

import torch

import bbkernels
from bbkernels.kernels import choice, schedule_options
from bbkernels.kernels.backend import Backend
from bbkernels.kernels.chip import Chip
from bbkernels.kernels.operands import Grouping
from bbkernels.kernels.problems import GroupingProblem
from bbkernels.kernels.runtime.gpu import default_device, gpu_of
from bbkernels.kernels.runtime.tally import kernels_run

LAYERS = 4  # of the dense block
TOOLS = ("memcheck", "racecheck")
PROGRAM = [sys.executable, "-c", "from benchmarks.sanitize import exercise; exercise()"]
KERNELS = {
    "hopper_stem",
    "hopper_bottleneck",
    "hopper_dense_layer",
    "hopper_dense_backward",
    "hopper_group_backward",
    "hopper_halo_conv",
}


def command(tool: str) -> list[str]:
    # plan.cpp counts a kernel's parameters by asking cuFuncGetParamInfo for one too many. The sanitizer would report
    # that failure as an error. csrc checks every other call itself.
    options = ["--tool", tool, "--report-api-errors", "no", "--kernel-name", "kns=bbkernels", "--error-exitcode", "1"]
    return ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", *options, *PROGRAM]


def has_hopper_kernels() -> bool:
    gpu = gpu_of(default_device())
    return gpu is not None and gpu.chip.hopper_kernels


def one_pair(problem: GroupingProblem, chip: Chip) -> Grouping:
    """A block's last two layers go together and the others alone, so that both backward kernels see a 1x1."""
    return Grouping(2 if len(problem.weights) == LAYERS else 1, correct_early=False)


def exercise() -> None:
    """The GPU is made out to have three processors, so that small images still go round each ring many times."""
    device = default_device()
    gpu = gpu_of(device)
    assert gpu is not None
    gpu.chip = dataclasses.replace(gpu.chip, processors=3)
    models = (
        (bbkernels.DenseNet(32, (LAYERS,), 64), (2, 3, 61, 245)),
        (bbkernels.make_layers([64, 64, "M", 128, 128, "M"]), (2, 3, 37, 53)),
        (bbkernels.make_layers([64, 64, 128, 64], batch_norm=True), (2, 3, 19, 29)),
    )
    rules = choice.with_rules(hopper_halo_conv=choice.by_default, cudnn=choice.only_if_tuned)
    with (
        mock.patch.dict(choice.IMPLEMENTATIONS, rules),
        mock.patch.object(schedule_options, "grouping_by_rule", one_pair),
        mock.patch.object(Backend, "tuned_choices", return_value={}),
        bbkernels.fusion("strict"),
        kernels_run() as ran,
    ):
        for model, shape in models:
            x = torch.randn(shape).to(device, torch.bfloat16)
            model.to(x)(x).float().sum().backward()
            model.requires_grad_(False).eval()(x)
            model(x.requires_grad_()).float().sum().backward()
    torch.get_device_module(device).synchronize()
    if missing := KERNELS - set(ran):
        raise RuntimeError(f"{', '.join(sorted(missing))} did not run")
    print("ran", ", ".join(sorted(KERNELS)))


if __name__ == "__main__":
    if not has_hopper_kernels():
        sys.exit("The sanitizer checks the Hopper kernels, so it needs an sm_90 GPU and the extension")
    sys.exit(any(subprocess.run(command(tool)).returncode for tool in TOOLS))
