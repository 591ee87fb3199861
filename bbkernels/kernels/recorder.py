"""What every primitive on kernels needs: recording launches, packing filters and gathering small jobs."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from triton.language import constexpr

from . import jobs, tiles
from .chip import Chip
from .operands import gradient_sink, sink
from .primitives import Filter, GradientSink, Partials, Primitives, Sink
from .runtime.recording import Aligned, Launch, Layout, Recording
from .tiles import Problem, Tiles, ceil_div
from .triton import arguments, finish, layout, norm
from .triton.arguments import FilterLayout

MATH = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


@dataclass
class Recorder(Primitives):
    tf32: bool
    chip: Chip
    recording: Recording
    shrinks: Counter[tuple[str, Problem]]  # how often each kernel's tiles have proved too large for the chip
    math: str = field(init=False)  # of the convolution being recorded
    _filters: dict[str, jobs.Jobs] = field(default_factory=lambda: defaultdict(jobs.Jobs))
    _casts: dict[tuple[int, FilterLayout, str], Tensor] = field(default_factory=dict)  # by weight, layout and math
    _folds: jobs.Jobs = field(default_factory=jobs.Jobs)
    _updates: jobs.Jobs = field(default_factory=jobs.Jobs)
    _weight_sums: arguments.WeightSums | None = None  # waiting to share a launch with a norm's
    _backwards: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.math = MATH[self.dtype]

    def allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self.recording.allocate(Layout(tuple(shape), tuple(strides), dtype))

    def _fitting(self, kernel: Any, problem: Problem, chosen: Tiles) -> Tiles:
        for _ in range(self.shrinks[kernel.__name__, problem]):
            chosen = tiles.smaller(chosen)
        return chosen

    def _launch(
        self,
        kernel: Any,
        grid: tuple[int, int],
        shape: Tiles,
        *values: Any,
        problem: Problem | None = None,
        **constants: Any,
    ) -> None:
        order = arguments.Grid(int(self._backwards), constexpr(self.chip.capability >= 90))
        constants = {name: constants[name] for name in kernel.arg_names[1 + len(values) :]}
        referred = self.recording.refer((order, *values))
        launch = Launch(kernel, referred, grid, constants, shape.warps, shape.stages, self.label, problem)
        self.recording.work.append(launch)

    def _turn(self) -> int:
        self._backwards = not self._backwards
        return int(self._backwards)

    def _stream(self, kernel: Any, grid: tuple[int, int], shape: Tiles, *values: Any, **constants: Any) -> None:
        """Launch a kernel that passes over an image, the other way round from the last such one."""
        self._turn()
        constants |= {"PIXELS": shape.pixels, "CHANNELS": shape.channels, "DEPTH": shape.depth, "MATH": self.math}
        self._launch(kernel, grid, shape, *values, **constants)

    def _call(self, function: Any, shape: tuple[int, ...], dtype: torch.dtype, *values: Any) -> Tensor:
        return self.recording.call(function, self.label, self.image(shape, dtype), *values)

    def finish(self) -> None:
        """Launch the gathered jobs. They read only the recording's inputs, so they can go first."""
        self._finish_sums(None)
        rest, self.recording.work, self.label = self.recording.work, [], -1
        for math, filters in self._filters.items():
            self._launch_filters(filters, math)
        for count, fields in self._folds.batches():
            width = 4096 if self.chip.interpreted else 256
            self._launch(
                norm.fold_running, (ceil_div(max(fields[1]), width), count), Tiles(1, 1), *fields, CHANNELS=width
            )
        for count, fields in self._updates.batches():
            self._launch(norm.update_running, (1, count), Tiles(1, 1, warps=8), *fields, CHANNELS=1024)
        self.recording.work += rest

    def _launch_filters(self, filters: jobs.Jobs, math: str) -> None:
        for count, (weights, outs, *fields) in filters.batches():
            layouts = FilterLayout(*fields)
            chosen = tiles.pack(max(layouts.lines), max(layouts.inner), self.chip)
            most = max(
                ceil_div(a, chosen.pixels) * ceil_div(b, chosen.channels)
                for a, b in zip(layouts.lines, layouts.inner, strict=True)
            )
            grid = (min(most, ceil_div(chosen.waves * self.chip.processors, count)), count)
            self._launch(
                layout.pack_filters,
                grid,
                chosen,
                weights,
                outs,
                layouts,
                LINES=chosen.pixels,
                INNER=chosen.channels,
                MATH=math,
            )

    def cast_filter(self, weight: Tensor, out: Tensor) -> None:
        """A convolution that wants the weight in this layout then reads the copy, so it is packed only once."""
        order, math = jobs.forward_layout(weight), MATH[self.dtype]
        self._filters[math].add(weight, out, *order)
        self._casts[id(weight), order, math] = out

    def _packed(self, weight: Tensor, order: FilterLayout, filters: jobs.Jobs | None = None) -> Tensor:
        if weight.dtype == self.dtype and self.math != "tf32" and jobs.is_packed(order):
            return weight
        if (cast := self._casts.get((id(weight), order, self.math))) is not None:
            return cast
        out = self.table(jobs.size_of(order), dtype=self.dtype)
        (filters or self._filters[self.math]).add(weight, out, *order)
        return out

    def _bias(self, filter: Filter) -> Tensor | None:
        """In the type of the products."""
        if filter.bias is None or filter.bias.dtype == self.dtype:
            return filter.bias
        column = filter.bias.view(-1, 1, 1, 1)
        return self._packed(column, jobs.forward_layout(column))

    def _tables(self, out: Sink | GradientSink, count: int) -> tuple[Any, Any]:
        """The kernel's view of a sink that `count` rows of tiles write, and what they measure."""
        if isinstance(out, GradientSink):
            sums = self.table(count, out.shape[1], 2) if out.sums else None
            return gradient_sink(out, sums), sums
        partials = self._new_partials(out, count)
        return sink(out, partials), partials

    def _new_partials(self, out: Sink, count: int) -> Partials | None:
        return Partials(self.table(count, out.tensor.shape[1], 2), self.table(count)) if out.measure else None

    def _splits(self, count: int, across: int, chosen: Tiles) -> int:
        """How many programs share the pixels, given `across` programs for each of them."""
        return max(1, min(chosen.waves * self.chip.processors // across, ceil_div(count, 2 * chosen.pixels)))

    def _unpack(self, partials: Tensor, order: FilterLayout, out: Tensor) -> None:
        self._finish_sums(None)
        self._weight_sums = arguments.WeightSums(partials, len(partials), Aligned(jobs.size_of(order)), order, out)

    def _finish_sums(self, norm: arguments.NormSums | None) -> None:
        weight, self._weight_sums = self._weight_sums, None
        if norm is None and weight is None:
            return
        channels, size = norm.channels if norm else 0, weight.size if weight else 0
        by_channel = tiles.merge_sums(norm.rows if norm else 0, channels, self.chip)
        by_element = tiles.unpack(weight.rows if weight else 0, size, self.chip)
        first = ceil_div(channels, by_channel.channels)
        self._launch(
            finish.finish, (first + ceil_div(size, by_element.channels), 1), by_element, norm, weight, first,
            NORM_ROWS=by_channel.pixels, CHANNELS=by_channel.channels if norm else 0,
            WEIGHT_ROWS=by_element.pixels, ELEMENTS=by_element.channels if weight else 0,
        )  # fmt: skip
