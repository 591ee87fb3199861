"""Measures the GPU at hand, the most valuable results first, and stops on time.

It needs no network and no installation. Each result is saved as it comes, and another run goes on from there.
Without a GPU it rehearses everything at tiny sizes, and leaves the committed results alone.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from bbkernels.__main__ import duration, positive
from simulator.settings import Settings

from . import report, store, tuning
from .jobs import Runner
from .rehearsal import rehearsing
from .schedule import Suite
from .store import RESULTS, ROOT, Store

OVERHEAD_SECONDS = 15  # for importing PyTorch before, and drawing the report after
GIB_FOR_EACH_JOB = 8
REHEARSED_CASES = 2


def parser() -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    made.add_argument("--minutes", type=duration, default=60, metavar="N", help="when to stop (default: 60)")
    made.add_argument("--out", type=Path, metavar="DIR", help="put the results, the log and the redrawn pages here")
    made.add_argument("--commit", help="to record with each result, in a copy that lacks git's history")
    made.add_argument("--cases", type=positive, metavar="N", help="take only the first N cases of each kind")
    return made


def current_commit() -> str:
    if not (ROOT / ".git").exists():
        print('There is no git history here, so the results say "commit": "unknown". --commit names it.')
        return "unknown"
    changes = subprocess.check_output(["git", "status", "--porcelain", "bbkernels", "csrc"], cwd=ROOT)
    commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, text=True).strip()
    return f"{commit}-dirty" if changes else commit


def build_extension(seconds: float) -> None:
    """In place, so that the checkout's own kernels are measured. ninja builds only what has changed."""
    print("Building the extension", flush=True)
    command = [sys.executable, "setup.py", "build_ext", "--inplace"]
    done = subprocess.run(command, cwd=ROOT, timeout=seconds, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"The extension does not build:\n{done.stdout}{done.stderr}")


def jobs_at_once() -> int:
    cores = os.cpu_count() or 1
    if rehearsing():
        return cores
    return max(1, min(cores, torch.cuda.get_device_properties(0).total_memory // (GIB_FOR_EACH_JOB << 30)))


def open_store(out: Path | None, commit: str) -> Store:
    """A file under `out` starts as a copy of the committed one."""
    setting = store.current_setting(commit)
    committed = RESULTS / store.file_name(setting["gpu"])
    path = out / committed.name if out else committed
    if committed.exists() and not path.exists():
        shutil.copyfile(committed, path)
    return Store(path, setting)


def run(options: argparse.Namespace) -> int:
    deadline = time.monotonic() + 60 * options.minutes - OVERHEAD_SECONDS
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    has_nvcc = shutil.which("nvcc") is not None
    if rehearsing():
        print("There is no GPU, so this is a rehearsal, whose figures mean nothing.")
        os.environ.update(Settings().environment() if has_nvcc else {"TRITON_INTERPRET": "1"})
        options.out, options.cases = options.out or ROOT / "build" / "rehearsal", options.cases or REHEARSED_CASES
    log = (options.out or ROOT / "build") / "benchmarks.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    tuning.set_aside_the_users_choices(log.parent.resolve())
    if has_nvcc:
        build_extension(60 * options.minutes)

    results = open_store(options.out, options.commit or current_commit())
    runner, suite = Runner(results, log, deadline, jobs_at_once()), Suite.of(options.cases)
    print(f"{len(runner.pending(suite.jobs))} of {len(suite.jobs)} jobs to run on {results.setting['gpu']}", flush=True)
    suite.run(runner)

    report.redraw([results.path] if options.out else sorted(RESULTS.glob("*.jsonl")), options.out)
    left = len(runner.pending(suite.jobs))
    print(
        f"{len(suite.jobs) - left - len(runner.failed)} done, {len(runner.failed)} failed, {left} left for another run"
    )
    print(*(f"FAILED {name}" for name in runner.failed), f"Results: {results.path}", f"Log: {log}", sep="\n")
    for path in tuning.folder().glob("*.json"):
        print(f"Tuned choices: {path}. To ship them, copy that file into bbkernels/tuned/")
    return 1 if runner.failed else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the jobs are stopped too
    try:
        sys.exit(run(parser().parse_args()))
    except (OSError, RuntimeError, ValueError, subprocess.SubprocessError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("Stopped. The results so far are saved.", file=sys.stderr)
        sys.exit(130)
