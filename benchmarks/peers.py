"""Times the compiled peer: `torch.compile`, frozen for inference and replayed from a CUDA graph.

    python -m benchmarks.peers [CASES_AT_ONCE]

Each case takes minutes to compile, so several compile at once and then take turns at the GPU.
"""

import dataclasses
import multiprocessing
import sys
from typing import Any

import torch

from bbkernels.cli.measure import Case, Measurement, Workload, contending, milliseconds, warm_up

from . import cases, store

PEER = "compiled-graph"


def time_peer(case: Case, compiled: Any, turn: Any) -> None:
    try:
        workload = Workload(case, torch.device("cuda", 0))
        with contending(PEER, workload):
            step, peak, first = warm_up(PEER, workload)
            torch.cuda.empty_cache()
            print(f"compiled {case} in {first:.0f} s", flush=True)
            compiled.release()
            with turn:
                store.save(
                    "models", str(case), PEER, dataclasses.asdict(Measurement(milliseconds(step, 1.0), peak, first))
                )
    finally:
        compiled.release()


def time_peers(batch: list[Case]) -> None:
    context = multiprocessing.get_context("spawn")
    turn, signals = context.Lock(), [context.Semaphore(0) for _ in batch]
    workers = [
        context.Process(target=time_peer, args=(case, done, turn)) for case, done in zip(batch, signals, strict=True)
    ]
    with turn:  # nothing is timed while anything compiles
        for worker in workers:
            worker.start()
        for done in signals:
            done.acquire()
    for worker in workers:
        worker.join()


if __name__ == "__main__":
    missing, together = (
        [case for case in cases.RACED if not store.has("models", str(case), PEER)],
        int((sys.argv[1:] or [4])[0]),
    )
    for start in range(0, len(missing), together):
        time_peers(missing[start : start + together])
