"""Without a GPU the suite rehearses: the same jobs, on tiny models and images. Its figures mean nothing."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

import bbkernels
from bbkernels.cli.measure import Case, Workload
from bbkernels.kernels.runtime.gpu import default_device

from .networks import NETWORKS


def rehearsing() -> bool:
    return not torch.cuda.is_available()


def tiny_model(case: Case) -> nn.Module:
    if case.model.startswith("densenet"):
        volumes: dict[str, Any] = {"spatial_dims": 3, "in_channels": 1} if case.depth else {}
        return bbkernels.DenseNet(32, (1, 1, 1, 1), 64, memory_efficient=case.memory_efficient, **volumes)
    model = bbkernels.VGG(bbkernels.make_layers([64, 64, "M"], case.model.endswith("_bn")), init_weights=False)
    model.classifier = nn.Sequential(nn.Linear(64 * 7 * 7, 1000))
    return model


def workload_of(case: Case, model: nn.Module | None = None) -> Workload:
    if not rehearsing():
        if case.model in NETWORKS:
            model = bbkernels.accelerate(NETWORKS[case.model]())
        return Workload(case, default_device(), model)
    # The interpreter has no bfloat16.
    tiny = replace(
        case, batch=2, depth=min(case.depth, 32), height=32, width=32, dtype=case.dtype.replace("bf16", "fp16")
    )
    return Workload(tiny, default_device(), tiny_model(case))


def duration(seconds: float) -> float:
    """How long to time something for."""
    return 0 if rehearsing() else seconds
