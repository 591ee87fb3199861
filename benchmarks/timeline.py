"""Where a workload's time goes, launch by launch.

python -m benchmarks.timeline densenet121 training 256
"""

import contextlib
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator
from unittest import mock

import torch

from bbkernels.cli.measure import Case, Workload, contending
from bbkernels.kernels.backend import Backend
from bbkernels.kernels.recording import Launch, Recording
from bbkernels.kernels.triton.arguments import Windows
from bbkernels.ops.program import program_for

PYTORCH = "PyTorch"
HEAD_START_CYCLES = 40_000_000


@contextlib.contextmanager
def recorded() -> Iterator[list[Launch]]:
    """Builds programs afresh, and collects their launches in the order of a first call."""
    launches: list[Launch] = []
    record = Backend.record

    def spy(*arguments: object) -> Recording:
        recording = record(*arguments)
        launches.extend(work for work in recording.work if isinstance(work, Launch))
        return recording

    program_for.cache_clear()
    with mock.patch.object(Backend, "record", spy):
        yield launches
    program_for.cache_clear()


def timeline(workload: Workload) -> list[tuple[Launch | str, float]]:
    """Milliseconds for each of our launches and PyTorch's kernels. Ours overlap, so a kernel is
    charged the time from the end of the one before it to its own end."""
    with contending("bbkernels", workload), recorded() as launches:
        for _ in range(3):
            workload.step()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            torch.cuda._sleep(HEAD_START_CYCLES)  # so that the GPU never waits for the host
            workload.step()
            torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.end)
    times: list[tuple[Launch | str, float]] = []
    for before, event in itertools.pairwise(events):
        ours = launches and (event.name == launches[0].name or "bbkernels::" in event.name)
        times.append((launches.pop(0) if ours else event.name, (event.time_range.end - before.time_range.end) / 1e3))
    return times


def describe(launch: Launch | str, detailed: bool = False) -> str:
    if isinstance(launch, str):
        return f"{PYTORCH}: {launch[:70]}"
    images = [view.layout.shape for view in launch.views if len(view.layout.shape) == 4]
    if not images or launch.name in ("pack_filters", "finish"):
        return launch.name
    taps = f" of {launch.arguments[1]} taps" if launch.name == "hopper_dense_backward" else ""
    if detailed:
        windows = [argument for argument in launch.arguments if isinstance(argument, Windows)]
        taps = f" of {windows[0].TAP_ROWS.value} rows" if windows else " thin" * (images[0][1] <= 48)
    return f"{launch.name}{taps} at {images[0][2]}x{images[0][3]}"


def summary(workload: Workload, least: float = 0.003) -> str:
    groups: dict[str, list[float]] = defaultdict(list)
    for launch, milliseconds in timeline(workload):
        groups[describe(launch)].append(milliseconds)
    total = sum(map(sum, groups.values()))
    rows = [
        f"{sum(times):8.3f} ms {len(times):4} x {name}"
        for name, times in sorted(groups.items())
        if sum(times) > least * total
    ]
    return "\n".join([f"{total:8.3f} ms        {workload.case}", *rows])


if __name__ == "__main__":
    model, task, batch = sys.argv[1:]
    print(summary(Workload(Case(model, task, int(batch)), torch.device("cuda"))))
