"""The launchers, without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import DEVICE, ON_GPU, ROOT

from bbkernels.kernels.runtime.gpu import gpu_of
from bbkernels.kernels.runtime.launchers import native_slots
from bbkernels.kernels.runtime.recording import Launch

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


@pytest.mark.compiled
def test_native_arguments_go_by_the_names_that_the_extension_exports():
    if (extension := gpu_of(DEVICE).extension) is None:
        pytest.skip("needs the extension")
    names = extension.argument_names("hopper_bottleneck")
    numbers = tuple(range(len(names)))
    reversed_launch = Launch("hopper_bottleneck", numbers[::-1], names=tuple(names[::-1]))
    assert native_slots(reversed_launch, None, names) == [(-1, number) for number in numbers]
    misspelt = Launch("hopper_bottleneck", numbers, names=(*names[:-1], "backward"))
    with pytest.raises(TypeError, match=r"\['backward', 'backwards'\]"):
        native_slots(misspelt, None, names)
