"""Hooks and changed children are obeyed from the next call on, and only their run falls back."""

import pytest
import torch
from helpers import (
    DEVICE,
    assert_close,
    assert_like_stock,
    kernels_of,
    randn,
    small_densenet,
    small_vgg,
    stock,
    unfused,
)
from torch import nn
from torch.nn.utils import parametrizations, prune

import bbkernels
from bbkernels.accuracy import projection
from bbkernels.cli.bench import saved_bytes

pytestmark = pytest.mark.usefixtures("no_tf32")
STEM, BLOCK, TRANSITION = "features.conv0", "features.denseblock1", "features.transition1"


class Lora(nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv, self.extra = conv, nn.Conv2d(conv.in_channels, conv.out_channels, 1).to(DEVICE)

    def forward(self, x):
        return self.conv(x) + self.extra(x)


class Doubled(nn.ReLU):
    def forward(self, x):
        return 2 * x.relu()


def layer(features):
    return features.denseblock1.denselayer2


CHANGES = {
    "forward hook": (lambda f: layer(f).conv1.register_forward_hook(lambda _, __, out: out * 2), BLOCK),
    "pre-hook": (lambda f: f.pool0.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1), STEM),
    "backward hook": (lambda f: f.conv0.register_full_backward_hook(lambda _, back, __: (back[0] * 2,)), STEM),
    "hook on a layer": (lambda f: layer(f).register_forward_hook(lambda _, __, out: -out), BLOCK),
    "GroupNorm": (lambda f: setattr(layer(f), "norm2", nn.GroupNorm(2, 32).to(DEVICE)), BLOCK),
    "GroupNorm in the stem": (lambda f: setattr(f, "norm0", nn.GroupNorm(2, 16).to(DEVICE)), STEM),
    "GELU": (lambda f: setattr(f.transition1, "relu", nn.GELU()), TRANSITION),
    "subclass": (lambda f: setattr(f, "relu0", Doubled()), STEM),
    "swapped class": (lambda f: setattr(f.relu0, "__class__", Doubled), STEM),
    "patched forward": (lambda f: setattr(f.relu0, "forward", torch.tanh), STEM),
    "parametrization": (lambda f: parametrizations.weight_norm(f.transition1.conv), TRANSITION),
    "LoRA": (lambda f: setattr(layer(f), "conv1", Lora(layer(f).conv1)), BLOCK),
    "bias in a layer": (lambda f: setattr(layer(f).conv2, "bias", nn.Parameter(randn(8))), BLOCK),
    "divisor": (lambda f: setattr(f.transition1.pool, "divisor_override", 3), TRANSITION),
}
GEOMETRIES = {
    "ceil_mode": lambda f: setattr(f.pool0, "ceil_mode", True),
    "stride": lambda f: setattr(f.conv0, "stride", (1, 1)),
    "dilation": lambda f: vars(layer(f).conv2).update(dilation=(2, 2), padding=(2, 2)),
    "padding mode": lambda f: setattr(layer(f).conv2, "padding_mode", "reflect"),
}


@pytest.fixture
def x():
    return randn(2, 3, 32, 32)


@pytest.fixture
def model(x):
    model = small_densenet()
    model(x)
    return model


@pytest.mark.parametrize("case", CHANGES)
def test_only_the_changed_run_falls_back(model, x, case):
    change, run = CHANGES[case]
    change(model.features)
    assert [name.startswith(run) for name in unfused(model, x)] == [True]
    with pytest.raises(bbkernels.FusionError, match=run):
        model(x)
    with bbkernels.fusion("auto"):
        assert_like_stock(model, x)


@pytest.mark.parametrize("case", GEOMETRIES)
def test_a_changed_geometry_is_obeyed_and_stays_fused(on_reference, model, x, case):
    GEOMETRIES[case](model.features)
    assert_like_stock(model, x)


