"""Threads, DataParallel's replicas, DDP and FSDP, all on the fused path."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from helpers import DEVICE, assert_close, randn, results, small_densenet, stock

import bbkernels
from bbkernels.accuracy import projection

pytestmark = pytest.mark.usefixtures("no_tf32")


def test_several_threads_share_a_model():
    model, images = small_densenet().eval(), [randn(1, 3, 20 + 4 * (i % 2), 20) for i in range(6)]
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(lambda x: results(model, x), images))
    assert_close(outputs, [stock(results, model, x) for x in images])


@pytest.mark.gpu
def test_data_parallel():
    model, x = small_densenet().eval(), randn(4, 3, 20, 20)
    assert_close(results(torch.nn.DataParallel(model, [0, 0]), x), stock(results, model, x))


def train(rank, world, wrapper, memory_efficient, rendezvous):
    import conftest  # noqa: F401 - sets the interpreter up in this process

    dist.init_process_group("gloo" if world > 1 else "nccl", f"file://{rendezvous}", rank=rank, world_size=world)
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    model, batches = small_densenet(memory_efficient=memory_efficient), randn(2, world, 2, 3, 20, 20)
    twin = copy.deepcopy(model)
    if wrapper == "ddp":
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
    else:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh(DEVICE.type, (world,))
        fully_shard(model.features.transition1, mesh=mesh)
        wrapped = fully_shard(model, mesh=mesh)
    optimizers = [torch.optim.SGD(net.parameters(), 0.01) for net in (wrapped, twin)]
    for batch in batches:
        with bbkernels.fusion("strict"):
            projection(wrapped(batch[rank])).backward()
        (sum(projection(stock(twin, x)) for x in batch) / world).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    ours = [weight.full_tensor() if wrapper == "fsdp" else weight for weight in model.parameters()]
    assert_close(ours, list(twin.parameters()))
    dist.destroy_process_group()


@pytest.mark.parametrize(("wrapper", "memory_efficient"), [("ddp", False), ("ddp", True), ("fsdp", False)])
def test_processes_train_as_one(wrapper, memory_efficient, tmp_path):
    world = 1 if wrapper == "fsdp" and DEVICE.type == "cuda" else 2  # NCCL allows one process for each GPU
    torch.multiprocessing.spawn(train, (world, wrapper, memory_efficient, tmp_path / "rendezvous"), world)
