"""Shows what serves each run of a model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..ops.program import Program
from . import dispatch
from .known import BLOCK, known
from .mode import current_mode, fusion
from .runs import Run


@dataclass(frozen=True)
class Row:
    name: str
    run: str
    kernels: tuple[str, ...]  # of the forward pass; empty if the run is not fused
    reason: str | None


@dataclass(frozen=True)
class Explanation:
    rows: tuple[Row, ...]

    @property
    def fused(self) -> bool:
        """Whether kernels serve every run."""
        return bool(self.rows) and all(row.reason is None for row in self.rows)

    def __repr__(self) -> str:
        if not self.rows:
            return "Nothing is fused: the model called no bbkernels module. Try bbkernels.accelerate(model)."
        table = [("modules", "run", "served by")]
        for row in self.rows:
            kernels = ", ".join(f"{name} x{n}" if n > 1 else name for name, n in Counter(row.kernels).items())
            table.append((row.name, row.run, f"PyTorch: {row.reason}" if row.reason else kernels))
        first, second = (max(len(line[column]) for line in table) for column in (0, 1))
        return "\n".join(f"{name:{first}}  {run:{second}}  {served}" for name, run, served in table)


def _kernels(program: Program, count: int) -> list[tuple[str, ...]]:
    names: list[list[str]] = [[] for _ in range(count)]
    for op in program.ops:
        for work in program.backend.record(op.forward_schedule, op.input_layouts).work:
            if work.label >= 0:
                names[work.label].append(work.name)
    return [tuple(found or ["its neighbours' kernels"]) for found in names]


def _name(prefix: str, run: Run) -> str:
    first, last = (".".join(filter(None, (prefix, part.name))) for part in (run.parts[0], run.parts[-1]))
    parent = first.rpartition(".")[0]
    return first if first == last else f"{first} .. {last.removeprefix(parent).lstrip('.')}"


def explain(model: nn.Module, *inputs: Any) -> Explanation:
    """Call `model(*inputs)` and list its runs, each with its kernels or the reason that it has none.

    Buffers and random generators are put back as they were.
    """
    names = {module: name for name, module in model.named_modules()}
    rows: list[Row] = []

    def observe(container: nn.Module, runs: Sequence[Run], outcome: Program | str | None) -> None:
        served = _kernels(outcome, len(runs)) if isinstance(outcome, Program) else [()] * len(runs)
        for run, kernels in zip(runs, served, strict=True):
            first, reason = run.parts[0], outcome if isinstance(outcome, str) else None
            if outcome is None and first.role != BLOCK and _hides_convolutions(first.module):
                reason = "bbkernels cannot vouch for its forward"
            if kernels or reason:
                rows.append(Row(_name(names.get(container, ""), run) or "(model)", run.description, kernels, reason))

    if current_mode() == "off":
        return Explanation((Row("(model)", type(model).__name__, (), "fusion is off"),))
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    gpus = {tensor.device for tensor in (*model.parameters(), *inputs) if torch.is_tensor(tensor) and tensor.is_cuda}
    token = dispatch.observer.set(observe)
    try:
        with fusion("auto"), torch.random.fork_rng(list(gpus)):
            model(*inputs)
    finally:
        dispatch.observer.reset(token)
        for buffer, before in buffers:
            buffer.data.copy_(before)
    return Explanation(tuple(rows))


def _hides_convolutions(module: nn.Module) -> bool:
    """Whether a child that is called as it is leaves convolutions to PyTorch."""
    return known(type(module)).kind == "unknown" and any(isinstance(child, nn.Conv2d) for child in module.children())
