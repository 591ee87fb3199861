"""`bbkernels.tune`."""

import math
import time
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from .. import private
from ..kernels import collectives, tuning_file
from ..kernels.chip import interpreting
from ..kernels.runtime.gpu import Gpu, gpu_of
from ..mode import current_mode, fusion
from ..nn.explanation import as_observed, unwrapped
from ..nn.restoring import state_restored
from ..ops.cache import forget_programs
from ..ops.op import Op
from .report import TuningReport
from .step import Step, tensors_in

BAR = "Tuning {bar:20} {n:.0f} of {total:.0f} s  {desc}"


def tune(
    model: nn.Module, /, *inputs: Any, seconds: float = 60, retune: bool = False, progress: bool = True, **keywords: Any
) -> TuningReport:
    """Time the candidate kernels for `model(*inputs, **keywords)` on its GPU, and keep the fastest from now on.

    Call it as you call the model: in the same mode, and under the same autocast. Where gradients are on, the backward
    pass is tuned too. The choices go into the cache folder, for this and later processes. The model, its gradients, the
    inputs and the random generators are left as they were.

    Args:
        model: a module with fused layers. A parallel one is called without its wrapper, and so is one that is
            compiled, unless by our backend. Its hooks do run.
        *inputs: its positional arguments. Their sizes and types matter, and their values do not.
        seconds: when to stop. Timing the whole model, and a compilation that is under way, are always finished.
        retune: also time the classes of problem that are tuned already.
        progress: show a progress bar.
        **keywords: the model's keyword arguments.

    Returns:
        A `TuningReport`, which prints as text.
    """
    start = time.monotonic()
    if not isinstance(model, nn.Module):
        raise TypeError(f"tune takes an nn.Module, but got a {type(model).__name__}")
    if not 0 < seconds < math.inf:
        raise ValueError(f"tune needs a positive number of seconds, but got {seconds}")
    if private.WHY_UNSUPPORTED or current_mode() == "off":
        raise RuntimeError(f"There is nothing to tune: {private.WHY_UNSUPPORTED or 'fusion is off'}")
    called, stance = as_observed(model)
    model, given = unwrapped(model), tensors_in((inputs, keywords))
    gpu = _gpu_for([*given, *model.parameters()])
    tuning_file.save(gpu.name, {})  # a folder that cannot be written is better found now

    forget_programs()  # they may be older than choices that another process has saved
    try:
        with state_restored(model, given), torch.compiler.set_stance(stance):
            step = Step(called, inputs, keywords)
            if any(map(is_lazy, [*model.parameters(), *model.buffers()])):
                with fusion("off"):
                    step()  # lazy modules are fused from their second call on
            return _tune(step, gpu, start, seconds, retune, progress)
    finally:
        forget_programs()


def _gpu_for(tensors: list[torch.Tensor]) -> Gpu:
    gpu = next(filter(None, (gpu_of(tensor.device) for tensor in tensors)), None)
    if gpu is None or interpreting():
        found = "TRITON_INTERPRET is set" if gpu else "neither the model nor its inputs are on one"
        raise RuntimeError(f"tune needs an NVIDIA GPU to time the kernels on, but {found}")
    return gpu


def _ops(step: Step, gpu: Gpu) -> dict[Op, list[torch.Tensor]]:
    collected = step.collect_ops()
    ops = {op: weights for op, weights in collected.ops.items() if op.backend.chip and gpu_of(op.backend.device) is gpu}
    if not ops:
        reason = collected.reasons[0] if collected.reasons else "it has no fused layers; see bbkernels.accelerate"
        raise RuntimeError(f"There is nothing to tune in this model: {reason}")
    return ops


def _eager_milliseconds(step: Step, gpu: Gpu) -> float | None:
    try:
        with fusion("off"), torch.compiler.set_stance("force_eager"):
            return step.milliseconds(gpu)
    except torch.OutOfMemoryError:  # it needs several times our memory
        return None


def _tune(step: Step, gpu: Gpu, start: float, seconds: float, retune: bool, progress: bool) -> TuningReport:
    from tqdm import tqdm  # noqa: PLC0415 - only those who tune need wait for it

    from .search import Search  # noqa: PLC0415 - the package must import without Triton

    with tqdm(
        total=seconds, desc="compiling and timing the model", bar_format=BAR, disable=not progress, leave=False
    ) as bar:

        def show(activity: str) -> None:
            bar.n = min(seconds, time.monotonic() - start)
            bar.set_description_str(activity)

        ops = _ops(step, gpu)
        eager = _eager_milliseconds(step, gpu)
        # Measuring again at the end takes about as long as these two lines: it times the model, and records its ops.
        mark = time.monotonic()
        before = step.milliseconds(gpu)
        search = Search(gpu, ops, done=() if retune else tuning_file.user_choices(gpu.name))
        with collectives.alone():
            search.run(start + seconds - (time.monotonic() - mark), show)

        show("timing the model again")
        forget_programs()
        after = step.milliseconds(gpu)
    classes = {contest.problem_class for contest in search.contests()}
    return TuningReport(
        gpu=gpu.name,
        path=tuning_file.user_file(gpu.name),
        before_ms=before,
        after_ms=after,
        eager_ms=eager,
        changes=tuple(search.changes),
        skipped=tuple(search.skipped),
        tuned=len(classes & search.done),
        left=len(classes - search.done),
    )
