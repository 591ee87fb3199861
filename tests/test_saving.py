"""Ops save only what their backward pass reads, so whatever stock lets change in the meantime may change."""

import gc
import weakref

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from helpers import DEVICE, assert_like_stock, assert_same_story, conv_relu, randn, small_image, trained
from torch import nn
from torch.utils.checkpoint import checkpoint

import bbkernels
from bbkernels.accuracy import projection, relative_error
from bbkernels.kernels.runtime.tally import kernels_run
from bbkernels.nn import DenseBlock, FusedSequential

pytestmark = pytest.mark.usefixtures("no_tf32")
#: Each with its input's channels.
MODELS = {
    "image": (conv_relu, 3),
    "stem": (lambda: trained(FusedSequential(nn.Conv2d(3, 8, 7, 2, 3), nn.BatchNorm2d(8), nn.ReLU())), 3),
    "wide input": (lambda: trained(FusedSequential(nn.Conv2d(16, 8, 3, padding=1), nn.ReLU())), 16),
    "block": (lambda: trained(DenseBlock(1, 8, 1, 4, memory_efficient=True)), 8),
}


def half():
    return torch.autocast(DEVICE.type, torch.float16)


def gradients(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def assert_undisturbed(step):
    """`step(disturb)` gives the same bits either way, and as in stock but for rounding."""
    found = []
    for mode, disturb in (("strict", False), ("strict", True), ("off", True)):
        torch.manual_seed(0)
        with bbkernels.fusion(mode):
            found.append(step(disturb))
    assert torch.equal(found[0], found[1])
    assert relative_error(found[1], found[2]) < 0.01


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("how", ["an inference tensor", "changed afterwards"])
def test_the_input_under_autocast(name, how):
    def step(disturb):
        build, channels = MODELS[name]
        model = build()
        with torch.inference_mode(disturb and how == "an inference tensor"):
            x = randn(2, channels, 8, 8, channels_last=True)
        with half():
            loss = projection(model(x))
        if disturb and how == "changed afterwards":
            x.zero_()
        loss.backward()
        return gradients(model)

    assert_undisturbed(step)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_blocks_input_changed_in_place_afterwards(compiled):
    def story():
        block, x = trained(DenseBlock(1, 8, 1, 4)), randn(2, 8, 4, 4, channels_last=True)
        out = (torch.compile(block, backend="aot_eager") if compiled else block)(x)
        x.relu_()
        projection(out).backward()
        return gradients(block)

    assert_same_story(story)


@pytest.mark.parametrize("name", ["image", "stem", "wide input"])
def test_an_optimizer_step_between_two_backward_passes_under_autocast(name):
    def step(disturb):
        build, channels = MODELS[name]
        model, x = build(), small_image(channels).requires_grad_()
        with half():
            loss = projection(model(x))
        loss.backward(retain_graph=True)
        if disturb:
            torch.optim.SGD(model[0].parameters(), 1.0).step()
        return torch.autograd.grad(loss, x)[0]

    assert_undisturbed(step)


def test_an_image_under_autocast_costs_no_pass_to_copy():
    model = conv_relu()
    with half(), kernels_run() as kernels:
        model(small_image())
    assert kernels == {"pack_filters": 1, "pack_image": 1, "conv": 1}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_gradient_of_a_gradient_reaches_what_was_not_read(name, checkpointed):
    def step(_):
        build, channels = MODELS[name]
        model, x = build().eval(), randn(2, channels, 8, 8, channels_last=True).requires_grad_()
        with half():
            out = checkpoint(model, x * 1, use_reentrant=False) if checkpointed else model(x * 1)
        (slope,) = torch.autograd.grad(projection(out.float().square()), x, create_graph=True)
        slope.square().mean().backward()
        return torch.cat([x.grad.flatten(), gradients(model)])

    assert_undisturbed(step)


def test_weights_alone_take_a_gradient_of_a_gradient_from_the_inputs_copy():
    def step(disturb):
        model, x = conv_relu(), small_image()
        with half():
            loss = model(x).float().square().mean()
        if disturb:
            x.zero_()
        sum(slope.square().sum() for slope in torch.autograd.grad(loss, model[0].weight, create_graph=True)).backward()
        return gradients(model)

    assert_undisturbed(step)


@pytest.mark.parametrize("changed", ["input", "norm"])
def test_and_refuses_what_has_changed_since(changed):
    block, leaf = trained(DenseBlock(1, 8, 1, 4)), randn(2, 8, 4, 4, channels_last=True).requires_grad_()
    loss = block(x := leaf * 1).square().sum()
    with torch.no_grad():
        (x if changed == "input" else block.denselayer1.norm1.bias).add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        torch.autograd.grad(loss, leaf, create_graph=True)


@pytest.mark.parametrize("way", ["checkpoint", "offload", "backward"])
def test_an_unread_input_is_not_kept_alive(way, poisoned_memory):
    poisoned_memory.undo()
    block, leaf, seen = trained(DenseBlock(1, 8, 1, 4)), randn(2, 8, 4, 4, channels_last=True).requires_grad_(), []

    def forward(leaf):
        x = leaf + 1
        seen.append(weakref.ref(x.untyped_storage()))
        return block(x).sum()

    if way == "checkpoint":
        loss = checkpoint(forward, leaf, use_reentrant=False)
    elif way == "offload":
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
            loss = forward(leaf)
    else:
        (loss := forward(leaf)).backward()
    gc.collect()
    assert seen[0]() is None and loss.grad_fn is not None


def test_freezing_before_create_graph():
    def step(model, x):
        out = model(x := x.detach().requires_grad_())
        model.requires_grad_(False)
        return torch.autograd.grad(out.square().sum(), x, create_graph=True)

    assert_like_stock(conv_relu(norm=True), small_image(), step)


def test_a_dual_gradient_keeps_its_tangent():
    def story():
        out = conv_relu()(x := small_image().requires_grad_())
        with forward_ad.dual_level():
            (gradient,) = torch.autograd.grad(out, x, forward_ad.make_dual(small_image(8), small_image(8)))
            return forward_ad.unpack_dual(gradient)

    assert_same_story(story)


def test_compiled_autograd_after_an_eager_forward():
    def story():
        loss = projection((model := conv_relu())(small_image()))
        with torch._dynamo.config.patch(compiled_autograd=True):
            torch.compile(lambda loss: loss.backward(), backend="aot_eager")(loss)
        return gradients(model)

    assert_same_story(story)
