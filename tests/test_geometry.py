"""Convolutions and pools of any rank and geometry, padding layers and frozen norms, against stock."""

import copy
import random

import pytest
import torch
from helpers import (
    DEVICE,
    assert_accurate,
    assert_close,
    assert_like_stock,
    kernels_of,
    randn,
    results,
    small_densenet,
    stock,
    trained,
)
from torch import nn

import bbkernels
from bbkernels.accuracy import projection
from bbkernels.kernels.runtime.tally import kernels_run
from bbkernels.nn import BNReLUConv2d, DenseBlock, FusedSequential, Transition
from benchmarks.networks import with_frozen_norms as frozen

pytestmark = [pytest.mark.usefixtures("no_tf32"), pytest.mark.filterwarnings("ignore:Using padding='same'")]


def layer(name, rank, *arguments, **keywords):
    return getattr(nn, f"{name}{rank}d")(*arguments, **keywords)


def random_conv(draw, rank, inputs, outputs):
    def each(*choices):
        return tuple(draw.choice(choices) for _ in range(rank))

    layers, stride, padding = [], each(1, 1, 2, 3), draw.choice([each(0, 1, 2), each(0, 1, 2), "same", "valid"])
    mode = draw.choice(["zeros", "zeros", "reflect", "replicate", "circular"])
    if mode == "zeros" and draw.random() < 0.5:
        name = draw.choice(["ZeroPad", "ReflectionPad", "ReplicationPad", "CircularPad"])
        layers.append(layer(name, rank, draw.choice([1, each(0, 1, 2) + each(0, 1, 3)])))
    stride, groups, bias = 1 if padding == "same" else stride, draw.choice([1, 1, 2, 4]), draw.random() < 0.5
    size, dilation = each(1, 2, 3, 4), each(1, 1, 2)
    return [*layers, layer("Conv", rank, inputs, outputs, size, stride, padding, dilation, groups, bias, mode)]


