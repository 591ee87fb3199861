"""Workloads, and their time and memory. `python -m bbkernels bench` and benchmarks/ share them."""

import argparse
import contextlib
import gc
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import bbkernels

from .. import private
from ..accuracy import autocast, relative_error
from ..timing import captured, milliseconds, seconds

MODELS = tuple(name for name in bbkernels.__all__ if name.startswith(("densenet", "vgg")))
TASKS = ("inference", "training", "input-gradient", "perceptual")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
#: PyTorch's contenders run the stock children of the same modules, which is torchvision's model.
CONTENDERS = ("bbkernels", "bbkernels-graph", "eager", "compiled-graph")
MIB = 2**20


@dataclass(frozen=True)
class Case:
    model: str = "densenet121"
    task: str = "inference"
    batch: int = 256
    height: int = 224
    width: int = 224
    dtype: str = "bf16"
    channels_last: bool = True
    memory_efficient: bool = False
    cudnn_benchmark: bool = True
    depth: int = 0  # of a volume, which has one channel

    @property
    def shape(self) -> tuple[int, ...]:
        return self.batch, *((1, self.depth) if self.depth else (3,)), self.height, self.width

    def __str__(self) -> str:
        extras = [] if self.channels_last else ["NCHW"]
        if self.memory_efficient:
            extras.append("memory_efficient")
        size = "x".join(map(str, (self.batch, *self.shape[2:])))
        return " ".join([self.model, self.task, size, self.dtype, *extras])


def cases_of(options: argparse.Namespace) -> list[Case]:
    """What a command's options ask for."""
    shape = options.batch, options.size, options.size
    tasks = options.task or ("inference", "training")
    return [Case(options.model, task, *shape, options.dtype, channels_last=not options.nchw) for task in tasks]


def last_at_each_scale(features: nn.Module) -> list[str]:
    children = list(features.named_children())
    before_pools = [name for (name, _), (_, child) in itertools.pairwise(children) if isinstance(child, nn.MaxPool2d)]
    return before_pools + [name for name, _ in children if name.startswith("denseblock")]


class Workload:
    """Inference casts the model. Training is forward, cross-entropy and backward under autocast,
    with no optimizer. For an input gradient the model is cast, frozen and in eval mode, and
    so it is for a perceptual loss, the squared error of its last feature map at each scale."""

    def __init__(self, case: Case, device: torch.device, model: Any = None) -> None:
        self.case = case
        self.device = device
        dtype = DTYPES[case.dtype]
        training = case.task == "training"
        channels_last = torch.channels_last_3d if case.depth else torch.channels_last
        layout = channels_last if case.channels_last else torch.contiguous_format
        stored = torch.float32 if training else dtype
        self.autocast = dtype if training else None
        torch.manual_seed(0)
        with device:
            options = {"memory_efficient": True} if case.memory_efficient else {}
            self.model: Any = getattr(bbkernels, case.model)(**options) if model is None else model
            self.x = torch.randn(case.shape, dtype=stored).contiguous(memory_format=layout)
            self.labels = torch.randint(1000, (case.batch,))
        self.model.to(device, stored, memory_format=layout)
        self.model.train(training)
        self.model.requires_grad_(training)
        if case.task == "perceptual":
            self.model = bbkernels.FeatureExtractor(self.model.features, last_at_each_scale(self.model.features))
            with bbkernels.fusion("off"):
                self.targets = self.model(torch.randn_like(self.x))
        self.x.requires_grad_(case.task in ("input-gradient", "perceptual"))
        self.call: Callable[[Tensor], Tensor] = self.model
        self._leaves = [self.x, *self.model.parameters()]

    def _criterion(self, out: Any) -> Any:
        if isinstance(out, dict):
            return sum(F.mse_loss(out[name], target) for name, target in self.targets.items())
        return F.cross_entropy(out, self.labels) if out.dim() == 2 else out.square().mean()

    def loss(self) -> Tensor:
        for leaf in self._leaves:
            leaf.grad = None
        with autocast(self.device, self.autocast):
            return self._criterion(self.call(self.x))

    def step(self) -> Tensor:
        if self.case.task == "inference":
            with torch.no_grad():
                return self.call(self.x)
        loss = self.loss()
        loss.backward()
        return loss.detach()


def flattened(out: Tensor | dict[str, Tensor]) -> Tensor:
    tensors = out.values() if isinstance(out, dict) else [out]
    return torch.cat([tensor.flatten() for tensor in tensors])


def check_output(workload: Workload) -> None:
    """Refuse the time of a wrong answer. The test suite has the strict rule; this is quick at any size."""
    model = workload.model
    training = workload.model.training
    outputs = []
    with torch.no_grad(), autocast(workload.device, workload.autocast):
        for mode in ("strict", "off"):
            with bbkernels.fusion(mode):
                outputs.append(model.eval()(workload.x))
    model.train(training)
    ours, stock = map(flattened, outputs)
    if not relative_error(ours, stock) < 0.05:
        raise RuntimeError(f"{workload.case}: our output is {relative_error(ours, stock):.1e} away from PyTorch's")


@contextlib.contextmanager
def contending(contender: str, workload: Workload, backend: Any = "inductor") -> Iterator[None]:
    """Settings under which `workload.step` is the contender at its best."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(bbkernels.fusion("strict" if contender.startswith("bbkernels") else "off"))
        stack.enter_context(torch.backends.cudnn.flags(enabled=True, benchmark=workload.case.cudnn_benchmark))
        if contender.startswith("compiled"):
            torch.compiler.reset()
            stack.enter_context(private.inductor_freezing(enabled=workload.case.task == "inference"))
            workload.call = torch.compile(workload.model, backend=backend, dynamic=False)
        try:
            yield
        finally:
            workload.call = workload.model


@dataclass(frozen=True)
class Measurement:
    milliseconds: float
    peak_mib: float
    first_call_seconds: float


def warm_up(contender: str, workload: Workload) -> tuple[Callable[[], Any], float, float]:
    """Within `contending`: the step to time, its peak memory, and the time of the first call."""
    first = seconds(workload.step)
    gc.collect()
    if workload.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    workload.step()
    peak = torch.cuda.max_memory_allocated() / MIB
    torch.cuda.empty_cache()
    step = captured(workload.step) if contender.endswith("graph") else workload.step
    return step, peak, first


def measure(contender: str, workload: Workload, duration: float = 1.0) -> Measurement:
    with contending(contender, workload):
        step, peak, first = warm_up(contender, workload)
        return Measurement(milliseconds(step, duration), peak, first)
