"""Decides, on every call, what serves each run of a container: kernels or its stock children."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function_unary

from .. import private
from ..kernels.backend import Precision
from ..kernels.runtime.gpu import chip_of, is_gpu, why_no_kernels
from ..mode import current_mode, refuse
from ..ops import library
from ..ops.cache import facts_of
from ..ops.program import Program, Signature
from ..private import children_of
from .chain import Chain
from .known import BLOCK, known
from .lockstep import attached, hold_gradients
from .memo import Stage
from .obstacles import being_traced, why_not_input, why_not_tensors, why_promoted
from .reader import Children, Reader
from .runs import Part, Run, block_run, find_runs
from .taps import TappedRun

Format = torch.memory_format | None


class ProgramCall(NamedTuple):
    """A program that is about to run."""

    program: Program
    tensors: Sequence[Tensor]  # by slot
    reason: str | None  # why it runs on the reference primitives, if it does
    run: Callable[[], list[Tensor]]


class Observer(Protocol):
    """How `explain` and `tune` follow a call. It may hold one dispatch mode open, which is no reason to fall back."""

    def falls_back(self, container: nn.Module, runs: Sequence[Run], reason: str | None) -> None: ...

    def serves(self, container: nn.Module, runs: Sequence[Run], call: ProgramCall) -> list[Tensor]:
        """Makes the call."""


observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


@contextlib.contextmanager
def observed_by(follower: Observer) -> Iterator[None]:
    token = observer.set(follower)
    try:
        yield
    finally:
        observer.reset(token)


def call_stock(run: Run, x: Any, stock: Callable[[Any], Any] | None) -> Any:
    for part in run.parts:
        if part.role == BLOCK:
            forward = stock or getattr(part.module, "stock_forward", part.module)
            x = forward(x)
        elif not part.inner:
            x = part.module(x)
    return x


def on_gpu(x: Any) -> bool:
    return isinstance(x, Tensor) and is_gpu(x.device)


class ContainerCall:
    """One call of a container. `stock` stands in for its children if it is a dense block."""

    def __init__(self, container: nn.Module, stock: Callable[[Any], Any] | None = None) -> None:
        self.container = container
        self.stock = stock
        self.observer = None if is_dynamo_compiling() else observer.get()
        #: The output of each tapped run so far, by its map's name.
        self.maps: dict[str, Any] = {}
        #: The names of those that came out of a chain. Later layers may have read another tensor.
        self.side_maps: list[str] = []

    def warns(self, x: Any) -> bool:
        """Of a fallback. `explain` tells of it in its own way."""
        return self.observer is None and on_gpu(x)

    def _refuse(self, runs: Sequence[Run], reason: str | None, x: Any) -> None:
        if reason:
            name = runs[0].parts[0].name or type(self.container).__name__
            refuse(f"{name} ({runs[0].description})", reason, self.warns(x))

    def fall_back(self, runs: Sequence[Run], reason: str | None, x: Any) -> Any:
        self._refuse(runs, reason, x)
        if self.observer is not None:
            self.observer.falls_back(self.container, runs, reason)
        for run in runs:
            x = call_stock(run, x, self.stock)
            if isinstance(run, TappedRun):
                self.maps[run.map_name] = x
        return x

    def stage(self, stage: Stage, children: Children, x: Any, pending_format: Format = None) -> tuple[Any, Format]:
        """The output, and the memory format to which it has yet to be converted. `pending_format` is the input's.

        `children` is what `stage.children` would give.
        """
        reading = stage.reading(children)
        hold = hold_gradients(children) if reading.synchronizes else None
        index = 0
        last_done = None
        while index < len(reading.segments):
            segment = reading.segments[index]
            tensors, signature = segment.fetch() if isinstance(segment, Chain) else ([], None)
            changed_meanwhile = index >= reading.first_late and not reading.holds_at(index, stage.children)
            lost_a_tensor = signature is None and type(None) in map(type, tensors)  # as when a bias is set to None
            if changed_meanwhile or lost_a_tensor:
                reading = stage.reread(last_done)
                index = 0
                continue
            if isinstance(segment, Run):
                x = self.fall_back([segment], segment.reason, formatted(x, pending_format))
                pending_format = None
            else:
                reason = why_not_input(x, segment.spatial_dims, int(self.observer is not None))
                if reason or (x.size(0) == 0 and not segment.synchronized):
                    x = self.fall_back(segment.runs, reason, formatted(x, pending_format))
                    pending_format = None
                elif type(x) is not Tensor and not is_dynamo_compiling():
                    x, *maps = self._through_subclass(formatted(x, pending_format), segment)
                    self.maps.update(zip(segment.map_names, maps, strict=True))
                    pending_format = None
                else:
                    x, pending_format = self._chain(segment, tensors, signature, x, pending_format)
            index += 1
            last_done = segment
        return attached(x, hold), pending_format

    def _through_subclass(self, x: Tensor, chain: Chain) -> Any:
        """The subclass wraps our output and maps as it would an operator's results."""
        if has_torch_function_unary(x):
            return handle_torch_function(self._through_subclass, (x,), x, chain)
        tensors, signature = chain.fetch()
        out, pending_format = self._chain(chain, tensors, signature, x, None)
        return formatted(out, pending_format), *map(self.maps.__getitem__, chain.map_names)

    def _chain(
        self, chain: Chain, tensors: list[Tensor], signature: Signature | None, x: Tensor, pending_format: Format
    ) -> tuple[Tensor, Format]:
        device = x.device
        precision = Precision.of(x)
        compiling = is_dynamo_compiling()
        reason = None if signature else why_not_tensors(chain, tensors)
        if chain.has_frozen_norms:
            reason = reason or why_promoted(tensors, x, precision)
        no_kernels = why_no_kernels(device, precision.dtype)
        if reason or (no_kernels and (compiling or chain.synchronized or not chain.recomputes)):
            return self.fall_back(chain.runs, reason or no_kernels, formatted(x, pending_format)), None
        if compiling:
            outputs = library.run_chain(chain.steps, x, tensors, chain.momenta(), precision)
            chain.count_batch()
            for name, image in zip(chain.map_names, outputs, strict=False):
                self.maps[name] = image
            return outputs[-1], None

        chip = None
        on_reference = None
        if no_kernels:
            on_reference = f"{no_kernels}, so the shared buffer runs on PyTorch's operators"
            self._refuse(chain.runs, on_reference, x)
        elif not chain.synchronized or x.size(0) > 0:  # a rank without a batch has only its collectives to do
            chip = chip_of(device)
        signature = signature or chain.signature_cache.compute(tensors)
        program = chain.programs.find(signature, facts_of(x), precision, chip, torch.is_grad_enabled())
        if reason := program.why_unprepared():
            return self.fall_back(chain.runs, reason, formatted(x, pending_format)), None
        momenta = chain.momenta()
        if self.observer is None:
            outputs = program(x, tensors, momenta)
        else:
            call = ProgramCall(program, tensors, on_reference, lambda: program(x, tensors, momenta))
            outputs = self.observer.serves(self.container, chain.runs, call)
        chain.count_batch()
        if chain.map_names:
            self.side_maps += chain.map_names
            for name, image, stock_format in zip(chain.map_names, outputs, program.output_formats, strict=False):
                self.maps[name] = formatted(image, pending_format or stock_format)
        return outputs[-1], pending_format or program.output_formats[-1]


