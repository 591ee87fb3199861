"""SyncBatchNorm over gloo, against one BatchNorm on the joined batch. Three processes run each list of stories."""

import copy
import datetime
import warnings
from functools import partial
from unittest import mock

import pytest
import sync_norm_on_cpu
import torch
import torch.distributed as dist
from helpers import COMPILED, DEVICE, ON_GPU, assert_close, assert_like_stock, randn, small_densenet, small_vgg, stock
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import bbkernels
from bbkernels.accuracy import floor_of, relative_error
from bbkernels.kernels.runtime.tally import kernels_run

WORLD = 3
synchronized = nn.SyncBatchNorm.convert_sync_batchnorm


def loss(out, start):
    """Each image's share is the same on a rank as in the joined batch."""
    noise = torch.randn(16, *out.shape[1:], generator=torch.Generator().manual_seed(0)).bfloat16()
    return (out * noise[start : start + len(out)].to(out)).sum()


def joined_step(model, x, dtype=torch.float32):
    x = x.detach().to(next(model.parameters()).dtype).requires_grad_()
    with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
        out = stock(model, x)
    loss(out, 0).backward()
    return out, x.grad


def flat(tensors):
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])


def like_one_batch(build, shape, sizes, dtype=torch.float32, members=None, wrap=None, hooked=None):
    """The accuracy rule. Rank r holds `sizes[r]` images, and on rank `hooked` some layers fall back."""
    group = None if members is None else dist.new_group(members)
    members = members or list(range(WORLD))
    if dist.get_rank() not in members:
        return
    rank, plain, x = members.index(dist.get_rank()), build(), randn(sum(sizes), *shape)
    model, exact = synchronized(copy.deepcopy(plain), group), copy.deepcopy(plain).double()
    if rank == hooked:
        for norm in [module for module in model.modules() if isinstance(module, nn.SyncBatchNorm)][1::3]:
            norm.register_forward_hook(lambda *_: None)
    mine = slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))
    wrapped = wrap(model) if wrap else model
    for _ in range(3 if wrap is ddp else 1):  # DDP sorts its buckets after the first step
        for net in (model, plain, exact):
            net.zero_grad()
        part = x[mine].clone().requires_grad_()
        with kernels_run() as kernels, bbkernels.fusion("auto" if rank == hooked else "strict"):
            with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
                out = wrapped(part)
            loss(out, mine.start).backward()
        theirs, truth = joined_step(plain, x, dtype), joined_step(exact, x)
    assert rank == hooked or not sizes[rank] or {"fold_ranks", "finish_ranks"} <= set(kernels)
    gradients = [weight.grad.full_tensor() if wrap is fsdp else weight.grad for weight in model.parameters()]
    gradients = flat(gradients) * (len(members) if wrap in (ddp, fsdp) else 1)
    if wrap not in (ddp, fsdp):
        dist.all_reduce(gradients, group=group)
    nets = plain, exact
    compared = {
        "output": (out, theirs[0][mine], truth[0][mine]),
        "input gradient": (part.grad, theirs[1][mine], truth[1][mine]),
        "weight gradients": (gradients, *(flat(weight.grad for weight in net.parameters()) for net in nets)),
        "running statistics": (flat(model.buffers()), *(flat(net.buffers()) for net in nets)),
    }
    for name, (ours, stocks, want) in compared.items():
        assert ours.shape == want.shape
        assert relative_error(ours, want) <= 2 * relative_error(stocks, want) + floor_of(dtype), name


def ddp(model):
    return DistributedDataParallel(model, bucket_cap_mb=0.002)


