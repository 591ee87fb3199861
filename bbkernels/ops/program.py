"""A chain of steps on one kind of input: its ops, and the update of its running statistics."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import private
from ..kernels.backend import Backend, Executable
from ..kernels.operands import RunningStatistics, pixels
from ..kernels.primitives import Primitives
from ..kernels.runtime.recording import Layout
from .op import Op
from .outline import Outline, packs
from .shapes import Described, ShapePropagator, Value, channels_last_format, stock_dtypes, stock_format, stock_formats
from .steps import Norm, Step, cut, running_slots

MOST_PROGRAMS = 128


@dataclass(frozen=True)
class Signature:
    """Steps and their tensors. Equal signatures are mostly one object, which makes them quick to look up."""

    steps: tuple[Step, ...]
    tensors: tuple[tuple[int, Described], ...]  # by slot

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.steps, self.tensors))

    def __hash__(self) -> int:
        return self._hash


signature_of = functools.lru_cache(MOST_PROGRAMS)(Signature)


class SignatureCache:
    """Finds the signature of a list of tensors: at once, if they are described as the last ones were."""

    def __init__(self, steps: tuple[Step, ...], slots: Sequence[int], wanted: Sequence[bool] | None = None) -> None:
        self._steps = steps
        self._slots = slots
        self._wanted = wanted
        self._last: dict[int, tuple[Any, Signature]] = {}

    def describe(self, tensors: Sequence[Tensor]) -> tuple[tuple[int, Described], ...]:
        described = list(map(Described.of, tensors))
        for position, wanted in enumerate(self._wanted or ()):
            described[position] = described[position]._replace(requires_grad=wanted)
        return tuple(zip(self._slots, described, strict=False))

    def remembered(self, tensors: Sequence[Tensor]) -> Signature | None:
        last = self._last.get(len(tensors))
        if last is None:
            return None
        guards, signature = last
        return signature if guards.check(*tensors) else None

    def compute(self, tensors: Sequence[Tensor]) -> Signature:
        """The signature, which `remembered` gives from now on."""
        signature = signature_of(self._steps, self.describe(tensors))
        guards = private.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._last[len(tensors)] = (guards, signature)
        return signature


def as_numbers(momenta: Iterable[Any]) -> list[float]:
    """A BN's momentum may be a tensor, or None for the cumulative average."""
    return [-1.0 if momentum is None else float(momentum) for momentum in momenta]


