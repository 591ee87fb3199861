"""Shows what serves each run of a model, and every convolution that no fused run covers."""

import textwrap
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from .. import private
from ..mode import current_mode, fusion
from . import dispatch
from .restoring import state_restored
from .survey import Row, Survey

WIDTH = 120


@dataclass(frozen=True)
class Explanation:
    """What `explain` found. It prints as a table.

    Args:
        rows: one for each run, and for each convolution outside a run, in the order in which they ran.
    """

    rows: tuple[Row, ...]

    @property
    def fused(self) -> bool:
        """Whether every convolution ran in a fused run."""
        return any(row.kernels for row in self.rows) and not any(row.reason and row.convolutions for row in self.rows)

    @property
    def share(self) -> float:
        """The fraction of the convolutions' FLOPs that lies in fused runs."""
        return self._of_all(sum(row.flops for row in self.rows if row.kernels), otherwise=float(self.fused))

    @property
    def cudnn_share(self) -> float:
        """The fraction of the convolutions' FLOPs that fused runs give to cuDNN. It is part of `share`."""
        return self._of_all(sum(row.cudnn_flops for row in self.rows), otherwise=0.0)

    def _of_all(self, flops: int, otherwise: float) -> float:
        total = sum(row.flops for row in self.rows)
        return flops / total if total else otherwise

    def _summary(self) -> str:
        if not any(row.kernels for row in self.rows):
            return "Nothing is fused."
        # Never rounded up to all, while a convolution is left.
        share = self.share if self.fused else min(self.share, 0.999)
        return f"{share:.1%} of the convolutions' FLOPs are fused. cuDNN computes {self.cudnn_share:.1%}, within that."

    def __repr__(self) -> str:
        name_width = max(len(name) for name in ["modules", *(row.name for row in self.rows)])
        run_width = max(len(run) for run in ["run", *(row.run for row in self.rows)])
        lines = [f"{'modules':{name_width}}  {'run':{run_width}}  served by"]
        for row in self.rows:
            kernels = ", ".join(f"{name} x{n}" if n > 1 else name for name, n in Counter(row.kernels).items())
            served_by = kernels or f"PyTorch: {row.reason}"
            lines.append(f"{row.name:{name_width}}  {row.run:{run_width}}  {served_by}")
            lines += [f"    tuned: {choice}" for choice in row.tuned]
            if not row.reason:
                continue
            notes = [f"to fuse it: {row.advice}"]
            if row.convolutions not in ((), (row.name,)):
                notes.insert(0, f"convolutions: {', '.join(row.convolutions)}")
            for note in notes:
                lines.append(textwrap.fill(note, WIDTH, initial_indent="    ", subsequent_indent="      "))
        return "\n".join([*lines, self._summary()]) if self.rows else self._summary()


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside what torch.compile, DataParallel and DDP return."""
    parallel = nn.DataParallel | nn.parallel.DistributedDataParallel
    while hasattr(model, private.COMPILED_CHILD) or isinstance(model, parallel):
        (model,) = model.children()
    return model


def uses_our_backend(module: nn.Module) -> bool:
    # By name, since importing the backend takes as long as importing the compiler.
    return getattr(private.compiler_of(module), "__module__", None) == "bbkernels.graph.backend"


def as_observed(model: nn.Module) -> tuple[nn.Module, Literal["default", "force_eager"]]:
    """What to call for an observer to follow, and the compiler's stance. Only our backend's graphs can be followed."""
    inner = unwrapped(model)
    while model is not inner:
        if hasattr(model, private.COMPILED_CHILD) and uses_our_backend(model):
            return private.compiled_like(model, inner), "default"
        (model,) = model.children()
    return inner, "default" if any(map(uses_our_backend, inner.modules())) else "force_eager"


def graph_survey(model: nn.Module) -> Survey:
    from ..graph.observed import GraphSurvey  # noqa: PLC0415 - it imports the compiler, which takes seconds

    return GraphSurvey(model)


def explain(model: nn.Module, /, *inputs: Any, **keywords: Any) -> Explanation:
    """Call `model(*inputs, **keywords)`, and list its fused runs and every convolution outside them.

    A model that is compiled with `backend="bbkernels"` is followed through its graphs. Any other compiled model is
    called uncompiled, and a parallel one without its wrapper. The model, the inputs and the random generators are put
    back as they were.

    Args:
        model: the module to call. Its hooks do run.
        *inputs: its positional arguments.
        **keywords: its keyword arguments.

    Returns:
        An `Explanation`, which prints as a table.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"explain takes an nn.Module, but got a {type(model).__name__}")
    if private.WHY_UNSUPPORTED or current_mode() == "off":
        reason = private.WHY_UNSUPPORTED or "fusion is off"
        return Explanation((Row("(model)", type(model).__name__, (), reason),))
    called, stance = as_observed(model)
    model = unwrapped(model)

    def survey_a_call() -> Survey:
        survey = Survey(model) if stance == "force_eager" else graph_survey(model)
        with dispatch.observed_by(survey), survey:
            called(*inputs, **keywords)
        return survey

    with state_restored(model, [*inputs, *keywords.values()]), fusion("auto"), torch.compiler.set_stance(stance):
        if any(map(is_lazy, [*model.parameters(), *model.buffers()])):
            survey_a_call()  # lazy modules fall back on their first call only
        return Explanation(tuple(survey_a_call().rows))
