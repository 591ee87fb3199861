"""`python -m simulator` and `python -m benchmarks.counts`, as users call them."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="the simulator needs nvcc")
SCRIPT = """
import subprocess, sys, torch
from bbkernels.kernels.runtime.gpu import chip_of
chip = chip_of(torch.device("cpu"))
print(__name__, sys.argv[1:], chip.capability, chip.processors, flush=True)
sys.exit(subprocess.call([sys.executable, __file__], cwd="/") if sys.argv[1:] else 3)
"""


def python(*arguments, **keywords):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True, **keywords)


def test_a_script_and_its_child_get_the_chip_and_keep_their_arguments_and_exit_code(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    done = python("-m", "simulator", "--chip", 89, "--processors", 7, script, "--chip", "-m", "a b")
    assert done.stdout.splitlines() == ["__main__ ['--chip', '-m', 'a b'] 89 7", "__main__ [] 89 7"], done.stderr
    assert done.returncode == 3


def test_info_says_simulated_and_names_the_kernels_that_ran():
    printed = python("-m", "simulator", "-m", "bbkernels", "info").stdout
    assert "simulated sm_90" in printed and "hopper_dense_layer x2" in printed


def test_without_nvcc_the_simulator_says_what_to_do():
    done = python("-m", "simulator", "-m", "bbkernels", "info", env=os.environ | {"PATH": ""})
    assert done.returncode == 2 and "needs nvcc" in done.stderr and "TRITON_INTERPRET" in done.stderr


@pytest.mark.slow
@pytest.mark.download
def test_verify_classifies_the_photo_on_the_hopper_kernels():
    done = python("-m", "simulator", "-m", "bbkernels", "verify")
    assert done.returncode == 0, done.stdout + done.stderr
    for expected in ("simulated sm_90", "chelsea: Egyptian cat 0.6", "hopper_dense_layer x58", "hopper_dense_backward"):
        assert expected in done.stdout


@pytest.mark.slow
def test_the_counts_of_one_more_image_leave_out_the_weights():
    def count(*options):
        done = python("-m", "benchmarks.counts", "--chip", 89, "vgg11", "inference", "--size", 32, "--json", *options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    image, step = count(), count("--batch", 1)
    wide = [(64, 128, 16), (128, 256, 8), (256, 256, 8), (256, 512, 4), (512, 512, 4), (512, 512, 2), (512, 512, 2)]
    flops = sum(2 * 9 * inputs * outputs * side**2 for inputs, outputs, side in wide)
    weight_bytes = sum(2 * 9 * inputs * outputs for inputs, outputs, _ in wide)
    assert image["kernels"]["cudnn_conv_relu"]["flops"] == step["kernels"]["cudnn_conv_relu"]["flops"] == flops
    assert 0 < image["dram_bytes"] < weight_bytes < step["dram_bytes"]
    assert image["launches"] == step["launches"] > 0
