"""A chain of steps on one kind of input: its ops, and the update of its running statistics."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..kernels.backend import Backend, Executable
from ..kernels.primitives import Primitives, RunningStatistics, pixels, reads_image
from ..kernels.recording import Layout
from .op import Op
from .outline import Outline
from .shapes import Described, Follower, Value, looks_channels_last
from .steps import Average, Conv, MaxPool, Norm, Step

MOST_PROGRAMS = 128


@dataclass(frozen=True, eq=False)
class Signature:
    """Steps and their tensors. Equal signatures are one object, which makes them quick to look up."""

    steps: tuple[Step, ...]
    tensors: tuple[Described, ...]


signature_of = functools.lru_cache(MOST_PROGRAMS)(Signature)


def cut(steps: Sequence[Step]) -> list[list[Step]]:
    """Split between each pool and the convolution after it, where the image is small and is saved
    anyway. Each piece frees what it saved, and hands over its gradients, as soon as it is done."""
    pieces = [[steps[0]]]
    for last, step in itertools.pairwise(steps):
        pools = isinstance(last, MaxPool) or (isinstance(last, Average) and last.size != 1)
        if pools and isinstance(step, Conv):
            pieces.append([])
        pieces[-1].append(step)
    return pieces


class Program:
    """Building one raises what stock PyTorch would, before anything has run or changed."""

    def __init__(self, signature: Signature, x: Described, backend: Backend, autocast: bool, grad: bool) -> None:
        steps, tensors = signature.steps, signature.tensors
        for tensor in tensors:
            if tensor.device != x.device:
                raise RuntimeError(f"The input is on {x.device} but a weight is on {tensor.device}; move one with .to()")
        if 0 in x.layout.shape[1:]:
            raise RuntimeError(f"Expected an image with channels and pixels, but got input{list(x.layout.shape)}")
        self.backend, self._layouts = backend, [tensor.layout for tensor in tensors]
        follower = Follower(tensors, backend.dtype if autocast else None)
        wanted = frozenset(slot for slot, tensor in enumerate(tensors) if grad and tensor.requires_grad)
        value, flows = Value(x.layout.shape, x.layout.dtype, looks_channels_last(x.layout)), grad and x.requires_grad
        first = steps[0]
        packs = isinstance(first, Conv) and not first.norm and not first.relu
        packs = packs and reads_image(self._layouts[first.weight].shape, first.stride)  # type: ignore[union-attr]
        self.input_format = torch.contiguous_format if packs and not value.channels_last else torch.channels_last
        layout = Layout.of(torch.empty(value.shape, dtype=value.dtype, device="meta", memory_format=self.input_format))
        self.ops: list[Op] = []
        for piece in cut(steps) if wanted or flows else [list(steps)]:
            outline = Outline(piece, value, follower, self._layouts, wanted, flows)
            self.ops.append(Op(outline, layout, backend))
            value, layout, flows = outline.values[-1], outline.values[-1].layout, outline.saving
        self.output_format = torch.channels_last if value.channels_last else torch.contiguous_format
        self.tracked = [norm for op in self.ops for norm in op.outline.norm_inputs if norm.counter is not None]
        self._updates: dict[tuple[int, int], Executable] = {}
        self._running_slots: list[Any] = [slot for n in self.tracked for slot in (n.mean, n.variance, n.counter)]

    def __call__(self, x: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        """The output, channels-last whatever `output_format` says."""
        x, affines = x.contiguous(memory_format=self.input_format), []
        for op in self.ops:
            x, table = op(x, tensors)[:2]
            affines.append(table)
        if self.tracked:
            self.update(affines, self.running(tensors))
        return x

    def running(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Each tracked norm's mean, variance and counter."""
        return list(map(tensors.__getitem__, self._running_slots))

    def update(self, affines: Sequence[Tensor], running: Sequence[Tensor]) -> None:
        count = len(self.tracked)
        # A norm that the chain uses twice is updated twice, in order.
        shared = len(set(map(id, running[2::3]))) < count
        for span in itertools.pairwise(range(count + 1)) if shared else [(0, count)]:
            inputs = [*affines, *running[3 * span[0] : 3 * span[1]]]
            if span not in self._updates:
                schedule = functools.partial(self.update_schedule, self.tracked[slice(*span)])
                self._updates[span] = self.backend.prepare(schedule, [Layout.of(tensor) for tensor in inputs])
            self._updates[span](inputs)

    def update_schedule(self, norms: list[Norm], primitives: Primitives, inputs: Sequence[Tensor]) -> dict[Any, Tensor]:
        running = iter(inputs[len(self.ops) :])
        for op, affines in zip(self.ops, inputs, strict=False):
            for norm in filter(op.outline.norm_inputs.__contains__, norms):
                statistics = RunningStatistics(next(running), next(running), next(running), norm.momentum)
                primitives.update_running(statistics, op.outline.affine(affines, norm), pixels(op.outline.norm_inputs[norm].shape))
        return {}


program_for = functools.lru_cache(MOST_PROGRAMS)(Program)
