"""The benchmark suite's results and pages, on made-up figures, and a rehearsal of all of it."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from helpers import DEVICE

import bbkernels
from bbkernels.cli.measure import MODELS, TASKS, Case, Workload, check_output, flattened
from bbkernels.kernels.runtime.recording import Launch
from benchmarks import cases, lpips_loss, report, sanitize, store, timeline
from benchmarks.networks import NETWORKS
from benchmarks.store import RESULTS, ROOT, Store

SETTING = {"gpu": "some GPU", "capability": 89, "commit": "abc1234", "source": "old", "torch": "2", "triton": "3"}


def test_the_committed_pages_are_drawn_from_the_committed_results():
    for page, text in report.pages(report.load(sorted(RESULTS.glob("*.jsonl")))).items():
        assert (ROOT / page).read_text("utf-8") == text, "run python -m benchmarks.report"


def test_new_figures_replace_old_ones_and_a_separate_run_is_marked(tmp_path):
    old = Store(tmp_path / "gpu.jsonl", SETTING)
    new = Store(old.path, SETTING | {"commit": "def5678", "source": store.source_digest()})

    def readme():
        report.redraw([old.path], tmp_path)
        return (tmp_path / "README.md").read_text("utf-8")

    for contender, milliseconds in (("eager", 30.0), ("compiled-graph", 15.0), ("bbkernels", 5.0)):
        old.save("models", str(cases.DENSENET), contender, {"milliseconds": milliseconds, "peak_mib": 1000.0})
    assert "| 256 | 30.0 | 15.0 | **5.00** | 3.0x | 1,000 | 1,000 |" in readme()
    assert "abc1234" in readme() and "| timed |" not in readme()

    new.save("models", str(cases.DENSENET), "bbkernels", {"milliseconds": 3.0, "peak_mib": 500.0})
    assert "| 256 | 30.0† | 15.0† | **3.00** | 5.0x† | 1,000† | 500 |" in readme()
    assert "def5678" in readme() and "separate run" in readme()
    assert ["sm_89" in line for line in readme().splitlines() if line.endswith("| timed |")] == [True]
    assert len(store.read(old.path)) == 3 and (tmp_path / "speed.png").exists()


def test_lpips_is_drawn_against_plain_torch_compile(tmp_path):
    results = Store(tmp_path / "gpu.jsonl", SETTING)
    for contender, milliseconds in (("compiled-graph", 6.0), ("bbkernels", 4.0)):
        results.save(lpips_loss.SECTION, lpips_loss.CASE, contender, {"milliseconds": milliseconds, "peak_mib": 9.0})
    assert "| LPIPS 16x256x256 bf16 | 6.00 | 4.00 | 1.5x | 9 | 9 |" in report.chapter(*report.load([results.path]))


def test_a_damaged_file_of_results_is_named_and_left_alone(tmp_path):
    (path := tmp_path / "gpu.jsonl").write_text("\n<<<<<<< HEAD\n")
    with pytest.raises(ValueError, match=r"Line 2 of .*gpu.jsonl"):
        Store(path, SETTING).save("models", "case", "eager", {})
    assert path.read_text() == "\n<<<<<<< HEAD\n"


def test_a_timeline_charges_each_kernel_from_the_end_of_the_last():
    def conv():
        pass

    ours = [Launch(conv, ()), Launch("hopper_stem", ())]
    ends = [("spin", 1000), ("conv", 3000), ("cudnn", 3500), ("void bbkernels::stem<>", 4500)]
    assert timeline.charge(ours, ends) == [(ours[0], 2.0), ("cudnn", 0.5), (ours[1], 1.0)]


def test_the_sanitizer_overlooks_the_drivers_deliberate_refusal(tmp_path):
    """The stand-in fails as compute-sanitizer does on a failing API call, unless it is told not to report those."""
    (tool := tmp_path / "compute-sanitizer").write_text('#!/bin/sh\necho "$*" | grep -qe "--report-api-errors no"\n')
    tool.chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    assert [subprocess.call(sanitize.command(name), env=environment) for name in sanitize.TOOLS] == [0, 0]


@pytest.mark.slow
def test_a_rehearsal_runs_every_kind_of_job_and_then_has_nothing_left(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "--minutes", "30", "--cases", "1", "--out", tmp_path]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    committed = {path: path.read_bytes() for path in [ROOT / "README.md", *RESULTS.iterdir()]}
    first, second = (
        subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True) for _ in range(2)
    )
    assert "0 failed, 0 left" in first.stdout, first.stdout + first.stderr
    assert "\n0 of " in second.stdout and second.returncode == 0
    page = (tmp_path / "benchmarks.md").read_text("utf-8")
    for title in ("Other ways in", "First call", "Fashion-MNIST", "Every model", "Primitives", "Checks"):
        assert any(line.startswith("### ") and title in line for line in page.splitlines())
    assert ("racecheck" in page) == bool(shutil.which("nvcc"))
    assert all(path.read_bytes() == contents for path, contents in committed.items())


def test_the_wide_sample_covers_every_model_dtype_and_layout():
    sample = cases.wide()
    assert sample == cases.wide()
    assert {case.model for case in sample} == set(MODELS)
    assert len({(case.dtype, case.channels_last) for case in sample}) == 6


@pytest.mark.parametrize("task", TASKS)
def test_each_task_computes_the_gradients_that_it_names(task):
    workload = Workload(Case(task=task, batch=2, height=32, width=32), DEVICE, bbkernels.DenseNet(8, (1, 1), 8))
    assert workload.step().isfinite().all()
    check_output(workload)
    assert (workload.x.grad is not None) == (task in ("input-gradient", "perceptual"))
    assert all((weight.grad is not None) == (task == "training") for weight in workload.model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("case", cases.OTHER_NETWORKS, ids=lambda case: case.model)
def test_the_other_networks_take_a_step_wholly_fused(case, on_reference):
    side = 300 if case.model == "ssd300" else 64
    case = replace(case, batch=1, depth=min(case.depth, side), height=side, width=side, dtype="fp32")
    workload = Workload(case, DEVICE, bbkernels.accelerate(NETWORKS[case.model]()))
    assert flattened(workload.step()).isfinite().all()
    check_output(workload)
    assert bbkernels.explain(workload.model, workload.x).fused
