"""Whole networks obey the accuracy rule: outputs, gradients and running statistics."""

import copy

import pytest
import torch
from helpers import (
    DEVICE,
    DTYPES,
    ON_GPU,
    assert_accurate,
    every_dtype,
    randn,
    small_densenet,
    small_vgg,
    stock,
    trained,
)
from torch import nn

import bbkernels
from bbkernels.accuracy import projection, relative_error
from bbkernels.kernels import reference
from bbkernels.nn import BNReLUConv2d, DenseBlock, FusedSequential, Transition, dispatch

NETWORKS = {
    "densenet": (lambda: small_densenet(growth_rate=32, num_init_features=64), (4, 3, 45, 38)),
    "growth 12": (lambda: small_densenet(growth_rate=12, num_init_features=24, stem="cifar"), (4, 3, 13, 10)),
    "growth 48": (lambda: small_densenet(growth_rate=48, block_config=(2,), num_init_features=96), (3, 3, 33, 29)),
    "recomputing": (lambda: small_densenet(growth_rate=32, memory_efficient=True), (4, 3, 45, 38)),
    "plain and odd": (
        lambda: small_densenet(
            growth_rate=7, num_init_features=9, bottleneck=False, compression=0.7, stem="cifar", in_channels=1
        ),
        (4, 1, 11, 15),
    ),
    "block": (lambda: trained(DenseBlock(3, 24, growth_rate=16)), (3, 24, 9, 7)),
    "transition": (lambda: trained(Transition(40, 20)), (3, 40, 9, 7)),
    "bn-relu-conv": (lambda: trained(BNReLUConv2d(24, 40, 3, bias=True)), (3, 24, 9, 7)),
    "vgg": (small_vgg, (3, 3, 19, 22)),
    "vgg-bn": (lambda: small_vgg(batch_norm=True), (3, 3, 19, 22)),
    "vgg with 1x1": (lambda: trained(bbkernels.make_layers([16, "M", 24, (24, 1)]))[:-1], (3, 3, 13, 12)),
}
if ON_GPU:
    NETWORKS |= {
        "densenet-121": (lambda: trained(bbkernels.DenseNet121()), (8, 3, 224, 224)),
        "vgg-16": (lambda: trained(bbkernels.make_layers("D")), (4, 3, 224, 224)),
        "vgg-13-bn": (lambda: trained(bbkernels.make_layers("B", batch_norm=True)), (4, 3, 96, 125)),
    }
CHIEF = ("densenet", "vgg-bn")


def case(*values, core):
    """Each costs seconds of compiling, so without a GPU `make test` takes only the core."""
    marks = [pytest.mark.core] if core else [] if ON_GPU else [pytest.mark.slow]
    name = "-".join(str(value).removeprefix("torch.") for value in values)
    return pytest.param(*values, id=name, marks=[pytest.mark.kernels, *marks])


every_network = pytest.mark.parametrize("network", [case(name, core=name in CHIEF) for name in NETWORKS])
every_network_and_dtype = pytest.mark.parametrize(
    ("network", "dtype"),
    [case(name, dtype, core=name in CHIEF or dtype == torch.bfloat16) for name in NETWORKS for dtype in DTYPES],
)