class Program:
    """Building one raises what stock PyTorch would, before anything has run or changed."""

    def __init__(self, signature: Signature, x: Described, backend: Backend, grad: bool) -> None:
        steps = signature.steps
        tensors = dict(signature.tensors)
        for tensor in tensors.values():
            if tensor.device != x.device:
                raise RuntimeError(
                    f"The input is on {x.device} but a weight is on {tensor.device}; move one with .to()"
                )
        if 0 in x.layout.shape[1:]:
            raise RuntimeError(f"Expected an image with channels and pixels, but got input{list(x.layout.shape)}")
        self.backend = backend
        layouts = {slot: tensor.layout for slot, tensor in tensors.items()}
        autocast = backend.precision.dtype if backend.precision.autocast else None
        propagator = ShapePropagator(layouts, autocast)
        wanted = frozenset(slot for slot, tensor in tensors.items() if grad and tensor.requires_grad)
        value = Value(x.layout.shape, x.layout.dtype)
        flows = grad and x.requires_grad
        self.output_formats = stock_formats(steps, x.layout, layouts)
        # An image that is packed first is read in either format.
        as_it_is = packs(steps[0], layouts)
        self.input_format = stock_format((), x.layout, {}) if as_it_is else channels_last_format(value.shape)
        layout = x.layout.contiguous if self.input_format == torch.contiguous_format else value.layout
        self.ops: list[Op] = []
        pieces = cut(steps) if wanted or flows else [list(steps)]
        for piece in pieces:
            outline = Outline(piece, value, propagator, wanted, flows)
            self.ops.append(Op(outline, layout, backend))
            value = outline.values[-1]
            layout = value.layout
            flows = outline.saving
        self._output_dtypes = None
        if any(norm.frozen for norm in propagator.norm_inputs):
            dtypes = {slot: layout.dtype for slot, layout in layouts.items()}
            self._output_dtypes = stock_dtypes(steps, x.layout.dtype, dtypes, autocast)
        self.tracked = [norm for op in self.ops for norm in op.outline.norm_inputs if norm.counter is not None]
        self._updates: dict[tuple[Any, ...], Executable] = {}
        self._running_slots = running_slots(*steps)
        self._prepared = False

    def why_unprepared(self) -> str | None:
        """Compiles and loads the forward kernels before any runs. Says why that, or a backward pass, failed."""
        if not self._prepared:
            with self.backend.current():
                self._prepared = not any(op.prepared_forward.failure for op in self.ops)
        for op in self.ops:
            if op.failure:
                return op.failure
        return None

    def __call__(self, x: Tensor, tensors: Sequence[Tensor], momenta: Sequence[Any]) -> list[Tensor]:
        """The outputs, channels-last whatever `output_formats` says."""
        if self.input_format is not None:  # otherwise the op converts it
            x = x.contiguous(memory_format=self.input_format)
        maps = []
        affines = []
        with self.backend.current():
            for op in self.ops:
                *tapped, x, table = op(x, tensors)
                maps += tapped
                affines.append(table)
            if self.tracked:
                self.update(affines, list(map(tensors.__getitem__, self._running_slots)), momenta)
        return [*maps, x] if self._output_dtypes is None else list(map(Tensor.to, [*maps, x], self._output_dtypes))

    def update(self, affines: Sequence[Tensor], running: Sequence[Tensor], momenta: Sequence[Any]) -> None:
        """`running` is each tracked norm's mean, variance and counter."""
        count = len(self.tracked)
        # Momenta reach the kernel in memory, so that a new value needs no new recording. Mostly there is only one.
        distinct = list(dict.fromkeys(momenta))
        which = tuple(map(distinct.index, momenta)) if len(distinct) > 1 else (0,) * count
        in_memory = [affines[0].new_full((1,), number) for number in as_numbers(distinct)]
        # A norm that the chain uses twice is updated twice, in order.
        shared = count > 1 and len(set(map(id, running[2::3]))) < count
        spans = itertools.pairwise(range(count + 1)) if shared else [(0, count)]
        for start, end in spans:
            inputs = [*affines, *running[3 * start : 3 * end], *in_memory]
            key = (start, end, which)
            executable = self._updates.get(key)
            if executable is None:
                schedule = functools.partial(self.update_schedule, self.tracked[start:end], which[start:end])
                layouts = [Layout.of(tensor) for tensor in inputs]
                executable = self.backend.prepare_or_substitute(schedule, layouts, "running statistics")
                self._updates[key] = executable
                self.ops[-1].failure = self.ops[-1].failure or executable.failure
            executable(inputs)

    def update_schedule(
        self, norms: list[Norm], which: Sequence[int], primitives: Primitives, inputs: Sequence[Tensor]
    ) -> dict[Any, Tensor]:
        """The inputs are each op's affines, each norm's running statistics, and the momenta that `which` picks from."""
        running = iter(inputs[len(self.ops) :])
        momenta = inputs[len(self.ops) + 3 * len(norms) :]
        momentum_of = {norm: momenta[index] for norm, index in zip(norms, which, strict=True)}
        for op, affines in zip(self.ops, inputs, strict=False):
            for norm in filter(momentum_of.__contains__, op.outline.norm_inputs):
                statistics = RunningStatistics(next(running), next(running), next(running), momentum_of[norm])
                count = (
                    op.outline.synchronization(affines, norm).total
                    if norm.ranks
                    else pixels(op.outline.norm_inputs[norm].shape)
                )
                primitives.update_running(statistics, op.outline.affine(affines, norm), count)
        return {}


program_for = functools.lru_cache(MOST_PROGRAMS)(Program)
