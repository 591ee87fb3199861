"""What is remembered between calls never goes stale, is not recorded again, and goes with the model."""

import dataclasses
import gc
import weakref

import numpy as np
import pytest
import torch
from helpers import DEVICE, assert_like_stock, assert_same_story, conv_relu, randn, small_densenet, small_image, trained
from torch import nn

import bbkernels
from bbkernels.kernels.backend import Backend
from bbkernels.kernels.runtime import plan
from bbkernels.nn import DenseBlock, FusedSequential, memo
from bbkernels.ops.program import MOST_PROGRAMS, Program, program_for

pytestmark = pytest.mark.usefixtures("no_tf32")


@dataclasses.dataclass(unsafe_hash=True)
class Scale(nn.Module):
    """Any two of one width compare equal."""

    width: int

    def __post_init__(self):
        super().__init__()
        self.weight = nn.Parameter(randn(self.width, 1, 1))

    def forward(self, x):
        return x * self.weight


@pytest.mark.parametrize("nested", [False, True])
def test_a_replaced_child_that_compares_equal(nested):
    def story():
        inner, x = conv_relu().append(Scale(8)), small_image()
        model = FusedSequential(inner) if nested else inner
        model(x)
        inner[2] = Scale(8)
        return model(x)

    assert_same_story(story)


CHANGES = {
    "a tensor momentum": (lambda: conv_relu(momentum=torch.tensor(0.1)), lambda model: model[1].momentum.fill_(0.9)),
    "no momentum": (lambda: conv_relu(norm=True), lambda model: setattr(model[1], "momentum", None)),
    "a shadowed weight": (conv_relu, lambda model: vars(model[0]).update(weight=-model[0].weight)),
    "a shadowed bias": (conv_relu, lambda model: vars(model[0]).update(bias=None)),
    "statistics of None": (
        lambda: conv_relu(norm=True),
        lambda model: vars(model[1]).update(track_running_stats=False) or without_statistics(model[1]),
    ),
    "statistics of None, still counted": (lambda: conv_relu(norm=True), lambda model: without_statistics(model[1])),
}


def without_statistics(norm):
    norm.running_mean = norm.running_var = None


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_shows_on_the_next_call_which_stays_fused(case):
    def story():
        build, change = CHANGES[case]
        model, x = build(), small_image()
        model(x)
        change(model)
        return model(x), model.eval()(x), list(model.buffers())

    assert_same_story(story)


def test_a_tensor_eps_changed_in_place():
    def story():
        model, x = conv_relu(eps=torch.tensor(1e-5)), small_image()
        model(x)
        model[1].eps.fill_(3.0)
        return model(x)

    assert_same_story(story, "auto")


HOOKS = {
    "eval": lambda model: model[2][1].eval(),
    "replace": lambda model: model[2].__setitem__(2, nn.Tanh()),
    "replace a sibling": lambda model: model.__setitem__(3, nn.Tanh()),
    "drop a bias": lambda model: setattr(model[2][0], "bias", None),
}


@pytest.mark.parametrize(("case", "compiled"), [*((case, False) for case in HOOKS), ("eval", True)])
def test_a_hook_that_changes_a_later_layer(case, compiled):
    def story():
        first = nn.Sequential(nn.Identity(), nn.Conv2d(3, 3, 1))
        model, x = (
            trained(FusedSequential(nn.Conv2d(3, 3, 1), first, conv_relu(norm=True), nn.Flatten())),
            small_image(),
        )
        calls = []
        first[0].register_forward_hook(lambda *_: (calls and HOOKS[case](model), calls.append(1))[1])
        call = torch.compile(model, backend="eager") if compiled else model
        return [call(x) for _ in range(3)], list(model.buffers())

    assert_same_story(story, "auto")


def test_fx_does_not_bake_in_a_call_on_a_buffer():
    class Distance(nn.Module):
        def __init__(self):
            super().__init__()
            self.features = conv_relu()
            self.register_buffer("target", small_image())

        def forward(self, x):
            return self.features(x) - self.features(self.target)

    def story():
        graph = torch.fx.symbolic_trace(model := Distance())
        model.features[0].weight.data.mul_(2)
        return graph(small_image())

    assert_same_story(story)