def with_dead_channels(model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.weight.data[3::11] = 1e-8
    return model


@every_network_and_dtype
def test_training_under_autocast(network, dtype):
    build, shape = NETWORKS[network]
    assert_accurate(with_dead_channels(build()), randn(*shape).requires_grad_(), dtype)


@every_network_and_dtype
def test_inference_in_the_models_own_dtype(network, dtype):
    build, shape = NETWORKS[network]
    model = build().eval().to(dtype=dtype, memory_format=torch.channels_last)
    assert_accurate(model, randn(*shape, dtype=dtype, channels_last=True), backward=False)


@every_network
def test_backward_in_eval_mode(network):
    build, shape = NETWORKS[network]
    assert_accurate(build().eval().bfloat16(), randn(*shape, dtype=torch.bfloat16).requires_grad_())


@every_network
def test_frozen_weights_with_an_input_gradient(network):
    build, shape = NETWORKS[network]
    assert_accurate(build().eval().requires_grad_(False), randn(*shape).requires_grad_(), torch.float16)


@pytest.mark.compiled
@pytest.mark.core
@pytest.mark.parametrize("network", ["densenet", "vgg-bn"])
def test_full_float32_when_tf32_is_off(network, no_tf32):
    build, shape = NETWORKS[network]
    assert_accurate(build(), randn(*shape).requires_grad_())


@pytest.mark.compiled
@pytest.mark.core
def test_a_read_of_the_last_pixels_spare_channels_stays_inside_the_buffer():
    """The simulator checks bounds to the byte."""
    assert_accurate(
        small_densenet(growth_rate=1, block_config=(2,), num_init_features=5), randn(2, 3, 16, 16), torch.float16
    )


@every_dtype
def test_xray_range_in_one_channel(dtype):
    assert_accurate(small_densenet(in_channels=1), randn(4, 1, 40, 40) * 300 - 400, dtype)


@pytest.mark.core
@every_dtype
def test_results_repeat_bit_for_bit(dtype):
    model, x = NETWORKS["densenet"][0]().to(dtype), randn(4, 3, 45, 38, dtype=dtype)
    first, second = (torch.autograd.grad(projection(model(x)), list(model.parameters())) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.fixture
def reference_primitives(monkeypatch):
    """Any chain runs on the plain twins, as a memory-efficient one does where the kernels cannot."""
    monkeypatch.setattr(dispatch.Chain, "recomputes", property(lambda _: True, lambda *_: None), raising=False)
    monkeypatch.setattr(dispatch, "why_no_kernels", lambda *_: "the test asks for the twins")
    with bbkernels.fusion("auto"):
        yield


SCHEDULES = {
    "stem": lambda: FusedSequential(nn.Conv2d(2, 3, 7, 2, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
    "block": lambda: DenseBlock(2, 2, 2, 2),
    "recomputing block": lambda: DenseBlock(2, 2, 2, 2, memory_efficient=True),
    "plain block with dropout": lambda: DenseBlock(2, 2, 2, 2, 0.3, bottleneck=False),
    "two blocks": lambda: FusedSequential(DenseBlock(1, 2, 1, 2), DenseBlock(1, 4, 1, 1)),
    "densenet": lambda: bbkernels.DenseNet(2, (1, 1), 2, 1, num_classes=2, stem="cifar", in_channels=2),
    "transition": lambda: Transition(2, 3),
    "vgg": lambda: bbkernels.make_layers([3, 2, "M", (2, 1)], in_channels=2),
    "vgg-bn": lambda: bbkernels.make_layers([3, "M", 2], True, in_channels=2),
    "conv into block": lambda: FusedSequential(
        nn.Conv2d(2, 2, 1), nn.ReLU(), DenseBlock(1, 2, 1, 2), nn.Conv2d(4, 2, 1)
    ),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_gradcheck(schedule, training, reference_primitives):
    model = trained(SCHEDULES[schedule]()).cpu().double().train(training)
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.weight.data.uniform_(0.5, 1.5)
    x = torch.randn(2, 2, 5, 6, dtype=torch.float64, requires_grad=True)

    def call(x, *_):
        torch.manual_seed(1)
        return model(x)

    assert "shared buffer" in bbkernels.explain(model, x).rows[0].reason
    assert torch.autograd.gradcheck(call, (x, *model.parameters()), fast_mode=True)
    assert torch.autograd.gradgradcheck(call, (x, *model.parameters()), fast_mode=True)


def rounding_errors(batch):
    """Our errors, in units of stock's, where no ReLU can flip: every activation is far above zero."""
    block = DenseBlock(3, 64).to(DEVICE)
    for module in block.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.bias.data.fill_(6.0)
        elif isinstance(module, nn.Conv2d):
            module.weight.data = (module.weight.data - module.weight.data.mean(1, keepdim=True)).bfloat16().float()
    size = 56 if ON_GPU else 40
    x = randn(batch, 64, size, size, dtype=torch.bfloat16, channels_last=True)

    def gradients(model, x):
        x = x.clone().requires_grad_()
        with torch.autocast(DEVICE.type, torch.bfloat16):
            out = model(x)
        projection(out).backward()
        weights = [module.weight.grad.flatten() for module in model.modules() if isinstance(module, nn.Conv2d)]
        return torch.cat(weights), x.grad.double().sum((0, 2, 3))

    exact = stock(gradients, copy.deepcopy(block).double(), x.double())
    ours, theirs = gradients(copy.deepcopy(block), x), stock(gradients, block, x)
    return [relative_error(a, c) / relative_error(b, c) for a, b, c in zip(ours, theirs, exact, strict=True)]


@pytest.mark.core
def test_the_correction_of_batch_statistics_is_not_rounded_away():
    weights, channel_sums = rounding_errors(128 if ON_GPU else 24)
    assert weights <= 2
    assert channel_sums <= 2


@pytest.mark.slow
def test_rounding_to_nearest_would_fail_that_test(reference_primitives, monkeypatch, fresh_programs):
    monkeypatch.setattr(reference, "round_stochastically", lambda value, *_: value)
    assert max(rounding_errors(24)) > 2
