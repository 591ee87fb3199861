"""Workloads, and their time and memory. `python -m bbkernels bench` and benchmarks/ share them."""

import contextlib
import gc
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import bbkernels

from .accuracy import autocast, relative_error

MODELS = tuple(name for name in bbkernels.__all__ if name.startswith(("densenet", "vgg")))
TASKS = ("inference", "training", "input-gradient")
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

    def __str__(self) -> str:
        extras = [] if self.channels_last else ["NCHW"]
        extras += ["memory_efficient"] if self.memory_efficient else []
        return " ".join([self.model, self.task, f"{self.batch}x{self.height}x{self.width}", self.dtype, *extras])


class Workload:
    """Inference casts the model. Training is forward, cross-entropy and backward under autocast,
    with no optimizer. For an input gradient the model is cast, frozen and in eval mode."""

    def __init__(self, case: Case, device: torch.device, model: nn.Module | None = None) -> None:
        self.case, self.device, dtype = case, device, DTYPES[case.dtype]
        training, layout = case.task == "training", torch.channels_last if case.channels_last else torch.contiguous_format
        stored, self.autocast = (torch.float32, dtype) if training else (dtype, None)
        torch.manual_seed(0)
        with device:
            options = {"memory_efficient": True} if case.memory_efficient else {}
            self.model: Any = getattr(bbkernels, case.model)(**options) if model is None else model
            self.x = torch.randn(case.batch, 3, case.height, case.width, dtype=stored).contiguous(memory_format=layout)
            self.labels = torch.randint(1000, (case.batch,))
        self.model.to(device, stored, memory_format=layout).train(training).requires_grad_(training)
        self.x.requires_grad_(case.task == "input-gradient")
        self.call: Callable[[Tensor], Tensor] = self.model
        self._leaves = [self.x, *self.model.parameters()]

    def loss(self) -> Tensor:
        for leaf in self._leaves:
            leaf.grad = None
        with autocast(self.device, self.autocast):
            return F.cross_entropy(self.call(self.x), self.labels)

    def step(self) -> Tensor:
        if self.case.task == "inference":
            with torch.no_grad():
                return self.call(self.x)
        loss = self.loss()
        loss.backward()
        return loss.detach()


def check_output(workload: Workload) -> None:
    """Refuse the time of a wrong answer. The test suite has the strict rule; this is quick at any size."""
    model, training = workload.model, workload.model.training
    outputs = []
    with torch.no_grad(), autocast(workload.device, workload.autocast):
        for mode in ("strict", "off"):
            with bbkernels.fusion(mode):
                outputs.append(model.eval()(workload.x))
    model.train(training)
    ours, stock = (torch.cat([t.flatten() for t in (out.values() if isinstance(out, dict) else [out])]) for out in outputs)
    if not relative_error(ours, stock) < 0.05:
        raise RuntimeError(f"{workload.case}: our output is {relative_error(ours, stock):.1e} away from PyTorch's")


def captured(step: Callable[[], Any]) -> Callable[[], Any]:
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=side):
        step()
    return graph.replay


@contextlib.contextmanager
def contending(contender: str, workload: Workload) -> Iterator[None]:
    """Settings under which `workload.step` is the contender at its best."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(bbkernels.fusion("strict" if contender.startswith("bbkernels") else "off"))
        stack.enter_context(torch.backends.cudnn.flags(enabled=True, benchmark=True))
        if contender.startswith("compiled"):
            torch.compiler.reset()
            stack.enter_context(torch._inductor.config.patch(freezing=workload.case.task == "inference"))
            workload.call = torch.compile(workload.model, dynamic=False)
        try:
            yield
        finally:
            workload.call = workload.model


def seconds(step: Callable[[], Any], calls: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


@dataclass(frozen=True)
class Measurement:
    milliseconds: float
    peak_mib: float
    first_call_seconds: float


def measure(contender: str, workload: Workload, duration: float = 1.0) -> Measurement:
    """The median of five rounds that last `duration` together, since a short burst runs at higher clocks."""
    with contending(contender, workload):
        step: Callable[[], Any] = workload.step
        first = seconds(step)
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        step()
        peak = torch.cuda.max_memory_allocated() / MIB
        step = captured(step) if contender.endswith("graph") else step
        calls = max(1, round(duration / 5 / seconds(step, 2)))
        return Measurement(1e3 * statistics.median(seconds(step, calls) for _ in range(5)), peak, first)
