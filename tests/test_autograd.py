"""The same autograd."""

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from helpers import assert_close, assert_like_stock, randn, results, small_densenet, small_vgg
from torch.utils.checkpoint import checkpoint

import bbkernels
from bbkernels.accuracy import projection
from bbkernels.cli.bench import saved_bytes
from bbkernels.kernels.backend import Backend

pytestmark = pytest.mark.usefixtures("no_tf32")


@pytest.fixture(params=[small_densenet, small_vgg])
def model(request):
    return request.param()


@pytest.fixture
def x():
    return randn(2, 3, 20, 24)


def gradients(model):
    return [weight.grad for weight in model.parameters()]


def test_two_forwards_before_one_backward(model, x):
    def step(model, x):
        (projection(model(x)) + projection(model(x.flip(3)))).backward()
        return gradients(model)

    assert_like_stock(model, x, step)


def test_retain_graph_and_accumulation(model, x):
    def step(model, x):
        loss = projection(model(x))
        loss.backward(retain_graph=True)
        loss.backward()
        return gradients(model)

    assert_like_stock(model, x, step)


def test_the_incoming_gradient_is_never_written(x):
    out = small_densenet().features[:5](x.contiguous(memory_format=torch.channels_last))
    gradient = torch.randn_like(out)
    before = gradient.clone()
    out.backward(gradient)
    assert torch.equal(gradient, before)


@pytest.mark.parametrize(
    "trainable", ["norm", "conv", "bias", "denseblock2", "denselayer2.conv2", "features.conv0", "5.bias", "classifier"]
)
def test_any_subset_of_weights_trains(model, x, trainable):
    for name, weight in model.named_parameters():
        weight.requires_grad_(trainable in name or name == "7.weight")

    def step(model, x):
        projection(model(x)).backward()
        return gradients(model)

    if any(weight.requires_grad for weight in model.parameters()):
        assert_like_stock(model, x, step)
    else:
        assert not model(x).requires_grad


def test_frozen_weights_compute_and_save_nothing_for_the_weights(x, monkeypatch, fresh_programs, poisoned_memory):
    poisoned_memory.undo()
    model, recordings, record = small_vgg(), [], Backend.record
    trainable = saved_bytes(model, x, "strict")
    monkeypatch.setattr(Backend, "record", lambda *values: recordings.append(record(*values)) or recordings[-1])
    results(model.requires_grad_(False), x)
    backward = [recording for recording in recordings if "out" not in recording.outputs]
    assert [list(recording.outputs) for recording in backward] == [["x"], ["x"]]
    assert not any("weight" in work.name or work.name == "finish" for recording in backward for work in recording.work)
    assert saved_bytes(model, x.requires_grad_(), "strict") <= trainable


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(model, x, reentrant):
    def step(model, x):
        projection(checkpoint(model, x.clone().requires_grad_(), use_reentrant=reentrant)).backward()
        return gradients(model)

    assert_like_stock(model.eval(), x, step)


def test_offloading_that_loses_strides(model, x):
    def step(model, x):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: (t.device, t.detach().cpu().contiguous()), lambda pair: pair[1].to(pair[0])
        ):
            return results(model, x)

    assert_like_stock(model.to(memory_format=torch.channels_last), x, step)


def test_a_weight_changed_before_backward_is_noticed(model, x):
    loss = model(x).sum()
    with torch.no_grad():
        next(model.parameters()).add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.conv1.weight.data.mul_(-2),
        lambda layer: layer.norm2.running_var.data.mul_(3),
        lambda layer: setattr(layer.conv2.weight, "data", layer.conv2.weight.data.transpose(2, 3)),
        lambda layer: setattr(layer.conv2, "weight", torch.nn.Parameter(layer.conv2.weight * 2)),
        lambda layer: setattr(layer.norm1, "bias", None),
        lambda layer: setattr(layer.norm1, "eps", 0.5),
        lambda layer: layer.norm1.train(),
    ],
)
def test_a_change_by_any_route_shows_on_the_next_call(x, change):
    model = small_densenet().eval()
    with torch.no_grad():
        before = model(x)
        change(model.features.denseblock2.denselayer1)
        assert_like_stock(model, x, lambda model, x: model(x))
        assert not torch.equal(model(x), before)


def test_gradient_penalty(model, x):
    def step(model, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(projection(model(x).square()), x, create_graph=True)
        slope.square().mean().backward()
        return slope, gradients(model)

    assert_like_stock(model, x, step)


def test_a_vectorized_jacobian(x):
    assert_like_stock(
        small_densenet().eval(), x, lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True)
    )


def dual(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.flip(2)))).tangent


def per_sample(model, x):
    def loss(weights, image):
        return torch.func.functional_call(model, weights, image[None]).sum()

    return torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)


@pytest.mark.parametrize("transform", [dual, per_sample])
def test_forward_mode_and_torch_func_fall_back(model, x, transform):
    with pytest.raises(bbkernels.FusionError, match=r"torch\.func"):
        transform(model.eval(), x)
    with bbkernels.fusion("auto"):
        assert_like_stock(model, x, transform)


@pytest.mark.parametrize("transform", [dual, per_sample])
def test_they_work_on_a_memory_efficient_model(x, transform):
    model, efficient = small_densenet().eval(), small_densenet(memory_efficient=True).eval()
    efficient.load_state_dict(model.state_dict())
    with bbkernels.fusion("auto"):
        assert_close(transform(efficient, x), transform(model, x))


def test_functional_call_stays_fused(model, x):
    before, doubled = model.eval()(x), {name: 2 * weight for name, weight in model.named_parameters()}
    assert_like_stock(model, x, lambda model, x: torch.func.functional_call(model, doubled, x))
    assert_close(model(x), before)
