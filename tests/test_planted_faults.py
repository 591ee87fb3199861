"""The tests, run in the simulator, catch faults that are planted in a copy of the kernels."""

import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

from simulator.build import CACHE

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("nvcc"), reason="the simulator needs nvcc")]
WRONG = "is NaN, or left unwritten|against the twin's|does not repeat"
PROLOGUES, EPILOGUES = "bbkernels/kernels/triton/prologues.py", "bbkernels/kernels/triton/epilogues.py"

#: The file, its right and its wrong text, the tests to run, and what they must report.
FAULTS = {
    "no wait for the previous launch": (
        "csrc/hopper/bottleneck.cu", "  griddep_wait_and_launch_dependents();\n", "", "dense_convs",
        "griddepcontrol.wait",
    ),
    "a tile reused under its TMA store": (
        "csrc/hopper/bottleneck.cu", "if (is_leader) tma_store_wait_read();", "", "dense_convs", WRONG,
    ),
    "an exit under a TMA store": (
        "csrc/hopper/bottleneck.cu", "if (is_leader) tma_store_wait();", "", "dense_convs", "a block ends while",
    ),
    "a wrong count of bytes at a barrier": (
        "csrc/hopper/bottleneck.cu", "kStageAffine + kSlabAffineBytes", "kStageAffine + 1024",
        "dense_convs", "deadlock",
    ),
    "too large a register budget": (
        "csrc/hopper/dense_backward.cu", "setmaxnreg_inc<kConsumerRegisters>", "setmaxnreg_inc<248>",
        "dense_backward", "setmaxnreg.inc",
    ),
    "a stage released under its wgmma": (
        "csrc/hopper/dense_backward.cu", "wgmma_wait_group<0>();\n      gradients.release();",
        "gradients.release();\n      wgmma_wait_group<0>();", "dense_backward", "under a wgmma",
    ),
    "a pair's stage released under its wgmma": (
        "csrc/hopper/group_backward.cu",
        "wgmma_wait_group<0>();\n        if (i > 0 || tile != share.split) previous_gradient.release();",
        "if (i > 0 || tile != share.split) previous_gradient.release();\n        wgmma_wait_group<0>();",
        "pair_backward", "under a wgmma",
    ),
    "no barrier between rounds": (
        "csrc/hopper/dense_layer.cu", "sync_consumers();  // the previous", "// the previous", "many_rounds", WRONG,
    ),
    "no wait for the filters": (
        "csrc/hopper/dense_layer.cu", "mbarrier_wait(filter_barrier, 0);", "", "whole_dense_layer", WRONG,
    ),
    "no wait for cp.async": (
        "csrc/hopper/stem.cu", "cp_async_wait_all();", "", "test_stem", WRONG,
    ),
    "too little shared memory": (
        "csrc/hopper/stem.cu", "kMaxLines * kLineBytes", "4 * kLineBytes", "test_stem", "shared access is out of",
    ),
    "a barrier's phase ignored": (
        "csrc/hopper/halo_conv.cu", "(n / L::kStages) & 1", "0", "test_wide_conv", f"deadlock|{WRONG}",
    ),
    "Triton: no wait for the previous launch": (
        PROLOGUES, "        gdc_wait()\n", "", "test_average", "griddepcontrol.wait",
    ),
    "Triton: a store without its mask": (
        EPILOGUES, "tile, inside & (channel < out.channels))", "tile, channel < out.channels)", "test_average",
        "global access is out of bounds",
    ),
    "Triton: a false hint of alignment": (
        "bbkernels/kernels/runtime/compiler.py", "math.gcd(value, 8)", "8", "test_average", "misaligned",
    ),
}  # fmt: skip


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, tmp_path):
    file, right, wrong, tests, message = FAULTS[fault]
    for folder in ("bbkernels", "csrc", "simulator", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    CACHE.mkdir(parents=True, exist_ok=True)
    (tmp_path / "build").symlink_to(CACHE.parent)  # so that only the changed file is built
    source = (tmp_path / file).read_text()
    assert source.count(right) == 1, f"{file} has changed, so plant this fault another way"
    (tmp_path / file).write_text(source.replace(right, wrong))

    subject = "hopper-bfloat16" if file.startswith("csrc") else "triton-bfloat16"
    arguments = ["-x", "--tb=short", "tests/test_primitives.py", "-k", f"{tests} and {subject}"]
    command = [sys.executable, "-m", "simulator", "--processors", "4", "-m", "pytest", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    errors = "\n".join(line for line in done.stdout.splitlines() if line.startswith("E "))
    assert done.returncode == 1 and re.search(message, errors), done.stdout[-3000:] + done.stderr[-3000:]
