"""A backward pass computes only the gradients that `autograd.grad` or `backward(inputs=...)` asks for."""

import copy

import pytest
import torch
from helpers import DEVICE, assert_like_stock, randn, small_densenet, small_vgg

from bbkernels.accuracy import projection
from bbkernels.kernels.runtime.tally import kernels_run

pytestmark = pytest.mark.usefixtures("no_tf32")


@pytest.fixture(params=[lambda: small_densenet(block_config=(2, 1)), small_vgg], ids=["densenet", "vgg"])
def model(request):
    return request.param()


@pytest.fixture
def x():
    return randn(2, 3, 16, 20).requires_grad_()


def kernels_of_backward(model, x, backward=torch.Tensor.backward):
    loss = projection(model(x))
    with kernels_run() as ran:
        backward(loss)
    return ran


@pytest.mark.parametrize("ask", [torch.autograd.grad, torch.autograd.backward])
def test_the_images_gradient_alone_costs_what_it_does_with_frozen_weights(model, x, ask):
    ran = kernels_of_backward(model, x, lambda loss: ask(loss, inputs=[x]))
    assert ran == kernels_of_backward(copy.deepcopy(model).requires_grad_(False), x)
    assert ran and not any("weight" in name for name in ran)


def test_the_weights_gradients_alone_leave_out_the_images(model, x):
    ran = kernels_of_backward(model, x, lambda loss: torch.autograd.grad(loss, list(model.parameters())))
    assert ran == kernels_of_backward(model, x.detach())
    assert ran != kernels_of_backward(model, x)


def test_one_weights_gradient_leaves_out_the_others(x):
    model = small_vgg()
    ran = kernels_of_backward(model, x, lambda loss: torch.autograd.grad(loss, model[2].weight))
    model.requires_grad_(False)[2].weight.requires_grad_()
    assert ran == kernels_of_backward(model, x.detach())


def test_a_retained_graph_gives_each_call_what_it_asks_for(model, x):
    def step(model, x):
        x = x.detach().requires_grad_()
        loss, weights = projection(model(x)), list(model.parameters())
        asked = [[x], weights[1:2], weights[3::4], weights]
        found = [torch.autograd.grad(loss, inputs, retain_graph=True) for inputs in asked]
        loss.backward()
        return found, x.grad, [weight.grad for weight in weights]

    assert_like_stock(model, x, step)


def test_weights_that_are_computed_get_their_gradient(x):
    def step(model, x):
        scale = torch.ones((), device=DEVICE, requires_grad=True)
        out = torch.func.functional_call(model, {"2.weight": model[2].weight * scale}, x)
        return torch.autograd.grad(projection(out), scale)

    assert_like_stock(small_vgg(), x, step)


def test_under_autocast_the_saved_copies_serve_a_smaller_demand(model, x):
    with torch.autocast(DEVICE.type, torch.float16):
        loss = projection(model.eval()(x))
    leaves = [x, next(model.parameters())]
    alone = [torch.autograd.grad(loss, leaf, retain_graph=True)[0] for leaf in leaves]
    loss.backward()
    for got, leaf in zip(alone, leaves, strict=True):
        assert (got - leaf.grad).norm() < 0.01 * leaf.grad.norm()
