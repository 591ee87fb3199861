"""Trains on several GPUs through PyTorch's own DDP or FSDP, here on random data.

torchrun --nproc-per-node 2 examples/distributed.py [--fsdp] [--sync-bn]
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import bbkernels

on_gpu = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")

torch.manual_seed(0)
model = bbkernels.DenseNet121(num_classes=10, memory_efficient=True).to(device)
if "--sync-bn" in sys.argv:  # it needs GPUs
    model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
model = fully_shard(model) if "--fsdp" in sys.argv else DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

torch.manual_seed(dist.get_rank())
batch, size = (64, 224) if on_gpu else (4, 32)
images, labels = torch.randn(batch, 3, size, size, device=device), torch.randint(10, (batch,), device=device)
for step in range(5):
    with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
        loss = F.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")
dist.destroy_process_group()
