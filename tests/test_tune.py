"""`tune`, on a GPU or by the simulator's clock of counts."""

import copy
import dataclasses
import itertools
import os
import random
import subprocess
import sys

import pytest
import torch
from helpers import COMPILED, DEVICE, ROOT, assert_accurate, randn, trained
from torch import nn

import bbkernels
from bbkernels import __main__ as cli
from bbkernels.cli import info
from bbkernels.kernels import choice, tuning_file
from bbkernels.kernels.choice import Implementation
from bbkernels.kernels.problems import ConvProblem, WeightGradientProblem
from bbkernels.kernels.runtime.gpu import gpu_of
from bbkernels.kernels.runtime.tally import kernels_run
from bbkernels.kernels.triton import conv, weight_gradient
from bbkernels.nn import FusedSequential
from bbkernels.tuning import search

pytestmark = pytest.mark.usefixtures("cache_folder")
GPU = gpu_of(DEVICE)
compiled = pytest.mark.compiled
LONG = 3600


def by_rule(kernel):
    return lambda problem, chip: kernel.configurations(problem, chip)[:1]


def repeated(kernel, times):
    def record(builder, problem, tiles):
        waiting = list(builder.weight_sums)
        for _ in range(times):
            builder.weight_sums = list(waiting)  # only the last partial gradients are added up
            result = kernel.record(builder, problem, tiles)
        return result

    return record


@pytest.fixture
def table(monkeypatch):
    """Only each rule's own configuration, so that little is compiled. The convolutions' rules waste time."""
    few = {
        kind: [one._replace(configurations=by_rule(one)) for one in ones if one.name != "cudnn"]
        for kind, ones in choice.IMPLEMENTATIONS.items()
    }
    for kind, kernel in ((ConvProblem, conv), (WeightGradientProblem, weight_gradient)):
        few[kind] = [Implementation("slow", by_rule(kernel), repeated(kernel, 8)), few[kind][-1]]
    monkeypatch.setattr(choice, "IMPLEMENTATIONS", few)
    return few


def small():
    layers = nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout(0.3)
    return trained(FusedSequential(*layers)).half(), randn(2, 16, 8, 8, dtype=torch.float16)


def tune(model, *inputs, **options):
    return bbkernels.tune(model, *inputs, **{"seconds": LONG, "progress": False} | options)


def launches(model, x):
    with kernels_run() as ran:
        model(x).sum().backward()
    return ran["conv"], ran["weight_gradient"]


def state(model):
    tensors = [*model.state_dict().values(), *(weight.grad for weight in model.parameters())]
    generators = [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]
    return copy.deepcopy([*tensors, *generators, torch.tensor(random.getstate()[1])])


@compiled
def test_the_faster_candidate_serves_from_then_on_in_both_passes(table):
    model, x = small()
    assert launches(model, x) == (8, 8)
    before = state(model)
    report = tune(model, x)
    torch.testing.assert_close(state(model), before, rtol=0, atol=0)
    assert launches(model, x) == (1, 1)
    assert sorted(change.winner.split()[0] for change in report.changes) == ["conv", "weight_gradient"]
    assert report.after_ms < report.before_ms and report.eager_ms > 0
    assert (report.tuned, report.left, report.skipped) == (3, 0, ())  # and whether `finish` also corrects
    assert "eager PyTorch" in str(report) and "tuned: conv pixels=" in str(bbkernels.explain(model, x))
    assert info.describe_tuning(GPU) == f"3 classes of problem in {report.path}"
    assert launches(torch.compile(model, backend="aot_eager", fullgraph=True), x) == (1, 1)
    assert_accurate(model[:3], x)


@compiled
@pytest.mark.slow
def test_a_model_that_our_backend_compiles_is_tuned_through_its_graph(table, without_inductor):
    fused, x = small()
    model = torch.compile(nn.Sequential(*fused[:3]), backend="bbkernels")
    with torch.no_grad():
        with kernels_run() as before:
            model(x)
        tune(model, x)
        with kernels_run() as after:
            model(x)
    assert (before["conv"], after["conv"]) == (8, 1)


@compiled
def test_without_gradients_only_the_forward_pass_is_tuned_and_a_later_call_goes_on(table):
    model, x = small()
    with torch.no_grad():
        tune(model, x)
    assert launches(model, x) == (1, 8)
    assert [change.winner.split()[0] for change in tune(torch.compile(model), x).changes] == ["weight_gradient"]
    assert len(tune(model, x, retune=True).changes) == 2


def without_the_bias(builder, problem, tiles):
    filter = dataclasses.replace(problem.filter, bias=None)
    return conv.record(builder, type(problem)(problem.x, problem.before, filter, problem.out, problem.math), tiles)


@compiled
@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (without_the_bias, "the output differs from the default's"),
        (lambda *_: None, "the output differs from the default's by inf"),
        (lambda builder, problem, tiles: conv.record(builder, problem, tiles._replace(pixels=24)), "CompilationError"),
    ],
    ids=["wrong", "writes nothing", "does not compile"],
)
def test_a_bad_candidate_is_reported_and_skipped_even_on_an_input_of_zeros(table, record, reason):
    table[ConvProblem][1] = Implementation("bad", by_rule(conv), record)
    model, x = small()
    with torch.no_grad():
        report = tune(model.eval(), torch.zeros_like(x))
    (skipped,) = report.skipped
    assert skipped.candidate.startswith("bad") and reason in skipped.reason and skipped.reason in str(report)
    assert not report.changes


