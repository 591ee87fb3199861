"""Jobs that time whole models: ours beside eager PyTorch, the other ways in, and the first call."""

import contextlib
import os
import subprocess
import sys
import tempfile
from functools import partial

import torch

import bbkernels
from bbkernels.cli.measure import Case, Workload, check_output, measure

from . import timeline
from .jobs import Figures, Job, await_turn
from .rehearsal import duration, workload_of
from .store import Row

WAYS_IN = ("accelerate", "torch.compile", "hook", "triton")
FIRST_CALL = """
from bbkernels.cli.measure import Case
from bbkernels.timing import seconds
from benchmarks.rehearsal import workload_of
print(seconds(workload_of(Case(task={task!r})).step))
"""


def timed(contender: str, workload: Workload, seconds: float) -> Row:
    result = measure(contender, workload, duration(seconds))
    return {"milliseconds": result.milliseconds, "peak_mib": result.peak_mib}


def prepare(workload: Workload) -> None:
    """Compiles our kernels beside the other jobs, and returns when it is this job's turn."""
    # cuDNN keeps the algorithms that it picks under `deterministic` apart from those that it will time later.
    apart = torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True)
    with apart, bbkernels.fusion("strict"), contextlib.suppress(torch.OutOfMemoryError):
        workload.step()
        check_output(workload)
    workload.model.zero_grad()
    torch.cuda.empty_cache()
    await_turn()


def time_contenders(case: Case, contenders: tuple[str, ...], seconds: float) -> Figures:
    workload = workload_of(case)
    prepare(workload)
    ours = timed("bbkernels", workload, seconds)
    with torch.backends.cudnn.flags(enabled=True, benchmark=case.cudnn_benchmark):  # as eager PyTorch is about to run
        check_output(workload)
    yield "bbkernels", ours
    for contender in contenders[1:]:
        if contender == "timeline":
            yield contender, {"launches": timeline.summary(workload)}
        else:
            yield contender, timed(contender, workload, seconds / 2)


def race(section: str, case: Case, *others: str, seconds: float = 1.0) -> Job:
    contenders = ("bbkernels", *others)
    return Job(section, str(case), contenders, partial(time_contenders, case, contenders, seconds))


def time_way_in(case: Case, way: str) -> Figures:
    theirs = None
    if way == "triton":
        os.environ["BBKERNELS_NATIVE"] = "0"
    if way == "accelerate":
        import torchvision  # noqa: PLC0415 - it takes seconds, which only this job need spend

        theirs = bbkernels.accelerate(getattr(torchvision.models, case.model)())
    workload = workload_of(case, theirs)
    if way == "hook":  # as Grad-CAM keeps the last block's output
        seen: dict[str, torch.Tensor] = {}
        workload.model.features.denseblock4.register_forward_hook(lambda _, __, out: seen.update(out=out.detach()))
    prepare(workload)
    if way == "torch.compile":  # in its turn, since Inductor times what it compiles
        workload.model.compile(fullgraph=True, dynamic=False)
    yield way, timed("bbkernels", workload, 1.0)


def ways_in(case: Case) -> list[Job]:
    ways = [way for way in WAYS_IN if way != "hook" or case.model.startswith("densenet")]
    return [Job("models", str(case), (way,), partial(time_way_in, case, way), limit=600) for way in ways]


def time_first_call(task: str) -> Figures:
    await_turn()
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TRITON_CACHE_DIR": cache, "BBKERNELS_FUSION": "strict"}
        for state in ("cold", "warm"):
            printed = subprocess.check_output([sys.executable, "-c", FIRST_CALL.format(task=task)], env=environment)
            yield state, {"seconds": float(printed)}


def first_call(task: str) -> Job:
    """In a new process, with Triton's cache empty and then full."""
    return Job("first call", task, ("cold", "warm"), partial(time_first_call, task))
