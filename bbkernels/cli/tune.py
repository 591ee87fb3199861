"""Tunes a named model on this GPU."""

import argparse

import torch

import bbkernels

from ..accuracy import autocast
from ..kernels.runtime.gpu import default_device, gpu_of
from ..tuning.report import TuningReport
from .measure import Workload, cases_of


def tune_workload(workload: Workload, seconds: float, retune: bool = False, progress: bool = True) -> TuningReport:
    with (
        torch.backends.cudnn.flags(enabled=True, benchmark=workload.case.cudnn_benchmark),
        torch.set_grad_enabled(workload.case.task != "inference"),
        autocast(workload.device, workload.autocast),
    ):
        return bbkernels.tune(workload.model, workload.x, seconds=seconds, retune=retune, progress=progress)


def run(options: argparse.Namespace) -> int:
    if gpu_of(default_device()) is None:
        raise RuntimeError("tune needs an NVIDIA GPU to time the kernels on, and this machine has none")
    cases = cases_of(options)
    for case in cases:
        print(case, flush=True)
        report = tune_workload(Workload(case, default_device()), options.seconds / len(cases), options.retune)
        print(report, end="\n\n", flush=True)
    return 0
