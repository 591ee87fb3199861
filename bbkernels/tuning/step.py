"""A call of the user's model, with its backward pass where gradients are on, and the ops that it runs."""

import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import private
from ..kernels.runtime.gpu import Gpu
from ..nn import dispatch
from ..nn.runs import Run
from ..ops.op import Op

#: A fixed number, so that ranks whose models communicate stay in step.
WARM_UP_CALLS, TIMED_CALLS = 2, 5


def detached(value: Any) -> Any:
    """An input cut off from the caller's graph. It is a leaf only if it was one, as leaves refuse in-place writes."""
    if not isinstance(value, Tensor) or not value.requires_grad:
        return value
    leaf = value.detach().requires_grad_()
    return leaf if value.is_leaf else leaf.clone()


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in private.tree_leaves(tree) if isinstance(leaf, Tensor)]


class OpCollector:
    """An observer that notes each op on kernels, with the tensors that it takes from the model."""

    def __init__(self) -> None:
        self.ops: dict[Op, list[Tensor]] = {}
        self.reasons: list[str] = []

    def falls_back(self, container: nn.Module, runs: Sequence[Run], reason: str | None) -> None:
        self.reasons += [reason] if reason else []

    def serves(self, container: nn.Module, runs: Sequence[Run], call: dispatch.ProgramCall) -> list[Tensor]:
        if call.reason:
            self.reasons.append(call.reason)
        else:
            self.ops |= {op: [call.tensors[slot].detach() for slot in op.outline.slots] for op in call.program.ops}
        return call.run()


class Step:
    def __init__(self, model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self._model = model
        self._arguments = inputs, keywords

    def __call__(self) -> None:
        """`autograd.grad` leaves each `.grad` alone, and wakes neither DDP nor an optimizer's hooks."""
        inputs, keywords = private.tree_map(detached, self._arguments)
        outputs = [out for out in tensors_in(self._model(*inputs, **keywords)) if out.requires_grad]
        sources = [
            tensor for tensor in (*tensors_in((inputs, keywords)), *self._model.parameters()) if tensor.requires_grad
        ]
        if outputs and sources and torch.is_grad_enabled():
            torch.autograd.grad(outputs, sources, [torch.ones_like(out) for out in outputs], allow_unused=True)
        torch.clear_autocast_cache()  # as leaving autocast would

    def collect_ops(self) -> OpCollector:
        collector = OpCollector()
        with dispatch.observed_by(collector):
            self()
        return collector

    def milliseconds(self, gpu: Gpu) -> float:
        for _ in range(WARM_UP_CALLS):
            self()
        return 1e3 * statistics.median(gpu.seconds(self) for _ in range(TIMED_CALLS))
