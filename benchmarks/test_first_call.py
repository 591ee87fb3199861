"""The first call in a new process, with Triton's cache empty and then full."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from . import store
from .conftest import skip_if_recorded

PROGRAM = """
import torch
from bbkernels.cli.measure import *
print(seconds(Workload(Case(task={task!r}), torch.device("cuda", 0)).step))
"""


@pytest.mark.parametrize("task", ["inference", "training"])
def test_first_call(task: str, tmp_path: Path) -> None:
    skip_if_recorded("first call", task, "cold", "warm")
    for cache in ("cold", "warm"):
        environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path), "BBKERNELS_FUSION": "strict"}
        seconds = subprocess.check_output([sys.executable, "-c", PROGRAM.format(task=task)], env=environment)
        store.save("first call", task, cache, {"seconds": float(seconds)})
