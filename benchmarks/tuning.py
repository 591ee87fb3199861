"""Jobs that tune the GPU at hand, and so make a file that the package can ship."""

import os
from functools import partial
from pathlib import Path

import bbkernels
from bbkernels.cli.measure import Case
from bbkernels.cli.tune import tune_workload

from .jobs import Figures, Job
from .models import prepare
from .rehearsal import rehearsing, workload_of

SECONDS = 5 if rehearsing() else 150


def set_aside_the_users_choices(out: Path) -> None:
    """Every other job measures the package as it is shipped."""
    os.environ["BBKERNELS_CACHE"] = str(out / "untuned")


def folder() -> Path:
    return Path(os.environ["BBKERNELS_CACHE"]).with_name("tuned")


def tune_case(case: Case) -> Figures:
    os.environ["BBKERNELS_CACHE"] = str(folder())
    workload = workload_of(case)
    prepare(workload)
    with bbkernels.fusion("strict"):
        report = tune_workload(workload, SECONDS, progress=False)
    print(report)
    times = {"milliseconds": report.after_ms, "before_ms": report.before_ms, "eager_ms": report.eager_ms}
    yield "bbkernels", times | {"tuned": report.tuned, "left": report.left, "skipped": len(report.skipped)}


def job(case: Case) -> Job:
    return Job("tuning", str(case), ("bbkernels",), partial(tune_case, case), limit=300 + SECONDS)
