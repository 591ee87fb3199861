"""explain accounts for every convolution, and leaves no trace."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from helpers import COMPILED, DEVICE, conv_relu, randn, small_densenet, small_image, stock, trained
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import bbkernels
from bbkernels.kernels import choice
from bbkernels.nn import FusedSequential


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.conv, self.up = conv_relu(), nn.Conv2d(8, 8, 3, padding=1), nn.ConvTranspose2d(8, 4, 2, 2)
        self.plain = nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU())
        self.wide = FusedSequential(nn.Conv2d(4, 4, 5))

    def forward(self, x, *, gain=1.0):
        x = self.plain(self.up(F.relu(self.conv(self.encoder(x)))))
        return gain * F.conv2d(self.wide(x), x.new_ones(1, 4, 1, 1))


def convolution_flops(model, x):
    with FlopCounterMode(display=False) as counter:
        stock(model, x)
    return counter.get_flop_counts()["Global"][torch.ops.aten.convolution]


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_every_convolution_outside_a_run_is_listed_with_what_to_do(grad_mode):
    model, x = Decoder().to(DEVICE), small_image()
    with grad_mode():
        explanation = bbkernels.explain(model, x, gain=2.0)
    advice = {row.name: row.advice for row in explanation.rows if row.reason}
    expected = {
        "conv": "FusedSequential",
        "up": "nothing",
        "plain.0": "accelerate",
        "wide.0": "nothing",
        "(model)": "nn.Conv2d",
    }
    assert list(advice) == list(expected) and all(expected[name] in advice[name] for name in advice)
    assert not explanation.fused
    assert explanation.share == convolution_flops(model.encoder, x) / convolution_flops(model, x)
    assert f"{explanation.share:.1%} of" in str(explanation) and "to fuse it: call bbkernels.accelerate" in str(
        explanation
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_convolution_inside_torchscript_is_seen():
    model = conv_relu().append(torch.jit.script(nn.Conv2d(8, 8, 1).to(DEVICE)))
    assert [row.convolutions for row in bbkernels.explain(model, small_image()).rows] == [(), ("2",)]


def test_a_run_that_fell_back_names_its_convolutions_and_costs_their_share():
    model, x = small_densenet(), randn(2, 3, 16, 16)
    whole = bbkernels.explain(model, x)
    assert whole.fused and whole.share == 1 and sum(row.flops for row in whole.rows) == convolution_flops(model, x)
    model.features.denseblock1.denselayer1.relu2.register_forward_hook(lambda *_: None)
    explanation = bbkernels.explain(model, x)
    (row,) = (row for row in explanation.rows if row.reason)
    assert len(row.convolutions) == 4 and "remove the hook" in row.advice
    assert "features.denseblock1.denselayer2.conv2" in str(explanation)
    assert explanation.share == pytest.approx(1 - whole.rows[1].flops / convolution_flops(model, x))


def test_the_table_says_how_much_cudnn_computes(monkeypatch, fresh_programs):
    monkeypatch.setattr(choice, "IMPLEMENTATIONS", choice.with_rules(cudnn=lambda conv, _: conv.filter.inputs == 16))
    model = trained(bbkernels.make_layers([16, 9]))
    with torch.backends.cudnn.flags(enabled=True, deterministic=not COMPILED):  # or it calls what a CPU lacks
        explanation = bbkernels.explain(model, small_image())
    assert explanation.fused and explanation.cudnn_share == 0.75
    assert "cuDNN computes 75.0%" in str(explanation)


def test_the_shared_buffer_without_kernels_is_not_fused():
    model = small_densenet(memory_efficient=True).double()
    explanation = bbkernels.explain(model, randn(2, 3, 16, 16).double())
    assert (explanation.fused, explanation.share, len(explanation.rows)) == (False, 0, 5)


def test_a_model_that_accelerate_would_fuse_is_told_so():
    model = torchvision.models.DenseNet(4, (1, 1), 8).to(DEVICE)
    assert {row.advice for row in bbkernels.explain(model, small_image()).rows} == {"call bbkernels.accelerate(model)"}


def test_a_compiled_model_is_explained_without_compiling():
    def backend(*_):
        pytest.fail("compiled")

    inner = FusedSequential(torch.compile(conv_relu(), backend=backend))
    for model in (torch.compile(conv_relu(), backend=backend), inner, nn.DataParallel(conv_relu())):
        explanation = bbkernels.explain(model, small_image())
        assert explanation.fused and "_orig_mod" not in str(explanation)


def test_lazy_modules_are_explained_as_they_will_be_and_stay_lazy():
    model, x = FusedSequential(nn.LazyConv2d(8, 1), nn.LazyBatchNorm2d(), nn.ReLU()).to(DEVICE), small_image()
    weight = model[0].weight
    assert bbkernels.explain(model, x).fused
    assert type(model[0]) is nn.LazyConv2d and model[0].weight is weight and model[1].has_uninitialized_params()
    with bbkernels.fusion("auto"):
        assert model(small_image(5)).shape == (2, 8, 8, 8)


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.scale, self.seen, self.steps = nn.Parameter(torch.ones(())), [], 0

    def forward(self, x, fail=False):
        self.calls = self.calls + 1
        self.scale.data.mul_(2)
        self.seen.append(random.random() + np.random.rand() + torch.rand(()))
        self.steps, self.last = self.steps + 1, x.relu_()
        self.eval()
        assert not fail
        return x


@pytest.mark.parametrize("fail", [False, True])
def test_all_state_is_put_back(fail):
    def state():
        attributes = {name: value for name, value in vars(model).items() if not name.startswith("_")}
        tensors = [tensor.tolist() for tensor in (*model.state_dict().values(), x, torch.get_rng_state())]
        return copy.deepcopy(attributes), tensors, random.getstate(), np.random.get_state()[2]

    model, x = Restless(), small_image()
    before, calls = state(), model.calls
    with pytest.raises(AssertionError) if fail else torch.no_grad():
        bbkernels.explain(model, x, fail=fail)
    assert state() == before and model.calls is calls