def random_pool(draw, rank):
    size = tuple(draw.randint(1, 4) for _ in range(rank))
    stride, padding = tuple(draw.randint(1, 3) for _ in size), tuple(draw.randint(0, side // 2) for side in size)
    ceil_mode, choice = draw.random() < 0.5, draw.random()
    if choice < 0.5:
        dilation = tuple(1 if pad else draw.randint(1, 2) for pad in padding)  # or a window may hold only padding
        return layer("MaxPool", rank, size, stride, padding, dilation, ceil_mode=ceil_mode)
    if choice < 0.9:
        return layer("AvgPool", rank, size, stride, padding, ceil_mode, draw.random() < 0.5)
    return layer("AdaptiveAvgPool", rank, 1)


def random_network(seed, largest=12):
    """Some of these are too deep for their input."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    rank, width, layers = draw.randint(1, 3), 4, []
    for outputs in draw.sample([4, 8, 12], draw.randint(1, 2)):
        layers += random_conv(draw, rank, width, outputs)
        layers += [layer("BatchNorm", rank, outputs)] * draw.randint(0, 1) + [nn.ReLU()]
        layers += [random_pool(draw, rank)] * draw.randint(0, 1)
        width = outputs
    model = trained(FusedSequential(*layers)).train(draw.random() < 0.6)
    x = randn(draw.randint(1, 3), *(draw.randint(2, largest) for _ in range(rank)), 4).movedim(-1, 1)
    return model, x if draw.random() < 0.5 else x.contiguous()


def outcome(model, x):
    try:
        return results(model, x), list(model.buffers())
    except (RuntimeError, ValueError) as error:
        return type(error)


def test_random_networks_give_stocks_results_or_stocks_errors(on_reference):
    refused = 0
    for seed in range(400):
        model, x = (item.double() for item in random_network(seed))
        theirs, ours = stock(outcome, copy.deepcopy(model), x), outcome(model, x)
        if isinstance(theirs, type) or isinstance(ours, type):
            assert ours is theirs, (seed, model, x.shape)
            refused += 1
        else:
            torch.testing.assert_close(ours, theirs, msg=lambda text, seed=seed: f"seed {seed}: {text}")
    assert 40 < refused < 200


@pytest.mark.geometry
@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 8)) for n in range(32)])
def test_random_networks_on_the_kernels(seed):
    networks = (random_network(1000 * seed + attempt, largest=14) for attempt in range(1000))
    model, x = next((model, x) for model, x in networks if len(x) > 1 and is_taken(model, x))
    dtype = [torch.float32, torch.float16][seed % 2]
    if dtype == torch.float32 and x.dim() > 3:  # so that stock's convolutions add in the order of those that we call
        model.to(memory_format=torch.channels_last if x.dim() == 4 else torch.channels_last_3d)
    with kernels_run() as kernels:
        assert_accurate(model, x.requires_grad_(), dtype)
    assert kernels
    assert bbkernels.explain(model, x).fused  # strict mode does not see layers that are left to PyTorch on purpose


def is_taken(model, x):
    taken = stock(outcome, copy.deepcopy(model), x)
    wide = any(layer.weight.shape[1] > 1 for layer in model if hasattr(layer, "groups"))
    return wide and not isinstance(taken, type) and taken[0][0][0, 0].numel() > 3


@pytest.mark.geometry
@pytest.mark.parametrize(
    ("spatial_dims", "dtype", "options"),
    [
        pytest.param(3, torch.float16, {"growth_rate": 32, "num_init_features": 64}, marks=pytest.mark.core),
        pytest.param(3, torch.float32, {"memory_efficient": True}, marks=pytest.mark.slow),
        pytest.param(3, torch.float16, {"bottleneck": False, "stem": "cifar"}, marks=pytest.mark.slow),
        pytest.param(1, torch.float16, {"growth_rate": 32, "num_init_features": 64}, marks=pytest.mark.slow),
        (1, torch.float32, {}),
    ],
)
def test_densenets_of_other_ranks(spatial_dims, dtype, options):
    model = small_densenet(spatial_dims=spatial_dims, in_channels=2, **options)
    x = randn(3, 2, *((17, 13, 18) if spatial_dims == 3 else (150,)))
    for training in (True, False):
        assert_accurate(model.train(training), x, dtype, backward=training)
    assert bbkernels.explain(model, x).share == 1


@pytest.mark.parametrize("spatial_dims", [1, 3])
def test_parts_of_other_ranks_in_either_format(on_reference, spatial_dims):
    parts = DenseBlock(2, 8, 2, 4, spatial_dims=spatial_dims), Transition(16, 8, spatial_dims=spatial_dims)
    model = trained(FusedSequential(*parts, BNReLUConv2d(8, 4, 3, spatial_dims=spatial_dims)))
    x = randn(2, 8, *[5] * spatial_dims)
    assert_like_stock(model, x)
    assert model(x).is_contiguous()
    if spatial_dims == 3:
        assert_like_stock(model.to(memory_format=torch.channels_last_3d), x)
        assert model(x).is_contiguous(memory_format=torch.channels_last_3d)


def test_a_3d_densenet_is_scripted_traced_compiled_and_differentiated_twice():
    model, x = small_densenet(spatial_dims=3, block_config=(1,)).eval(), randn(1, 3, 9, 8, 7)
    for copy_of_it in (torch.jit.script(model), torch.fx.symbolic_trace(model)):
        assert_close(copy_of_it(x), stock(model, x))
    torch.compiler.reset()
    assert_close(results(torch.compile(model, backend="aot_eager", fullgraph=True), x), stock(results, model, x))

    def penalty(model, x):
        x = x.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), model.features.conv0.weight)

    assert_like_stock(model, x, penalty)


def test_spatial_dims_is_checked_and_reaches_the_named_models():
    with pytest.raises(ValueError, match="spatial_dims is 4"):
        bbkernels.DenseNet(spatial_dims=4)
    with torch.device("meta"):
        assert bbkernels.DenseNet121(spatial_dims=3).features.conv0.weight.shape == (64, 3, 7, 7, 7)


def test_a_dense_block_with_dilated_grouped_and_reflecting_layers():
    block = DenseBlock(3, 8, 2, 4)
    block.denselayer1.conv2 = nn.Conv2d(8, 4, 3, padding=2, dilation=2, bias=False)
    block.denselayer2.conv1 = nn.Conv2d(12, 8, 1, groups=4, bias=False)
    block.denselayer3.conv2 = nn.Conv2d(8, 4, 3, padding=1, padding_mode="reflect", bias=False)
    assert_like_stock(trained(block), x := randn(2, 8, 6, 5))
    block.denselayer1.conv2.padding = (1, 1)
    with pytest.raises(RuntimeError, match="concatenate"):
        block(x)


@pytest.mark.parametrize("pool", [nn.AvgPool2d(2, ceil_mode=True), nn.AvgPool2d(3, 2, 1)])
def test_a_transition_with_a_bias_and_clipped_windows(on_reference, pool):
    model = trained(FusedSequential(nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1), pool))
    assert_like_stock(model, randn(2, 8, 7, 5))


def test_even_zeros_before_a_convolution_are_never_written():
    model = trained(FusedSequential(nn.ZeroPad2d(1), nn.Conv2d(16, 8, 3), nn.ReLU()))
    x = small(16)
    assert "pad" not in kernels_of(model, x)
    assert_like_stock(model, x)


def small(channels):
    return randn(2, channels, 6, 6)


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ([nn.Conv2d(4, 4, 3, 2)], (2, 4, 6, 6)),
        ([nn.Conv2d(4, 4, 5), nn.BatchNorm2d(4)], (2, 4, 6, 6)),
        ([nn.Conv2d(4, 4, 3, groups=4), nn.BatchNorm2d(4), nn.ReLU()], (2, 4, 6, 6)),
        ([nn.MaxPool2d(3, 1), nn.ReflectionPad2d(1)], (2, 4, 6, 6)),
        ([nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU()], (3, 4)),
    ],
)
def test_what_would_gain_nothing_is_left_to_pytorch_without_a_complaint(layers, shape):
    with kernels_run() as kernels:
        assert_like_stock(trained(FusedSequential(*layers)), randn(*shape))
    assert not kernels


def test_explain_says_why_a_convolution_is_left():
    (row,) = bbkernels.explain(trained(FusedSequential(nn.Conv2d(4, 4, 3, 2))), small(4)).rows
    assert "only add passes" in row.reason
    head = FusedSequential(nn.Conv2d(512, 1024, 7), nn.ReLU()).to(DEVICE)
    (row,) = bbkernels.explain(head, randn(1, 512, 7, 7)).rows
    assert "large weight" in row.reason


def test_layers_of_the_wrong_rank_raise_stocks_error():
    with bbkernels.fusion("auto"), pytest.raises(ValueError, match="expected 5D input"):
        trained(FusedSequential(nn.Conv2d(4, 4, 3), nn.BatchNorm3d(4), nn.ReLU()))(small(4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_frozen_norms_obey_the_accuracy_rule_and_never_change(dtype):
    model = frozen(small_densenet()).train()
    assert_accurate(model, x := randn(2, 3, 20, 20), dtype)
    assert bbkernels.explain(model, x).share == 1


@pytest.mark.parametrize("compiled", [False, True])
def test_a_frozen_norms_result_has_stocks_type(request, compiled):
    if not compiled:
        request.getfixturevalue("on_reference")
    features, x = frozen(small_densenet(block_config=(1, 1))).features, randn(1, 3, 12, 12)
    for end in (4, 6) if compiled else range(1, len(features) + 1):
        torch.compiler.reset()
        part = torch.compile(features[:end], backend="aot_eager", fullgraph=True) if compiled else features[:end]
        with torch.autocast(DEVICE.type, torch.float16):
            assert part(x).dtype == stock(features[:end], x).dtype
    with torch.autocast(DEVICE.type, torch.float16):
        maps = bbkernels.FeatureExtractor(features, ["relu0", "transition1"])(x)
    assert [image.dtype for image in maps.values()] == [torch.float32, torch.float16]
    projection(maps["relu0"]).backward()


def test_a_frozen_norm_that_widens_its_input_without_autocast_falls_back():
    model = frozen(trained(BNReLUConv2d(4, 4)))
    with bbkernels.fusion("auto"):
        assert_close(model(x := small(4).half()), stock(model, x))
