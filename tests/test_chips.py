"""Every kernel, with the tiles that its rules choose, compiles for each chip and fits its shared memory."""

import dataclasses
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from compile_for import BF16, CHIPS, launches
from helpers import ROOT

import bbkernels
from bbkernels.kernels.runtime.compiler import variant_of


@pytest.mark.slow
@pytest.mark.parametrize("capability", CHIPS)
def test_every_family_precision_and_size(capability):
    # In another process, since this one may have made the kernels for the interpreter.
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), str(capability)]
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "kernels compile" in done.stdout, done.stderr[-3000:]


@pytest.mark.parametrize("hopper", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_a_stream_of_new_sizes_stops_needing_new_kernels(hopper, training):
    with torch.device("meta"):
        model = bbkernels.DenseNet(32, (2, 2, 2, 2))
    chip, draw, variants, counts = dataclasses.replace(CHIPS[90], hopper_kernels=hopper), random.Random(0), set(), []
    for _ in range(200):
        work = launches(model, (8, 3, draw.randint(64, 640), draw.randint(64, 640)), BF16, training, chip)
        variants |= {variant_of(launch, chip.capability) for launch in work if not launch.is_native}
        counts.append(len(variants))
    assert counts[-1] == counts[99] <= 2 * counts[0]


@pytest.mark.parametrize("growth", [12, 48])
def test_a_blocks_buffer_is_read_16_bytes_at_a_time_at_any_growth(growth):
    with torch.device("meta"):
        model = bbkernels.DenseNet(growth, (5, 5, 5), 2 * growth, stem="cifar")
    work = launches(model, (64, 3, 32, 32), BF16, True, CHIPS[90])
    forward = [launch.arguments[1].rows for launch in work if launch.name == "conv" and launch.arguments[2].affine]
    layers = [layer for launch in work if launch.name == "conv_backward" for layer in launch.argument("layers")]
    backward = [layer.into.rows for layer in layers if layer.into.ACCUMULATE and layer.into.rows.data.offset == 0]
    assert len(forward) >= 15 and len(backward) >= 15
    assert all(rows.data.alignment == 16 and rows.pitch % 8 == rows.channels % 8 == 0 for rows in forward + backward)
