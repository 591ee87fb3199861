"""Replays a recording on real tensors, allocating each buffer as late and as briefly as it can."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..chip import Chip
from ..sizes import ceil_div
from . import tally
from .gpu import gpu_of
from .launchers import launcher_for
from .recording import ALIGNMENT, Call, Launch, Layout, Recording, View

ARENA_ALIGNMENT = 1024
Lifetime = tuple[int, int]
Allocate = Callable[[Layout, torch.device], Tensor]
#: Does some work on a call's buffers, by their numbers.
Run = Callable[[list[Any], Allocate], None]


def lifetimes(recording: Recording) -> dict[int, Lifetime]:
    """The first and last item of work that needs each buffer. The caller's outlive them all."""
    found: dict[int, Lifetime] = {}
    for time, work in enumerate(recording.work):
        made = [work.result] if isinstance(work, Call) else []
        for buffer in [view.buffer for view in work.views] + made:
            found[buffer] = (found.get(buffer, (time,))[0], time)
    end = len(recording.work)
    found |= {buffer: (found.get(buffer, (0,))[0], end) for buffer in recording.outputs.values()}
    return found | dict.fromkeys(range(len(recording.inputs)), (-1, end))


def pack_arena(sizes: dict[int, int], lives: dict[int, Lifetime]) -> tuple[dict[int, int], int]:
    """Byte offsets at which buffers that are alive together never overlap, and the total size."""
    offsets: dict[int, int] = {}
    for buffer in sorted(sizes, key=lambda buffer: -sizes[buffer]):
        first, last = lives[buffer]
        rivals = [other for other in offsets if lives[other][0] <= last and first <= lives[other][1]]
        offset = 0
        for other in sorted(rivals, key=offsets.__getitem__):
            if offset + sizes[buffer] <= offsets[other]:
                break
            offset = max(offset, ceil_div(offsets[other] + sizes[other], ARENA_ALIGNMENT) * ARENA_ALIGNMENT)
        offsets[buffer] = offset
    return offsets, max((offsets[buffer] + sizes[buffer] for buffer in offsets), default=0)


@dataclass(frozen=True)
class Vectors:
    """Buffers that are cut from one allocation, as a backward pass's many small gradients are."""

    buffers: list[int]
    sizes: list[int]
    whole: Layout


@dataclass(frozen=True)
class Stage:
    """Launches that follow one another, or one PyTorch call."""

    allocate: list[tuple[int, Layout]]
    vectors: Vectors | None
    run: Run
    release: list[int]


class Plan:
    failure: str | None = None

    def __init__(self, recording: Recording, chip: Chip, device: torch.device, separate_outputs: bool = False) -> None:
        self._separate_outputs = separate_outputs
        self.device, self.names = device, tuple(recording.outputs)
        self.outputs = list(recording.outputs.values())
        self._kernels = tuple(work.name for work in recording.work)
        self._chip, self._layouts = chip, recording.buffers
        self._unfilled = [None] * (len(recording.buffers) - len(recording.inputs))
        self._stages: list[Stage] = []
        lives, start = lifetimes(recording), 0
        for is_call, group in itertools.groupby(recording.work, lambda work: isinstance(work, Call)):
            for work in ([one] for one in group) if is_call else [list(group)]:
                self._stages.append(self._stage(work, range(start, start + len(work)), lives))
                start += len(work)

    def _stage(self, work: list[Any], times: range, lives: dict[int, Lifetime]) -> Stage:
        born = {buffer for buffer, (first, _) in lives.items() if first in times}
        dying = {buffer for buffer, (_, last) in lives.items() if last in times}
        if isinstance(work[0], Call):
            born.remove(work[0].result)
            run, private = self._calling(work[0]), set()
        else:
            private = born & dying
            run = self._launching(work, private, lives)
        layouts = {buffer: self._layouts[buffer] for buffer in sorted(born - private)}
        vectors = None if self._separate_outputs else self._vectors(layouts)
        allocate = [pair for pair in layouts.items() if not vectors or pair[0] not in vectors.buffers]
        return Stage(allocate, vectors, run, list(dying - private))

    def _vectors(self, layouts: dict[int, Layout]) -> Vectors | None:
        sizes = {
            buffer: layout.shape[0]
            for buffer, layout in layouts.items()
            if buffer in self.outputs and layout.dtype == torch.float32 and len(layout.shape) == 1
            and layout.shape[0] * 4 % ALIGNMENT == 0
        }  # fmt: skip
        whole = Layout((sum(sizes.values()),), (1,), torch.float32)
        return Vectors(list(sizes), list(sizes.values()), whole) if len(sizes) > 1 else None

    def _calling(self, call: Call) -> Run:
        layout, gpu = self._layouts[call.result], gpu_of(self.device)
        function = gpu.caller(call.function) if gpu else call.function
        views = [
            (position, view, view.layout == self._layouts[view.buffer])
            for position, view in enumerate(call.arguments)
            if isinstance(view, View)
        ]

        def run(buffers: list[Any], allocate: Allocate) -> None:
            arguments = list(call.arguments)
            for position, view, is_whole in views:
                buffer = buffers[view.buffer]
                arguments[position] = buffer if is_whole else view.within(buffer, view.byte_offset)
            result = function(*arguments)
            if (result.stride(), result.dtype) != (layout.strides, layout.dtype):
                result = allocate(layout, result.device).copy_(result)
            buffers[call.result] = result

        return run

    def _launching(self, launches: list[Launch], private: set[int], lives: dict[int, Lifetime]) -> Run:
        sizes = {buffer: self._layouts[buffer].span * self._layouts[buffer].dtype.itemsize for buffer in private}
        offsets, total = pack_arena(sizes, lives)
        shared = sorted({view.buffer for launch in launches for view in launch.views} - private)
        positions = {buffer: position for position, buffer in enumerate(shared)}

        def place(view: View) -> tuple[int, int]:
            return positions.get(view.buffer, len(shared)), offsets.get(view.buffer, 0) + view.byte_offset

        launcher = launcher_for(launches, place, self._chip, self.device)
        if not private:
            return lambda buffers, _: launcher(list(map(buffers.__getitem__, shared)))
        arena, device = Layout((ceil_div(total, 8),), (1,), torch.int64), self.device
        return lambda buffers, allocate: launcher([*map(buffers.__getitem__, shared), allocate(arena, device)])

    def __call__(self, inputs: Sequence[Tensor], allocate: Allocate | None = None) -> list[Tensor]:
        """Run on inputs of the recorded layouts. The result follows `names`."""
        allocate = allocate or Layout.empty
        buffers: list[Any] = [*inputs, *self._unfilled]
        for stage in self._stages:
            for buffer, layout in stage.allocate:
                buffers[buffer] = allocate(layout, self.device)
            if vectors := stage.vectors:
                pieces = allocate(vectors.whole, self.device).unsafe_split_with_sizes(vectors.sizes)
                for buffer, piece in zip(vectors.buffers, pieces, strict=True):
                    buffers[buffer] = piece
            stage.run(buffers, allocate)
            for buffer in stage.release:
                buffers[buffer] = None
        tally.note(self._kernels)
        return [buffers[buffer] for buffer in self.outputs]
