"""Where a workload's time goes, launch by launch.

python -m benchmarks.timeline densenet121 training 256
"""

import contextlib
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch

from bbkernels.cli.measure import Case, Workload, contending
from bbkernels.kernels.runtime import plan
from bbkernels.kernels.runtime.recording import Launch, Recording
from bbkernels.ops.cache import forget_programs

PYTORCH = "PyTorch"
HEAD_START_CYCLES = 40_000_000


@contextlib.contextmanager
def recorded() -> Iterator[list[Launch]]:
    """Builds programs afresh, and collects their launches in the order of a first call."""
    launches: list[Launch] = []

    class Spy(plan.Plan):
        def __init__(self, recording: Recording, *rest: Any) -> None:
            super().__init__(recording, *rest)
            launches.extend(work for work in recording.work if isinstance(work, Launch))

    forget_programs()
    with mock.patch.object(plan, "Plan", Spy):
        yield launches
    forget_programs()


def kernel_ends(workload: Workload) -> list[tuple[str, float]]:
    """Each kernel of a step and the microsecond at which it ended, after one that marks the start."""
    if workload.device.type != "cuda":  # a rehearsal
        return []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda._sleep(HEAD_START_CYCLES)  # so that the GPU never waits for the host
        workload.step()
        torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return sorted(((event.name, event.time_range.end) for event in events), key=lambda event: event[1])


def charge(launches: Sequence[Launch], ends: Sequence[tuple[str, float]]) -> list[tuple[Launch | str, float]]:
    """Our launches overlap, so a kernel is charged the time from the end of the one before it to its own end."""
    waiting = list(launches)
    times: list[tuple[Launch | str, float]] = []
    for (_, start), (name, end) in itertools.pairwise(ends):
        ours = waiting and (name == waiting[0].name or "bbkernels::" in name)
        times.append((waiting.pop(0) if ours else name, (end - start) / 1e3))
    return times


def timeline(workload: Workload) -> list[tuple[Launch | str, float]]:
    """Milliseconds for each of our launches and PyTorch's kernels."""
    with contending("bbkernels", workload), recorded() as launches:
        for _ in range(3):
            workload.step()
        return charge(launches, kernel_ends(workload))


def describe(launch: Launch | str) -> str:
    if isinstance(launch, str):
        return f"{PYTORCH}: {launch[:70]}"
    images = [view.layout.shape for view in launch.views if len(view.layout.shape) == 4]
    if not images or launch.name in ("pack_filters", "finish"):
        return launch.name
    taps = f" of {launch.argument('taps')} taps" if launch.name == "hopper_dense_backward" else ""
    return f"{launch.name}{taps} at {images[0][2]}x{images[0][3]}"


def summary(workload: Workload) -> list[tuple[str, int, float]]:
    """Each kind of launch, how many there are, and their milliseconds together. The longest come first."""
    groups: dict[str, list[float]] = defaultdict(list)
    for launch, milliseconds in timeline(workload):
        groups[describe(launch)].append(milliseconds)
    return sorted(((name, len(times), sum(times)) for name, times in groups.items()), key=lambda row: -row[2])


if __name__ == "__main__":
    model, task, batch = sys.argv[1:]
    rows = summary(Workload(Case(model, task, int(batch)), torch.device("cuda", 0)))
    for name, count, milliseconds in [("all", sum(row[1] for row in rows), sum(row[2] for row in rows)), *rows]:
        print(f"{milliseconds:8.3f} ms {count:4} x {name}")
