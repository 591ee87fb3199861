"""What benchmarks.counts makes of the simulator's counters."""

import pytest
import torch
from helpers import DEVICE, small_densenet
from torch import nn

from bbkernels.cli.measure import Case, Workload
from bbkernels.kernels import choice
from bbkernels.kernels.runtime.gpu import chip_of
from bbkernels.nn import FusedSequential
from bbkernels.ops.cache import forget_programs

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


def test_an_eager_operator_is_charged_one_pass():
    from benchmarks import counts

    workload = Workload(Case(batch=2, height=4, width=4), DEVICE, FusedSequential(nn.Conv2d(3, 8, 1), nn.ReLU()))
    assert counts.count_eager_step(workload)["aten.relu.default"].counts["dram_bytes"] == 2 * (2 * 8 * 4 * 4 * 2)


def test_the_leanest_candidates_move_fewer_bytes_than_the_hopper_kernels_rule(monkeypatch, fresh_programs):
    from benchmarks import counts

    if not chip_of(DEVICE).hopper_kernels:
        pytest.skip("elsewhere the rule takes pairs already")
    model = small_densenet(growth_rate=32, block_config=(2,), num_init_features=256, num_classes=1000)
    workload = Workload(Case(task="training", batch=2, height=32, width=32), DEVICE, model)
    by_rule = counts.count_step(workload)
    monkeypatch.setattr(choice, "IMPLEMENTATIONS", dict(choice.IMPLEMENTATIONS))
    counts.prefer_the_leanest()
    forget_programs()
    leanest = counts.count_step(workload)
    assert set(leanest) - set(by_rule) == {"hopper_group_backward"}
    assert counts.total(leanest).counts["dram_bytes"] < counts.total(by_rule).counts["dram_bytes"]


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