def test_numpy_scalars_stay_fused():
    conv = nn.Conv2d(3, 8, np.int64(3), np.int32(1), np.int64(1))
    norm = nn.BatchNorm2d(8, np.float32(1e-3), np.float64(0.3))
    block = DenseBlock(1, 8, 1, 4)
    block.denselayer1.drop_rate = np.float32(0)
    assert_like_stock(trained(FusedSequential(conv, norm, nn.ReLU(), nn.MaxPool2d(np.int64(2)), block)), small_image())


@pytest.mark.parametrize("options", [{"momentum": np.float64(0.3)}, {"eps": np.float32(1e-3)}])
def test_numpy_scalars_under_compile(options):
    def story():
        model = conv_relu(**options)
        return torch.compile(model, backend="eager")(small_image()), list(model.buffers())

    assert_same_story(story, "auto")


@pytest.fixture
def recordings(monkeypatch, fresh_programs):
    made, record = [], Backend.record
    monkeypatch.setattr(Backend, "record", lambda *values: made.append(1) or record(*values))
    return made


@pytest.fixture
def no_launches(monkeypatch):
    monkeypatch.setattr(plan, "launcher_for", lambda *_: lambda tensors: None)


def test_a_momentum_schedule_records_and_reads_nothing_again(recordings, monkeypatch):
    def story():
        model, x = conv_relu(norm=True).extend([nn.BatchNorm2d(8).to(DEVICE)]), small_image()
        for step in range(1, 4):
            model[1].momentum, model[3].momentum = 1 / step, 0.1 / step
            model(x)
            if step == 1:
                recordings.clear()
        return list(model.buffers())

    readings, read = [], memo.Memo.read
    monkeypatch.setattr(memo.Memo, "read", lambda *values: readings.append(1) or read(*values))
    assert_same_story(story)
    assert not recordings and len(readings) == 1


def test_more_chains_than_the_shared_cache_holds_are_recorded_once(recordings, no_launches):
    widths = range(1, MOST_PROGRAMS + 3)
    layers = [layer for n in widths for layer in (nn.Conv2d(n, n + 1, 1), nn.BatchNorm2d(n + 1), nn.ReLU(), nn.Tanh())]
    model, x = FusedSequential(*layers).to(DEVICE).requires_grad_(False), randn(2, 1, 2, 2)
    for turn in range(4):
        if turn == 2:
            recordings.clear()
        model.train(turn % 2 == 0)(x)
    assert not recordings


def programs_alive():
    gc.collect()
    return sum(type(thing) is Program for thing in gc.get_objects())


def test_programs_are_bounded_and_go_with_their_model(fresh_programs, no_launches):
    model, before = conv_relu().requires_grad_(False), programs_alive()
    for width in range(1, MOST_PROGRAMS + 20):
        model(randn(1, 3, 1, width))
    assert programs_alive() - before == MOST_PROGRAMS
    program_for.cache_clear()
    del model
    assert programs_alive() == before


@pytest.mark.parametrize("replaced", ["features", "features.transition1", "features.denseblock1.denselayer1.conv1"])
def test_a_replaced_module_is_freed_by_the_next_call(replaced, no_launches):
    model, x = small_densenet().eval().requires_grad_(False), randn(1, 3, 16, 16)
    model(x)
    old = weakref.ref(next(model.get_submodule(replaced).parameters()))
    others = {"features": nn.Conv2d(3, 32, 1), "features.transition1": nn.Conv2d(32, 16, 1)}
    model.set_submodule(replaced, others.get(replaced, nn.Conv2d(16, 32, 1, bias=False)).to(DEVICE))
    with bbkernels.fusion("auto"):
        model(x)
    gc.collect()
    assert old() is None


def test_500_convolutions_in_a_row(no_launches):
    model = FusedSequential(*[layer for _ in range(500) for layer in (nn.Conv2d(1, 1, 1), nn.ReLU())]).to(DEVICE)
    with torch.no_grad():
        assert len(bbkernels.explain(model, randn(1, 1, 1, 1)).rows) == 500
    assert torch.autograd.grad(model(randn(1, 1, 1, 1)), model[0].weight)[0].shape == (1, 1, 1, 1)