@compiled
def test_a_tuned_choice_that_no_longer_compiles_gives_way_to_the_rules(table):
    model, x = small()
    tune(model, x)
    good = table[ConvProblem][1]
    table[ConvProblem][1] = good._replace(record=lambda *on: conv.record(*on[:2], on[2]._replace(pixels=24)))
    with pytest.warns(bbkernels.TuningWarning, match="retune=True"):
        assert launches(model, x[:, :, :7]) == (8, 1)


@compiled
@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_an_interruption_leaves_the_model_as_it_was_and_keeps_the_winners(table, monkeypatch, error):
    model, x = small()
    launches(model, x)
    before, seconds = state(model), GPU.seconds

    def fail_after_the_first_winner(*arguments):
        if tuning_file.user_choices(GPU.name):
            raise error
        return seconds(*arguments)

    monkeypatch.setattr(GPU, "seconds", fail_after_the_first_winner)
    with pytest.raises(error):
        tune(model, x)
    torch.testing.assert_close(state(model), before, rtol=0, atol=0)
    assert sorted(launches(model, x)) == [1, 8]


@compiled
def test_eager_pytorch_may_run_out_of_memory(table):
    class Hungry(nn.Module):
        def forward(self, x):
            if bbkernels.mode.current_mode() == "off":
                raise torch.OutOfMemoryError
            return {"maps": [x]}

    model, x = small()
    report = tune(nn.Sequential(model, Hungry()), x)
    assert report.eager_ms is None and "runs out of memory" in str(report) and report.tuned == 3


@compiled
def test_it_stops_on_time_with_the_costliest_class_done(table, monkeypatch):
    class Clock:
        """Time runs out once something has been saved."""

        def monotonic(self):
            return 1e12 if tuning_file.user_choices(GPU.name) else 0

    monkeypatch.setattr(search, "time", Clock())
    model = FusedSequential(nn.Conv2d(16, 16, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1), nn.ReLU())
    with torch.no_grad():
        report = tune(model.to(DEVICE).half(), small()[1])
    assert (report.tuned, report.left) == (1, 1)
    assert "3x3" in report.changes[0].problem_class and "Tune again" in str(report)


@compiled
def test_an_input_keeps_its_place_in_the_callers_graph(table):
    model, leaf = small()
    x = leaf.requires_grad_().exp()
    tune(model, x)
    assert leaf.grad is None
    x.sum().backward()
    assert torch.equal(leaf.grad, x)


LATER_PROCESS = """
import torch, bbkernels
from bbkernels.kernels.runtime.gpu import default_device, gpu_of
import dataclasses
type(gpu_of(default_device())).seconds = None
model, x, expected = torch.load({path!r}, weights_only=False)
with torch.no_grad(), bbkernels.fusion("strict"):
    assert torch.equal(model(x), expected)
    assert torch.equal(torch.compile(model, backend="aot_eager")(x), expected)
    print(bbkernels.explain(model, x))
"""


@compiled
def test_the_real_candidates_and_a_later_process_that_gives_the_same_bits(tmp_path):
    model = trained(FusedSequential(nn.Conv2d(512, 32, 1), nn.ReLU())).half()
    x = randn(1, 512, 6, 6, dtype=torch.float16, channels_last=True)
    with torch.no_grad():
        report = tune(model, x)
        torch.save((model, x, model(x)), tmp_path / "saved")
    assert (report.tuned, report.left, report.skipped) == (1, 0, ())
    program = LATER_PROCESS.format(path=str(tmp_path / "saved"))
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "tuned: " in done.stdout, done.stderr


@compiled
def test_what_cannot_be_tuned_is_refused_with_the_cause(cache_folder):
    model, x = small()
    with pytest.raises(RuntimeError, match="no fused layers"):
        tune(nn.Sequential(*model), x)
    with bbkernels.fusion("auto"), pytest.raises(RuntimeError, match="float64"):
        tune(model.double(), x.double())
    with bbkernels.fusion("off"), pytest.raises(RuntimeError, match="fusion is off"):
        tune(model, x)
    os.environ["BBKERNELS_CACHE"] = str(ROOT / "README.md")
    with pytest.raises(OSError, match=r"README\.md"):
        tune(model, x)


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), float("inf")])
def test_the_time_must_be_positive(seconds):
    with pytest.raises(ValueError, match="positive number of seconds"):
        tune(*small(), seconds=seconds)


@pytest.mark.kernels
@pytest.mark.skipif(COMPILED, reason="there is one")
def test_without_a_gpu_it_says_that_it_needs_one(monkeypatch, capsys, cache_folder):
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU"):
        tune(*small())
    monkeypatch.setattr(sys, "argv", ["bbkernels", "tune"])
    assert cli.main() == 2
    assert "needs an NVIDIA GPU" in capsys.readouterr().err
    assert not cache_folder.exists()


@pytest.mark.parametrize(
    ("gain", "noise", "least", "most"), [(0, 0.02, 0, 2), (0.0005, 0, 0, 0), (0.05, 0.01, 495, 500)]
)
def test_a_challenger_wins_only_by_more_than_the_noise(gain, noise, least, most):
    draw, drift = random.Random(0), itertools.count()

    def timer(time):
        return lambda: draw.gauss(time, noise) - 1e-6 * next(drift)

    wins = sum(search.seconds_saved(timer(1 - gain), timer(1)) > 0 for _ in range(500))
    assert least <= wins <= most
