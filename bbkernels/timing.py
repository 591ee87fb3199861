"""Times work on the current GPU."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

ROUNDS = 5


def seconds(step: Callable[[], Any], calls: int = 1) -> float:
    """The mean time of a call, until the GPU has finished it."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else torch.cpu.synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    synchronize()
    return (time.perf_counter() - start) / calls


def milliseconds(step: Callable[[], Any], duration: float) -> float:
    """The median of rounds that last `duration` together, since a short burst runs at higher clocks."""
    step()
    calls = max(1, round(duration / ROUNDS / seconds(step, 2)))
    return 1e3 * statistics.median(seconds(step, calls) for _ in range(ROUNDS))


def captured(step: Callable[[], Any]) -> Callable[[], Any]:
    """`step` as the replay of a CUDA graph. Without a GPU, where the benchmarks rehearse, `step` itself."""
    if not torch.cuda.is_available():
        return step
    side = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=side):
        step()
    return graph.replay
