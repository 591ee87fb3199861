"""Jobs that time nothing: the tests, and compute-sanitizer. Only a pass is recorded."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from xml.etree import ElementTree

from . import sanitize
from .jobs import Figures, Job
from .rehearsal import rehearsing
from .store import ROOT

#: In a rehearsal, only the tests with one of these in their names.
REHEARSED = "transition or cudnns_fused_relu or default_device"


def run_tests(markers: str, processes: int) -> Figures:
    with tempfile.NamedTemporaryFile(suffix=".xml") as report:
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rfEs", f"--junitxml={report.name}"]
        command += ["-m", f"({markers}) and not slow and not download"]
        command += ["-k", REHEARSED] if rehearsing() else ["-n", str(processes), "--dist", "worksteal"]
        subprocess.run(command, cwd=ROOT, check=True)
        (suite,) = ElementTree.parse(report.name).getroot()
    skipped = int(suite.attrib["skipped"])
    yield "pytest", {"passed": int(suite.attrib["tests"]) - skipped, "skipped": skipped}


def tests(name: str, markers: str, processes: int) -> Job:
    processes = min(processes, os.cpu_count() or 1)
    return Job("checks", name, ("pytest",), partial(run_tests, markers, processes), limit=1800)


def run_sanitizer() -> Figures:
    for tool in sanitize.TOOLS:
        subprocess.run(sanitize.PROGRAM if rehearsing() else sanitize.command(tool), cwd=ROOT, check=True)
        yield tool, {"errors": 0}


def sanitizer() -> Job:
    return Job("checks", "compute-sanitizer", sanitize.TOOLS, run_sanitizer, limit=900)
