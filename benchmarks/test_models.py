"""Each model against eager PyTorch in the same run."""

import dataclasses

import pytest
import torch
import torchvision

import bbkernels
from bbkernels.cli.measure import Case, Rounds, Workload, check_output, measure

from . import cases, store
from .conftest import skip_if_recorded

GPU = torch.device("cuda", 0)


def race(section: str, case: Case, rounds: Rounds, others: tuple[str, ...], duration: float = 1.0) -> None:
    skip_if_recorded(section, str(case), "bbkernels", *others)
    workload = Workload(case, GPU)
    results = {"bbkernels": measure("bbkernels", workload, duration, rounds)}
    check_output(workload)
    results |= {contender: measure(contender, workload, duration / 2) for contender in others}
    for contender, result in results.items():
        store.save(section, str(case), contender, dataclasses.asdict(result))


@pytest.mark.parametrize("case", cases.RACED + cases.OTHERS, ids=str)
def test_headline(case: Case, rounds: Rounds) -> None:
    race("models", case, rounds, ("eager", "bbkernels-graph"))


@pytest.mark.parametrize("case", cases.wide(), ids=str)
def test_wide(case: Case, rounds: Rounds) -> None:
    race("wide", case, rounds, ("eager",), duration=0.2)


@pytest.mark.parametrize("case", [case for pair in cases.SCALING for case in pair], ids=str)
def test_scaling(case: Case, rounds: Rounds) -> None:
    race("scaling", case, rounds, (), duration=0.3)


@pytest.mark.parametrize("way", ["accelerate", "torch.compile", "hook"])
@pytest.mark.parametrize("case", [cases.DENSENET, cases.DENSENET_TRAINING, cases.VGG, cases.VGG_TRAINING], ids=str)
def test_other_ways_in(case: Case, way: str, rounds: Rounds) -> None:
    if way == "hook" and case.model != "densenet121":
        pytest.skip("VGG has no blocks")
    skip_if_recorded("models", str(case), way)
    with GPU:
        theirs = bbkernels.accelerate(getattr(torchvision.models, case.model)()) if way == "accelerate" else None
    workload, seen = Workload(case, GPU, theirs), {}
    if way == "hook":  # as Grad-CAM keeps the last block's output
        workload.model.features.denseblock4.register_forward_hook(lambda _, __, out: seen.update(out=out.detach()))
    if way == "torch.compile":
        torch.compiler.reset()
        workload.model.compile(fullgraph=True, dynamic=False)
    store.save("models", str(case), way, dataclasses.asdict(measure("bbkernels", workload, rounds=rounds)))