def formatted(x: Any, pending_format: Format) -> Any:
    return x if pending_format is None else x.contiguous(memory_format=pending_format)


def bypassed(x: Any) -> bool:
    """Whether a container is to call its children as stock does, without looking for runs."""
    if current_mode() == "off":
        return True
    if private.WHY_UNSUPPORTED:
        refuse("anything", private.WHY_UNSUPPORTED, on_gpu(x))
        return True
    return being_traced(x)


def find_any(children: Children, reader: Reader) -> list[Run]:
    return find_runs(children, False, reader)


def run_sequence(container: Any, x: Any) -> Any:
    def find(remaining: Children, reader: Reader) -> list[Run]:
        return find_runs(remaining, known(type(container)).kind == "single_run", reader)

    stage = Stage(container, "", partial(children_of, container), find)
    out, pending_format = ContainerCall(container).stage(stage, children_of(container), x)
    return formatted(out, pending_format)


def run_block(block: Any, x: Any, concatenates: bool) -> Any:
    def find(layers: Children, reader: Reader) -> list[Run]:
        # The part leaves the block out, or the memo would keep its own container alive.
        return [block_run(Part(BLOCK, "", None), layers, concatenates, reader)]

    stage = Stage(block, "", partial(children_of, block), find)
    out, pending_format = ContainerCall(block, block.stock_forward).stage(stage, children_of(block), x)
    return formatted(out, pending_format)
