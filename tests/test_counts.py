"""What benchmarks.counts makes of the simulator's counters."""

import pytest
import torch
from helpers import DEVICE, small_densenet
from torch import nn

from bbkernels.cli.measure import Case, Workload
from bbkernels.kernels import choice
from bbkernels.kernels.runtime.gpu import chip_of
from bbkernels.nn import FusedSequential

pytestmark = [pytest.mark.simulator, pytest.mark.core]


def test_a_step_has_totals_and_each_kernels_registers():
    from benchmarks import counts

    model = small_densenet(growth_rate=32, num_init_features=64, num_classes=1000)
    tallies = counts.count_step(Workload(Case(task="training", batch=2, height=32, width=32), DEVICE, model))
    report = counts.as_json(tallies)
    for total in ("launches", "dram_bytes", "l2_bytes", "shared_bytes", "instructions", "flops"):
        assert report[total] == sum(kernel[total] for kernel in report["kernels"].values()) > 0
    assert all(16 <= kernel["registers"] <= 255 and kernel["spill_bytes"] >= 0 for kernel in report["kernels"].values())
    assert ("hopper_dense_backward" in report["kernels"]) == chip_of(DEVICE).hopper_kernels
    assert counts.as_table(tallies).splitlines()[-1].split()[:2] == ["all", str(report["launches"])]


def test_cudnn_is_charged_its_operands_and_its_flops(monkeypatch, fresh_programs):
    from benchmarks import counts

    monkeypatch.setattr(choice, "IMPLEMENTATIONS", choice.with_rules(hopper_halo_conv=choice.only_if_tuned))
    model = FusedSequential(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()).to(torch.bfloat16)

    class Step:
        def __init__(self, batch):
            self.x = torch.randn(batch, 64, 5, 6, dtype=torch.bfloat16, requires_grad=True)

        def step(self):
            model(self.x).sum().backward()

    image = counts.one_more_image(counts.count_step(Step(counts.FEW)), counts.count_step(Step(counts.MANY)))
    for call in ("cudnn_conv_relu", "cudnn_conv", "cudnn_weight_gradient"):
        assert image[call].counts["flops"] == 2 * 5 * 6 * 64 * 64 * 9
        assert image[call].counts["dram_bytes"] == 2 * (5 * 6 * 64 * 2)
