"""What schedules do to move fewer bytes: groups of layers, the stem in two passes, merged launches, and chunks."""

import pytest
import torch
from compile_for import BF16, CHIPS, launches
from helpers import DEVICE, assert_accurate, assert_close, randn, results, small_densenet, small_vgg, stock, trained
from torch import nn

import bbkernels
from bbkernels.kernels import choice, schedule_options
from bbkernels.kernels.operands import Grouping
from bbkernels.kernels.problems import StageProblem
from bbkernels.kernels.recorder import Recorder
from bbkernels.kernels.reference import Reference
from bbkernels.kernels.runtime.tally import kernels_run
from bbkernels.kernels.specs import Spec
from bbkernels.nn import DenseBlock, FusedSequential, dispatch

pytestmark = pytest.mark.usefixtures("fresh_programs")


@pytest.fixture
def groups_of(monkeypatch):
    """Returns the sizes of the groups that are formed."""
    formed = []

    def force(size, correct_early):
        def grouping(self, x, weights, corrected, recomputed):
            formed.append(min(size, len(weights)))
            return Grouping(formed[-1], correct_early)

        for primitives in (Recorder, Reference):
            monkeypatch.setattr(primitives, "grouping", grouping)
        return formed

    return force


@pytest.mark.parametrize("correct_early", [False, True])
@pytest.mark.parametrize("size", [2, 4])
def test_groups_give_stocks_gradients_in_float64(groups_of, size, correct_early, monkeypatch):
    """On the reference primitives, with layers that cannot join a group among those that can."""
    monkeypatch.setattr(dispatch, "why_no_kernels", lambda *_: "a test of the reference")
    formed = groups_of(size, correct_early)
    block = trained(DenseBlock(9, 6, bn_size=2, growth_rate=3, memory_efficient=True)).double()
    block.denselayer9.norm1.eval()
    block.denselayer8.norm1.eval()
    block.denselayer3.conv1.requires_grad_(False)
    block.denselayer5.norm2.weight.requires_grad_(False)
    x = randn(3, 6, 4, 5).double()
    with bbkernels.fusion("auto"):
        ours = results(block, x)
    assert formed == ([2, 2, 2, 1, 2] if size == 2 else [2, 4, 1, 2])
    torch.testing.assert_close(ours, stock(results, block, x), rtol=1e-9, atol=1e-9)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("growth", "size", "correct_early", "dtype"),
    [
        pytest.param(32, 2, False, torch.bfloat16, marks=pytest.mark.core),
        pytest.param(32, 2, True, torch.bfloat16, marks=pytest.mark.core),
        pytest.param(12, 4, False, torch.float16, marks=pytest.mark.slow),
        pytest.param(48, 2, False, torch.bfloat16, marks=pytest.mark.slow),
        pytest.param(7, 4, True, torch.float32, marks=pytest.mark.slow),
    ],
)
def test_groups_obey_the_accuracy_rule_and_repeat_their_bits(groups_of, growth, size, correct_early, dtype):
    formed = groups_of(size, correct_early)
    block, x = trained(DenseBlock(size + 1, 5 * growth, growth_rate=growth)), randn(3, 5 * growth, 9, 7, dtype=dtype)
    assert_accurate(block, x.requires_grad_(), dtype)
    assert formed == [size, 1]
    with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
        torch.testing.assert_close(results(block, x), results(block, x), rtol=0, atol=0)


def stem(norm=True, bias=False, channels=64):
    middle = [nn.BatchNorm2d(channels)] * norm
    return trained(
        FusedSequential(nn.Conv2d(3, channels, 7, 2, 3, bias=bias), *middle, nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    )


STEMS = {
    "densenet": lambda: small_densenet(growth_rate=32, block_config=(1,), num_init_features=64),
    "odd width": lambda: stem(bias=True, channels=20),
    "frozen norm": lambda: stem().eval(),
    "no norm": lambda: stem(norm=False, bias=True),
    "vgg-11": lambda: trained(bbkernels.make_layers([16, "M"])),
    "vgg-bn": lambda: small_vgg(batch_norm=True)[:6],
}


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.core] * (name == "densenet")) for name in STEMS]
)
def test_an_image_that_needs_no_gradient_spares_a_pass(name, dtype):
    model = FusedSequential(*STEMS[name]()) if name == "vgg-bn" else STEMS[name]()
    with kernels_run() as ran:
        assert_accurate(model, randn(3, 3, 37, 30), dtype)
    assert ran["image_weight_gradient"] == 1 and "correct" not in ran
    assert ran["pack_image"] == (2 if dtype == torch.float32 else 1)  # under autocast the packed image is saved


def test_the_stems_gradient_is_never_written():
    with torch.device("meta"):
        work = launches(bbkernels.DenseNet(32, (1,)), (8, 3, 64, 64), BF16, True, CHIPS[89], input_gradient=False)
    largest = {view.buffer for launch in work[-8:] for view in launch.views if view.layout.shape == (8, 64, 32, 32)}
    assert len(largest) == 1  # the convolution's result


@pytest.mark.parametrize("capability", [80, 89, 90])
def test_a_dense_layer_trains_in_at_most_eight_launches(capability):
    def count(layers):
        with torch.device("meta"):
            model = bbkernels.DenseNet(32, (layers,), 256)
        return len(launches(model, (64, 3, 64, 64), BF16, True, CHIPS[capability]))

    assert count(6) - count(2) == 4 * 8


CHUNKED = {
    "densenet": (lambda: small_densenet(growth_rate=32, num_init_features=64).features, (5, 3, 45, 38)),
    "block": (lambda: trained(DenseBlock(2, 12, growth_rate=12)), (5, 12, 9, 7)),
    "vgg": (lambda: trained(bbkernels.make_layers([64, 64, "M", 128, "M", 64])), (5, 3, 13, 10)),
}


@pytest.mark.kernels
@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.core) for name in CHUNKED])
def test_inference_in_chunks_of_images(name, monkeypatch):
    build, shape = CHUNKED[name]
    model, x = build().eval(), randn(*shape)
    with kernels_run() as whole:
        assert_accurate(model, x, torch.bfloat16, backward=False)
    bbkernels.ops.cache.forget_programs()
    monkeypatch.setattr(Recorder, "images_at_a_time", lambda *_: 2)
    with kernels_run() as chunked:
        assert_accurate(model, x, torch.bfloat16, backward=False)
    assert (chunked["pack_filters"], chunked["fold_running"]) == (whole["pack_filters"], whole["fold_running"])
    assert chunked.total() > 2 * whole.total()


def test_batch_statistics_and_dropout_are_never_chunked(monkeypatch, no_tf32):
    monkeypatch.setattr(Recorder, "images_at_a_time", lambda *_: pytest.fail("it asked"))
    model, x = small_vgg(batch_norm=True), randn(4, 3, 8, 8)
    with torch.no_grad():
        assert_close(model(x), stock(model, x))


def test_chunks_are_even_and_only_for_tuning():
    x = Spec((100, 3, 224, 224), (), torch.float16, True)
    problem = StageProblem(x, bytes_per_image=2**20)
    listed = [candidate.configuration for candidate in choice.candidates(problem, CHIPS[89])]
    assert [schedule_options.record_chunk(None, problem, chunk) for chunk in listed] == [100, 15, 25, 34, 50]
    assert choice.by_rule(problem, CHIPS[89]).configuration == listed[0]
