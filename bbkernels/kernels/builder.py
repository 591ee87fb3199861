"""The buffers, packed weights and launches of one recording. Implementations record through a `Builder`."""

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import filters
from .filters import FilterLayout
from .geometry import ONE_PIXEL
from .jobs import Jobs
from .operands import Activation, Filter, GradientSink, Partials, Sink
from .primitives import Allocator
from .problems import AverageProblem, WeightSums
from .runtime.recording import Launch, Layout, Recording
from .specs import MATH, Problem, describe

if TYPE_CHECKING:
    from .choice import Chooser


class Builder(Allocator):
    def __init__(self, dtype: torch.dtype, recording: Recording, chooser: "Chooser") -> None:
        super().__init__(dtype)
        self.recording = recording
        self.chooser = chooser
        self.chip = chooser.chip
        #: The run being served, for `explain`.
        self.label = -1
        #: Whether the last kernel that passed over an image went from its end to its start.
        self.backwards = False
        #: Weights to pack before anything else runs, by the math that they are rounded for.
        self.packing: dict[str, Jobs] = defaultdict(Jobs)
        #: Partial weight gradients that wait to share a launch with a norm's sums.
        self.weight_sums: list[WeightSums] = []
        self._copies: dict[tuple[Any, ...], Tensor] = {}  # by weight, layout and math
        self._problems: list[Problem] = []  # being served, the innermost last

    def serve(self, operands: Problem) -> Any:
        """Record whichever implementation is chosen for a problem, and return what it returns."""
        problem = describe(operands)
        decision = self.chooser.decide(problem, self.label)
        self.recording.decisions.append(decision)
        implementation, configuration = decision.candidate
        self._problems.append(problem)
        result = implementation.record(self, operands, configuration)
        self._problems.pop()
        return result

    # Buffers

    def allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self.recording.allocate(Layout(tuple(shape), tuple(strides), dtype))

    def is_whole(self, tensor: Tensor) -> bool:
        """Whether it is all of its buffer, as the result of a PyTorch call must be."""
        return Layout.of(tensor) == self.recording.buffers[self.recording.number(tensor)]

    def partials(self, out: Sink, rows: int) -> Partials | None:
        """Room for the statistics of `rows` sets of pixels, if they are wanted."""
        return Partials(self.table(rows, out.tensor.shape[1], 2), self.table(rows)) if out.measure else None

    def sums(self, into: GradientSink, rows: int) -> Tensor | None:
        """Likewise for a norm's sums in the backward pass."""
        return self.table(rows, into.shape[1], 2) if into.sums else None

    def copy(self, x: Tensor, before: Activation) -> Tensor:
        """`before(x)` in a buffer of its own."""
        copy = self.image(x.shape)
        self.serve(AverageProblem(x, before, ONE_PIXEL, Sink(copy)))
        return copy

    def activated(self, x: Tensor, before: Activation) -> Tensor:
        """`before(x)` in memory, for a kernel that has no prologue."""
        return x if before.identity else self.copy(x, before)

    # Weights

    def cast_filter(self, weight: Tensor, out: Tensor) -> None:
        """A convolution that wants the weight in this layout then reads the copy, so it is packed only once."""
        layout, math = filters.forward_layout(weight), MATH[self.dtype]
        self.packing[math].add(weight=weight, out=out, **layout._asdict())
        self._copies[self.recording.refer((weight,)), layout, math] = out

    def packed(self, weight: Tensor, layout: FilterLayout, math: str) -> Tensor:
        """One of the recording's inputs, in `layout` and rounded for `math`."""
        if weight.dtype == self.dtype and math != "tf32" and filters.is_packed(layout):
            return weight
        key = self.recording.refer((weight,)), layout, math
        if key not in self._copies:
            self._copies[key] = self.table(filters.size_of(layout), dtype=self.dtype)
            self.packing[math].add(weight=weight, out=self._copies[key], **layout._asdict())
        return self._copies[key]

    def weight_partials(
        self, out: Tensor | None, layout_of: Callable[[Tensor], FilterLayout], rows: int
    ) -> Tensor | None:
        """Room for `rows` partial gradients of a packed filter, if `out` wants their sum. `finish` adds them up."""
        if out is None:
            return None
        layout = layout_of(out)
        partials = self.table(rows, filters.size_of(layout))
        self.weight_sums.append(WeightSums(partials, layout, out))
        return partials

    def bias(self, filter: Filter) -> Tensor | None:
        """In the type of the products."""
        if filter.bias is None or filter.bias.dtype == self.dtype:
            return filter.bias
        column = filter.bias.view(-1, 1, 1, 1)
        return self.packed(column, filters.forward_layout(column), MATH[self.dtype])

    # Launches

    def turn_around(self) -> bool:
        """Whether the next pass over an image goes backwards. Each starts on what the last one left in L2."""
        self.backwards = not self.backwards
        return self.backwards

    def launch(self, kernel: Any, arguments: dict[str, Any], **geometry: Any) -> None:
        """`geometry` is the rest of a `Launch`'s fields."""
        views = self.recording.refer(tuple(arguments.values()))
        problem = self._problems[-1] if self._problems else None
        launch = Launch(kernel, views, names=tuple(arguments), label=self.label, problem=problem, **geometry)
        self.recording.work.append(launch)

    def call(self, function: Callable[..., Tensor], out: Tensor, *arguments: Any) -> Tensor:
        """Record that a PyTorch function makes `out`, a whole buffer that is so far unused."""
        return self.recording.call(function, self.label, out, *arguments)
