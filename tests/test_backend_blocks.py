"""The backend recognises dense blocks by their concatenations, and gives them the shared buffer."""

import copy

import pytest
import torch
import torch.nn.functional as F
from backend_helpers import Written, assert_like_eager, block_sizes, chains_in, compiled, conv, outcome
from helpers import DEVICE, randn, trained
from torch import nn
from torchvision.models import DenseNet

import bbkernels
from bbkernels.kernels.runtime.tally import kernels_run

pytestmark = pytest.mark.usefixtures("without_inductor")
slow = pytest.mark.slow


def unit(inputs, outputs, size=3, **options):
    return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), conv(inputs, outputs, size, False), **options)


def dense(forward):
    """Two layers that add 4 and 8 channels to 12, and a transition."""
    return Written(forward, layers=nn.ModuleList([unit(12, 4), unit(16, 8, 1)]), transition=unit(24, 8, 1))


def image():
    return randn(2, 12, 4, 6)


def growing_list(m, x):
    features = [x]
    for layer in m.layers:
        features.append(layer(torch.cat(features, 1)))
    return torch.cat(features, dim=1)


def running_tensor(m, x):
    for layer in m.layers:
        x = torch.concat((x, layer(x)), -3)
    return x


def new_first(m, x):
    for layer in m.layers:
        x = torch.cat([layer(x), x], 1)
    return x


def new_first_in_a_list(m, x):
    features = [x[:, :5], x[:, 5:].tanh()]
    for layer in m.layers:
        features.insert(0, layer(torch.cat(features, 1)))
    return F.avg_pool2d(m.transition(torch.cat(features, 1)), 2)


def features_taken(m, x):
    first = m.layers[0](x)
    prefix = torch.cat([x, first], 1)
    second = m.layers[1](prefix)
    return first, prefix, torch.cat([prefix, second], 1), torch.cat([second, prefix], 1).mul_(2)


@pytest.mark.parametrize(
    "forward",
    [
        growing_list,
        running_tensor,
        pytest.param(new_first, marks=slow),
        new_first_in_a_list,
        features_taken,
    ],
)
def test_a_block_is_found_however_it_concatenates(forward, rewritings):
    assert_like_eager(dense(forward), image())
    assert block_sizes(rewritings) == [2] and len(chains_in(rewritings)) == 1


def feature_written(m, x):
    first = m.layers[0](x)
    second = m.layers[1](torch.cat([x, first], 1))
    first.mul_(2)
    return torch.cat([x, first, second], 1)


def input_written(m, x):
    first = m.layers[0](x)
    x.neg_()
    return m.layers[1](torch.cat([x, first], 1))


def feature_left_out(m, x):
    first = m.layers[0](x)
    second = m.layers[1](torch.cat([x, first], 1))
    return torch.cat([x, second], 1)


@pytest.mark.parametrize(("forward", "sizes"), [(feature_written, [1]), (input_written, []), (feature_left_out, [1])])
def test_a_block_ends_where_its_buffer_would_differ_from_the_program(forward, sizes, rewritings):
    assert_like_eager(dense(forward), image(), backward=False)
    assert block_sizes(rewritings) == sizes


def test_dropout_in_a_layer_is_fused(rewritings):
    model = dense(lambda m, x: torch.cat([x, F.dropout2d(m.layers[0](x), 0.5)], 1))
    x = randn(8, 12, 4, 6)
    with torch.no_grad():
        new, whole = compiled(model)(x)[:, 12:], model.layers[0](x)
    kept = new.any(3, keepdim=True).any(2, keepdim=True)
    assert 4 < kept.sum() < 28 and block_sizes(rewritings) == [1]
    torch.testing.assert_close(new, 2 * whole * kept, atol=1e-4, rtol=1e-4)


@slow
def test_torchvisions_densenet_has_the_launches_that_accelerate_gives_it():
    model, x = trained(DenseNet(8, (2, 1), 16).features), randn(2, 3, 16, 16)
    launches = []
    for call in (compiled(model), bbkernels.accelerate(copy.deepcopy(model))):
        with kernels_run() as kernels:
            outcome(call, call, [x])
        launches.append(kernels)
    updates = [kernels.pop("update_running") for kernels in launches]
    assert launches[0] == launches[1]
    assert updates == [2, 1]  # in a graph, one for each op


@slow
def test_ddp_cuts_the_graph_inside_a_block(tmp_path, rewritings, monkeypatch):
    monkeypatch.setattr(torch.distributed, "_DEFAULT_FIRST_BUCKET_BYTES", 2**14)
    model, x = trained(DenseNet(8, (4,), 16).features), randn(2, 3, 16, 16)
    twin = copy.deepcopy(model)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo", store=store, rank=0, world_size=1)
    try:
        call = compiled(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.025), fullgraph=False)
        for each in (call, twin):
            bbkernels.accuracy.projection(each(x)).backward()
        assert len(rewritings) > 1 and sum(block_sizes(rewritings)) >= 2
        assert bbkernels.explain(call, x).fused
    finally:
        torch.distributed.destroy_process_group()
    ours, theirs = ([[weight.grad for weight in each.parameters()], list(each.buffers())] for each in (model, twin))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
