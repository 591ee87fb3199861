"""How `python -m benchmarks` runs its jobs and shares its time, on jobs that measure nothing."""

import os
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import pytest

from benchmarks import schedule, store
from benchmarks.jobs import Job, Runner, await_turn


def note(folder, text):
    with (folder / "events").open("a") as file:
        file.write(f"{text}\n")


def events(folder):
    return (folder / "events").read_text().splitlines()


def measure(folder, name, preparing=0.0, waits=True):
    time.sleep(preparing)
    note(folder, f"{name} prepared")
    if waits:
        await_turn()
        note(folder, f"{name} starts")
        time.sleep(0.05)
        note(folder, f"{name} ends")
    yield "ours", {"milliseconds": 1.0}


def misbehave(folder, how):
    yield "first", {"milliseconds": 1.0}
    if how == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "hang":
        child = subprocess.Popen(["sleep", "600"])
        note(folder, child.pid)
        child.wait()
    raise RuntimeError("the output is wrong")


def good(folder, name, **keywords):
    return Job("models", name, ("ours",), partial(measure, folder, name, **keywords))


def bad(folder, how, limit=300):
    return Job("models", how, ("first", "second"), partial(misbehave, folder, how), limit)


def runner_for(folder, seconds=600, source="today"):
    results = store.Store(folder / "gpu.jsonl", {"gpu": "some GPU", "commit": "abc", "source": source})
    return Runner(results, folder / "log", time.monotonic() + seconds, width=4)


def saved(folder):
    return [key[1:] for key in store.read(folder / "gpu.jsonl")]


def test_nothing_is_timed_while_anything_else_runs(tmp_path):
    runner_for(tmp_path).run(
        [good(tmp_path, "a"), good(tmp_path, "b"), good(tmp_path, "tests", preparing=0.5, waits=False)]
    )
    assert events(tmp_path)[2:] == ["tests prepared", "a starts", "a ends", "b starts", "b ends"]


def test_a_job_that_fails_keeps_its_results_so_far_and_spoils_no_other(tmp_path):
    runner = runner_for(tmp_path)
    runner.run([bad(tmp_path, "error"), bad(tmp_path, "crash"), bad(tmp_path, "hang", limit=10), good(tmp_path, "a")])
    assert sorted(saved(tmp_path)) == [("a", "ours"), ("crash", "first"), ("error", "first"), ("hang", "first")]
    assert len(runner.failed) == 3 and "the output is wrong" in (tmp_path / "log").read_text()
    status = Path("/proc", next(filter(str.isdigit, events(tmp_path))), "stat")
    assert not status.exists() or status.read_text().split()[2] == "Z", "the hung job's child still runs"


def test_the_deadline_stops_a_job_and_another_run_takes_it_up(tmp_path):
    runner = runner_for(tmp_path)
    runner.run([good(tmp_path, "a")])
    runner.deadline = time.monotonic() + 0.5
    runner.run([good(tmp_path, "b", preparing=600)])
    assert saved(tmp_path) == [("a", "ours")] and not runner.failed

    jobs = [good(tmp_path, "a"), good(tmp_path, "b")]
    runner_for(tmp_path).run(jobs)
    assert events(tmp_path).count("a starts") == events(tmp_path).count("b starts") == 1
    assert runner_for(tmp_path, source="tomorrow").pending(jobs) == jobs


class Planner(Runner):
    """Runs nothing. Each job takes as long as is assumed of an H100, on a clock of its own."""

    def __init__(self, seconds):
        self.left, self.width, self.done, self.failed = seconds, 9, [], []

    def seconds_left(self):
        return self.left

    def _has_results(self, job):
        return job in self.done

    @staticmethod
    def seconds_of(job):
        """To prepare, and in its turn."""
        if job.section == "checks":
            return 70, 0
        return (schedule.PEER_BUILD_SECONDS, 20) if job.contenders == ("compiled-graph",) else (30, 25)

    def run_batch(self, jobs, spare_after_preparing=0, spare=0):
        allowed, jobs = max(0, self.left - spare_after_preparing), self.pending(jobs)
        self.left -= min(allowed, max((self.seconds_of(job)[0] for job in jobs), default=0))
        for job in (job for job in jobs if self.seconds_of(job)[0] <= allowed):
            if self.left - self.seconds_of(job)[1] >= spare:
                self.done.append(job)
            self.left = max(spare, self.left - self.seconds_of(job)[1])


def test_nine_minutes_reach_the_race():
    suite, planner = schedule.Suite.of(), Planner(9 * 60 - 45)  # less the start and the extension's build
    suite.run(planner)
    assert planner.done[:9] == [suite.correctness, *suite.headline[:5], suite.gpu_tests, *suite.peers[:2]]


@pytest.mark.parametrize("minutes", [5, 600])
def test_jobs_go_by_value(minutes):
    suite, planner = schedule.Suite.of(), Planner(60 * minutes)
    suite.run(planner)
    assert len(planner.done) >= 9 and planner.done == suite.jobs[: len(planner.done)]
    assert (planner.done == suite.jobs) == (minutes == 600)