def fsdp(model):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh(DEVICE.type, (WORLD,))
    fully_shard(model.features.denseblock2, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def compiled(model):
    return torch.compile(model, backend="aot_eager", fullgraph=True)


def collectives_of(model, x, mode):
    with bbkernels.fusion(mode), mock.patch.multiple(dist, all_gather=mock.DEFAULT, all_reduce=mock.DEFAULT) as fakes:
        calls = []
        fakes["all_gather"].side_effect = lambda rows, message, *_, **__: (
            calls.append(("gather", message.shape, message.dtype)),
            [row.copy_(message) for row in rows],
        )
        fakes["all_reduce"].side_effect = lambda message, *_, **__: calls.append(("sum", message.shape, message.dtype))
        model(x).sum().backward()
    return calls


def sends_what_stock_sends():
    for options, frozen in [({}, 0), ({"memory_efficient": True}, 0), ({}, 7), ({"memory_efficient": True}, 4)]:
        model, x = synchronized(small_densenet(block_config=(2, 1), **options)), randn(1, 3, 12, 12)
        for weight in list(model.parameters())[:frozen]:
            weight.requires_grad_(False)
        theirs = collectives_of(model, x, "off")
        assert collectives_of(model, x, "strict") == theirs and len(theirs) > 12


def refuses_a_second_gradient():
    x = randn(1, 3, 4, 4).requires_grad_()
    with pytest.raises(RuntimeError, match="gradient of a gradient"):
        torch.autograd.grad(synchronized(small_vgg(True)[:3])(x).sum(), x, create_graph=True)


def is_explained_and_tuned():
    model, x = synchronized(small_vgg(True)[:3]), randn(2, 3, 8, 8)
    assert bbkernels.explain(model, x).share == 1
    if COMPILED:  # the ranks stop after different numbers of candidates
        assert bbkernels.tune(model, x, seconds=4 + 3 * dist.get_rank(), progress=False).after_ms > 0


IMAGE = (3, 20, 20)
tiny = partial(small_densenet, block_config=(2, 1))
recomputing = partial(tiny, memory_efficient=True)
STORIES = {
    "quick": [
        partial(like_one_batch, tiny, IMAGE, (3, 0, 1), wrap=ddp, hooked=2),
        partial(like_one_batch, partial(small_vgg, True), (3, 8, 8), (1, 2), members=[0, 2], hooked=0),
        refuses_a_second_gradient,
    ],
    "thorough": [
        sends_what_stock_sends,
        partial(like_one_batch, recomputing, IMAGE, (2, 1, 0), wrap=ddp, hooked=1),
        *[partial(like_one_batch, tiny, IMAGE, (2, 1, 2), wrap=fsdp)] * (not ON_GPU),  # there it needs three GPUs
        partial(like_one_batch, partial(tiny, growth_rate=32, num_init_features=64), IMAGE, (2, 3, 0), torch.float16),
        partial(like_one_batch, partial(tiny, spatial_dims=3), (3, 12, 9, 16), (1, 2, 1)),
        partial(like_one_batch, tiny, IMAGE, (2, 0, 2), wrap=compiled),
        is_explained_and_tuned,
    ],
}


def run_stories(rank, name, rendezvous):
    import conftest  # noqa: F401 - sets the interpreter up in this process

    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    warnings.simplefilter("ignore", bbkernels.FusionWarning)
    early = synchronized(small_vgg(True)[:3])
    early(x := randn(1, 3, 4, 4))
    dist.init_process_group("gloo", f"file://{rendezvous}", datetime.timedelta(minutes=4), WORLD, rank)
    with kernels_run() as kernels:
        early(x)
    assert "fold_ranks" in kernels, "a model that ran before the process group was made does not notice it"
    if not ON_GPU:
        sync_norm_on_cpu.install()
    for story in STORIES[name]:
        torch.manual_seed(0)
        with bbkernels.fusion("strict"):
            story()
    dist.destroy_process_group()


@pytest.mark.parametrize("name", ["quick", pytest.param("thorough", marks=[pytest.mark.slow, pytest.mark.programs])])
def test_ranks_train_as_one_batch(name, tmp_path):
    torch.multiprocessing.spawn(run_stories, (name, tmp_path / "rendezvous"), WORLD)


@pytest.mark.parametrize("training", [False, True])
def test_without_other_ranks_it_is_a_plain_norm(no_tf32, training):
    model, x = synchronized(tiny()).train(training), randn(2, *IMAGE)
    assert_like_stock(model, x)
    assert_close(bbkernels.explain(model, x).share, 1.0)
