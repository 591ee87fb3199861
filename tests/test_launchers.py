"""The launchers, without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ON_GPU, ROOT

HERE = Path(__file__).parent


@pytest.mark.skipif(ON_GPU, reason="test_gpu.py compares the launchers on the real driver")
def test_tritons_launcher_and_the_extensions_plan_send_the_same_bytes(tmp_path):
    library = tmp_path / "libcuda.so.1"
    subprocess.run(
        ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", HERE / "mock_driver.c", "-o", library], check=True
    )
    mocked = {"TRITON_INTERPRET": "0", "TRITON_LIBCUDA_PATH": str(tmp_path), "LD_LIBRARY_PATH": str(tmp_path)}
    mocked["PYTHONPATH"] = str(ROOT)
    done = subprocess.run(
        [sys.executable, HERE / "launch_on_mock.py"], env=os.environ | mocked, capture_output=True, text=True
    )
    assert "launches agree" in done.stdout, done.stderr[-3000:]
