"""Runs jobs in processes of their own, so that one which crashes or hangs takes no other with it.

A job first prepares, beside the others of its batch. If it times anything it calls `await_turn`, and goes on only
when nothing else is running.
"""

import contextlib
import math
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path

from .store import Row, Store

Figures = Iterator[tuple[str, Row]]
AWAITING_TURN = "awaiting its turn"
SHOWN_LINES = 12

# Each job is a fork of a process that has imported these, which saves seconds. That process never starts CUDA.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["bbkernels.cli.measure"])
_to_runner: Connection | None = None


@dataclass(frozen=True)
class Job:
    section: str
    case: str
    contenders: tuple[str, ...]
    work: Callable[[], Figures]  # yields each contender with its figures; it must pickle
    limit: float = 300  # seconds for preparing, and again for its turn, after which it counts as hung

    def __str__(self) -> str:
        return f"{self.section}: {self.case} ({', '.join(self.contenders)})"


def await_turn() -> None:
    """Returns when this job has the machine to itself, as it then does until it ends."""
    global _to_runner
    if connection := _to_runner:
        _to_runner = None
        connection.send(AWAITING_TURN)
        connection.recv()


def _perform(job: Job, connection: Connection, output: str) -> None:
    global _to_runner
    _to_runner = connection
    os.setsid()  # so that the processes which it starts can be stopped with it
    with open(output, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ["PYTHONUNBUFFERED"] = "1"
    for result in job.work():
        connection.send(result)


class Worker:
    """A job's process."""

    def __init__(self, job: Job) -> None:
        self.job, self.waiting = job, False
        self.output = tempfile.NamedTemporaryFile("r", errors="replace")  # noqa: SIM115 - `stop` closes it
        self.connection, theirs = _processes.Pipe()
        self.process = _processes.Process(target=_perform, args=(job, theirs, self.output.name))
        self.process.start()
        theirs.close()
        self.hung_at = time.monotonic() + job.limit

    def take_turn(self) -> None:
        self.waiting, self.hung_at = False, time.monotonic() + self.job.limit
        with contextlib.suppress(BrokenPipeError):  # it died while waiting, which the runner is about to see
            self.connection.send(None)

    def stop(self) -> str:
        """Returns what it printed."""
        assert self.process.pid is not None
        self.process.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()
        self.connection.close()
        with self.output:
            return self.output.read()


class Runner:
    """Saves each result as it comes. Times are those of `time.monotonic`."""

    def __init__(self, store: Store, log: Path, deadline: float, width: int) -> None:
        self.store, self.log, self.deadline = store, log, deadline
        self.width = width  # how many jobs may prepare at once
        self.failed: list[str] = []
        self._workers: list[Worker] = []
        self._started = time.monotonic()

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def pending(self, jobs: Sequence[Job]) -> list[Job]:
        """Those that lack a result, and have not failed in this run."""
        return [job for job in jobs if not self._has_results(job) and str(job) not in self.failed]

    def run(self, jobs: Sequence[Job], spare: float = 0) -> None:
        """Runs the pending jobs in batches, and stops `spare` seconds before the deadline."""
        jobs = self.pending(jobs)
        for start in range(0, len(jobs), self.width):
            self.run_batch(jobs[start : start + self.width], spare, spare)

    def run_batch(self, jobs: Sequence[Job], spare_after_preparing: float = 0, spare: float = 0) -> None:
        """Prepares the pending jobs all at once, and then gives each its turn, in order."""
        if self.seconds_left() <= spare_after_preparing:
            return
        try:
            for job in self.pending(jobs):
                self._workers.append(Worker(job))
            self._watch(self.deadline - spare_after_preparing)
            while self._workers and self.seconds_left() > spare:
                self._workers[0].take_turn()
                self._watch(self.deadline - spare)
        finally:
            for worker in list(self._workers):
                self._end(worker, "left for later")

    def _has_results(self, job: Job) -> bool:
        return all(self.store.has(job.section, job.case, contender) for contender in job.contenders)

    def _watch(self, until: float) -> None:
        """Returns when every worker has ended or awaits its turn. At `until` it stops those that have not."""
        while busy := [worker for worker in self._workers if not worker.waiting]:
            wake = min(until, *(worker.hung_at for worker in busy))
            signs = [sign for worker in busy for sign in (worker.connection, worker.process.sentinel)]
            wait(signs, max(0, wake - time.monotonic()))
            for worker in busy:
                ended = not worker.process.is_alive()  # before reading, so that no last result is missed
                self._receive(worker)
                if ended and self._has_results(worker.job):
                    self._end(worker, "done")
                elif ended:
                    self._end(worker, f"FAILED with exit code {worker.process.exitcode}", failed=True)
                elif not worker.waiting and time.monotonic() >= worker.hung_at:
                    self._end(worker, f"FAILED: stopped after {worker.job.limit:.0f} s", failed=True)
                elif not worker.waiting and time.monotonic() >= until:
                    self._end(worker, "out of time")

    def _receive(self, worker: Worker) -> None:
        with contextlib.suppress(EOFError, ConnectionResetError):
            while worker.connection.poll():
                message = worker.connection.recv()
                if message == AWAITING_TURN:
                    worker.waiting = True
                    continue
                contender, figures = message
                self.store.save(worker.job.section, worker.job.case, contender, figures)
                if "milliseconds" in figures:
                    self._say(f"  {worker.job.case}, {contender}: {figures['milliseconds']:.3g} ms")

    def _end(self, worker: Worker, outcome: str, failed: bool = False) -> None:
        self._workers.remove(worker)
        printed = worker.stop()
        with self.log.open("a") as log:
            log.write(f"==== {worker.job}: {outcome}\n{printed}")
        self._say(f"{worker.job}: {outcome}")
        if failed:
            self.failed.append(str(worker.job))
            print(*(f"        {line}" for line in printed.splitlines()[-SHOWN_LINES:]), sep="\n", flush=True)

    def _say(self, text: str) -> None:
        minutes, seconds = divmod(math.floor(time.monotonic() - self._started), 60)
        print(f"{minutes:3}:{seconds:02}  {text}", flush=True)
