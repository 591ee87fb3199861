"""Follows one call of a model for `explain`: its runs, and the convolutions that PyTorch computes."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from .. import private
from ..kernels.operands import pixels
from ..kernels.runtime.recording import Call
from ..ops.program import Program
from ..ops.steps import Average, Conv, units
from .advice import advice_for_run, why_outside
from .dispatch import ProgramCall
from .runs import Run

#: What a dispatch mode sees of a convolution. In inference mode they reach it undecomposed.
CONVOLUTIONS = {"convolution", private.TRACED_CONVOLUTION, "cudnn_convolution_relu", "cudnn_convolution_add_relu"} | {
    f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)
}


@dataclass(frozen=True)
class Row:
    """One line of an `Explanation`: a run of layers, or a convolution outside any run.

    Args:
        name: its module, or its first and last, as `named_modules()` names them.
        run: what it computes, such as "conv-BN-ReLU".
        kernels: those of the forward pass; empty if the run is not fused.
        reason: why it is not fused, or None if it is.
        advice: what would fuse it.
        convolutions: those that PyTorch computed, each by the name of the module that called it.
        flops: the FLOPs of its convolutions, as stock computes them.
        cudnn_flops: the FLOPs that its op's launches give to cuDNN.
        tuned: the candidates that `tune` chose for its forward pass.
    """

    name: str
    run: str
    kernels: tuple[str, ...]
    reason: str | None
    advice: str = ""
    convolutions: tuple[str, ...] = ()
    flops: int = 0
    cudnn_flops: int = 0
    tuned: tuple[str, ...] = ()


def convolution_flops(name: str, arguments: Sequence[Any], out: Tensor) -> int:
    x, weight = arguments[:2]
    transposed = "transpose" in name or (name.endswith("convolution") and arguments[6])
    return 2 * int((x if transposed else out).numel() * math.prod(weight.shape[1:]))


def flops_by_run(program: Program, runs: int) -> list[int]:
    """A transition counts at the size before its pool, where stock convolves."""
    flops, before_pool = [0] * runs, {}
    for outline in (op.outline for op in program.ops):
        for step, x, out in zip(outline.steps, outline.values, outline.values[1:], strict=False):
            if isinstance(step, Average) and step.window.size:
                before_pool[step.run] = x
            count = pixels(before_pool.get(step.run, out).shape)
            for conv in (unit for unit in units(step) if isinstance(unit, Conv)):
                flops[step.run] += 2 * count * math.prod(outline.layouts[conv.weight].shape)
    return flops


def run_name(prefix: str, run: Run) -> str:
    first, last = (".".join(filter(None, (prefix, part.name))) for part in (run.parts[0], run.parts[-1]))
    parent = first.rpartition(".")[0]
    return (first if first == last else f"{first} .. {last.removeprefix(parent).lstrip('.')}") or "(model)"


class Survey(private.DispatchMode):
    """A dispatch mode, and so it sees a convolution whether a module, a function or TorchScript calls it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.rows: list[Row] = []
        wrapper = f".{private.COMPILED_CHILD}"
        self._names = {id(module): name.replace(wrapper, "") for name, module in model.named_modules()}
        self._rows_by_module: dict[int, int] = {}  # of runs that have fallen back
        self._in_program = False

    def falls_back(self, container: nn.Module, runs: Sequence[Run], reason: str | None) -> None:
        for run in runs if reason else ():
            for part in run.parts:
                inside = (container if part.module is None else part.module).modules()
                self._rows_by_module |= dict.fromkeys(map(id, inside), len(self.rows))
            self.rows.append(self._row(container, run, reason))

    def serves(self, container: nn.Module, runs: Sequence[Run], call: ProgramCall) -> list[Tensor]:
        self._in_program = True
        try:
            self._list(container, runs, call.program, call.reason)
            return call.run()
        finally:
            self._in_program = False

    def _row(self, container: nn.Module, run: Run, reason: str | None) -> Row:
        name = run_name(self._names.get(id(container), ""), run)
        return Row(name, run.description, (), reason, advice_for_run(reason) if reason else "")

    def _list(self, container: nn.Module, runs: Sequence[Run], program: Program, reason: str | None) -> None:
        kernels: list[list[str]] = [[] for _ in runs]
        tuned: list[list[str]] = [[] for _ in runs]
        flops = flops_by_run(program, len(runs))
        cudnn_flops = [0] * len(runs)
        for op in program.ops if program.backend.chip else ():
            recording = program.backend.record(op.forward_schedule, op.input_layouts)
            for decision in recording.decisions:
                if decision.tuned and decision.label >= 0:
                    tuned[decision.label].append(decision.candidate.name)
            for work in (work for work in recording.work if work.label >= 0):
                kernels[work.label].append(work.name)
                if isinstance(work, Call) and work.name.startswith("cudnn"):
                    out, weight = recording.buffers[work.result], work.views[1].layout
                    cudnn_flops[work.label] += 2 * pixels(out.shape) * math.prod(weight.shape)
        for i, run in enumerate(runs):
            row = replace(self._row(container, run, reason), flops=flops[i], cudnn_flops=cudnn_flops[i])
            if reason:
                self.rows.append(replace(row, convolutions=(row.name,) if flops[i] else ()))
            else:
                served_by = tuple(kernels[i] or ["its neighbours' kernels"])
                self.rows.append(replace(row, kernels=served_by, tuned=tuple(dict.fromkeys(tuned[i]))))

    def _callers(self) -> list[nn.Module]:
        """The model's modules that are running, the innermost first. Hooks would tell too, but they stop fusion."""
        frame = inspect.currentframe()
        callers: list[Any] = []
        while frame := frame and frame.f_back:
            if (
                frame.f_code.co_name == private.CALL_IMPLEMENTATION
                and id(module := frame.f_locals.get("self")) in self._names
            ):
                callers.append(module)
        return callers

    def _note(self, flops: int, weight: Tensor) -> None:
        callers = self._callers()
        name = (self._names[id(callers[0])] if callers else "") or "(model)"
        index = self._rows_by_module.get(id(callers[0])) if callers else None
        if index is None:
            index = len(self.rows)
            self.rows.append(Row(name, "conv", (), *why_outside(callers, weight)))
        row = self.rows[index]
        self.rows[index] = replace(row, convolutions=(*row.convolutions, name), flops=row.flops + flops)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        if name in CONVOLUTIONS and not self._in_program:
            self._note(convolution_flops(name, args, out), args[1])
        return out
