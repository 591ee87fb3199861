"""The benchmark suite's bookkeeping, on made-up figures."""

import pytest
from helpers import DEVICE

import bbkernels
from bbkernels.cli.measure import MODELS, TASKS, Case, Workload, check_output
from benchmarks import cases, report, store

SETTING = {"gpu": "some GPU", "torch": "2", "triton": "3", "cudnn": "9"}


@pytest.fixture
def results(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "PATH", tmp_path / "results.json")
    monkeypatch.setattr(store, "setting", lambda: SETTING)


def test_a_run_resumes_but_never_mixes_hardware(results, monkeypatch):
    store.save("models", "case", "eager", {"milliseconds": 1.0})
    assert store.has("models", "case", "eager") and not store.has("models", "case", "bbkernels")
    monkeypatch.setattr(store, "setting", lambda: SETTING | {"gpu": "another"})
    with pytest.raises(RuntimeError, match="some GPU"):
        store.has("models", "case", "eager")


def test_the_report_is_drawn_from_the_results(results, tmp_path):
    for case in cases.RACED:
        for contender, milliseconds in (("eager", 30.0), ("compiled-graph", 15.0), ("bbkernels", 4.0)):
            store.save("models", str(case), contender, {"milliseconds": milliseconds, "peak_mib": 1000.0})
    run = {"losses": [0.9, 0.5], "accuracies": [90.0], "epoch_seconds": [2.0], "peak_mib": 100.0}
    for contender in ("bbkernels", "PyTorch"):
        store.save("training", "model", contender, run)
    report.main(tmp_path)
    page = (tmp_path / "results.md").read_text()
    assert f"| {cases.DENSENET} | 30 | 15 | 4 |  | 7.50x | 3.75x |" in page
    assert "some GPU" in page and "<!--" not in page
    assert (tmp_path / "speed.png").exists() and (tmp_path / "training.png").exists()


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