@pytest.mark.parametrize("bottleneck", [True, False])
def test_a_block_that_fell_back_still_recomputes_and_updates_its_statistics_once(x, bottleneck):
    plain, efficient = (
        small_densenet(block_config=(6,), bottleneck=bottleneck, memory_efficient=flag) for flag in (False, True)
    )
    efficient.load_state_dict(plain.state_dict())

    def step(model):
        layer(model.features).relu1 = nn.GELU()
        doubled = {name: 2 * weight for name, weight in model.named_parameters()}
        loss = projection(torch.func.functional_call(model, doubled, x))
        loss.backward(retain_graph=True)
        loss.backward()
        return [weight.grad for weight in model.parameters()], list(model.buffers())

    with bbkernels.fusion("auto"):
        assert_close(step(efficient), step(plain))
    assert saved_bytes(efficient, x, "auto") < 0.7 * saved_bytes(plain, x, "auto")


def test_pruning(model, x):
    prune.l1_unstructured(layer(model.eval().features).conv1, "weight", 0.5)
    with bbkernels.fusion("auto"):
        assert_close(model(x), pruned := stock(model, x))
    prune.remove(layer(model.features).conv1, "weight")
    assert_close(model(x), pruned)


def test_removing_the_hook_fuses_the_run_again(model, x):
    with model.features.relu0.register_forward_hook(lambda *_: None):
        assert unfused(model, x)
    assert bbkernels.explain(model, x).fused


@pytest.mark.parametrize("name", ["features", BLOCK, TRANSITION])
def test_a_hook_on_a_container_leaves_it_fused(model, x, name):
    seen = []
    model.get_submodule(name).register_forward_hook(lambda _, __, out: seen.append(out) or out * 2)
    assert_like_stock(model, x)
    assert_close(*seen)


def test_global_hooks_see_every_module_and_no_others(model, x):
    def calls(mode):
        seen = []
        with (
            bbkernels.fusion(mode),
            nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)),
        ):
            model(x)
        return seen

    assert calls("auto") == calls("off")


def test_a_dispatch_mode_sees_pytorchs_operators(model, x):
    from torch.utils.flop_counter import FlopCounterMode

    def flops(mode):
        with bbkernels.fusion(mode), FlopCounterMode(display=False) as counter:
            model(x)
        return counter.get_total_flops()

    assert flops("auto") == flops("off") > 0


def test_a_tensor_subclass_stays_fused_and_comes_back(model, x):
    class Tagged(torch.Tensor):
        pass

    assert type(model(x.as_subclass(Tagged))) is Tagged
    assert_like_stock(model, x.as_subclass(Tagged))


def test_added_and_removed_children(model, x):
    model.features.add_module("extra", nn.AvgPool2d(2))
    assert_like_stock(model, x)
    del model.features.pool0
    assert_like_stock(model, x)


@pytest.mark.parametrize("span", [slice(0, 1), slice(0, 4), slice(0, 6), slice(4, 9), slice(2, None)])
def test_slices_stay_fused(span):
    features = small_vgg()
    x = stock(features[: span.start], randn(2, 3, 12, 12)).detach()
    assert bbkernels.explain(features[span], x).fused
    assert_like_stock(features[span], x)


def test_looping_over_the_children(model, x):
    def loop(model, x):
        for child in model.features:
            x = child(x)
        return x

    assert_like_stock(model, x, loop)


def test_other_children_are_called_as_they_are(x):
    features = bbkernels.nn.FusedSequential(*small_vgg(), nn.Dropout2d(0), nn.Flatten(), nn.Linear(2048, 3), nn.ReLU())
    assert_like_stock(features.to(DEVICE), x)


def test_explain_names_kernels_and_changes_nothing(x):
    model = small_densenet(drop_rate=0.2)
    before = [tensor.clone() for tensor in (*model.buffers(), torch.get_rng_state())]
    explanation = bbkernels.explain(model, x)
    assert [row.run for row in explanation.rows] == [
        "conv-BN-ReLU-max pool", "dense block", "BN-ReLU-conv-average pool", "dense block", "BN-ReLU-global pool",
    ]  # fmt: skip
    assert {"conv", "max_pool", "average"} <= kernels_of(model, x)
    assert "features.denseblock2" in str(explanation)
    assert all(map(torch.equal, (*model.buffers(), torch.get_rng_state()), before))


def test_off_means_off(model, x):
    with bbkernels.fusion("off"):
        assert "Differentiable" not in model.features(x).grad_fn.name()
        assert not bbkernels.explain(model, x).fused
