"""The decisions that an op's forward and backward schedules must agree on."""

import copy
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from ..kernels.operands import (
    Synchronized,
    aligned,
    channels_last_strides,
    inside_border,
    reads_image,
)
from ..kernels.runtime.recording import Layout
from ..kernels.sizes import ceil_div
from .demand import Demand
from .shapes import ShapePropagator, Value
from .steps import Average, Block, Conv, Layer, Norm, Step, Unit, copy_step, cut, is_tapped, slots, units

AFFINE_ROWS = 4
WEIGHT_ALIGNMENT = 64  # elements, so that each copy starts on a cache line


def floats_kept(norm: Norm, channels: int) -> int:
    """A norm's part of the op's table: its affine, and if it is synchronized its message and the total count."""
    return AFFINE_ROWS * channels + (aligned(2 * channels + 2) if norm.ranks else 0)


def with_copies(steps: Sequence[Step], wanted: frozenset[int], saving: bool) -> list[Step]:
    """Add the one-pixel averages that move images into and out of buffers, and sum a bias's gradient."""
    result: list[Step] = []
    for step in [*steps, None]:
        last = result[-1] if result else None
        if isinstance(step, Block) and (last is None or isinstance(last, Block)):
            result.append(copy_step(step.run))
        elif isinstance(last, Conv) and last.bias in wanted and (step is None or isinstance(step, Block)):
            result.append(copy_step(last.run))
        elif isinstance(last, Block) and step is None and saving:
            # The caller may write to the output, and the backward pass needs the buffer.
            result.append(copy_step(last.run))
        if step is not None:
            result.append(step)
    return result


def is_bare_conv(step: Step) -> TypeGuard[Conv]:
    """Whether the step convolves its input as it is, with no BN or ReLU first."""
    return isinstance(step, Conv) and not step.norm and not step.relu


def packs(step: Step, layouts: Mapping[int, Layout]) -> bool:
    """Whether the step reads an image, which it packs first."""
    return is_bare_conv(step) and reads_image(layouts[step.weight].shape, step.geometry)


class Outline:
    """Steps on one input. Value i is the input of step i, and the last value is the output."""

    def __init__(
        self, steps: Sequence[Step], x: Value, propagator: ShapePropagator, wanted: frozenset[int], x_wanted: bool
    ) -> None:
        self.slots = tuple(slots(*steps))
        self.wanted = wanted.intersection(self.slots)
        self.saving = x_wanted or bool(self.wanted)
        self.steps = with_copies(steps, self.wanted, self.saving)
        self.values = [x]
        for step in self.steps:
            self.values.append(propagator.propagate(step, self.values[-1]))
        self.layouts = propagator.layouts
        #: The numbers of the tapped steps.
        self.taps = [i for i, step in enumerate(self.steps) if is_tapped(step)]
        #: The name of each image that the op returns, by the number of the value that it is, or is the activation of.
        self.outputs: dict[int, Any] = {i: ("map", i) for i in self.taps} | {len(self.steps): "out"}
        #: Whether the gradient of each value is needed.
        self.flows = self._flows(x_wanted)
        self.norm_inputs = {unit.norm: propagator.norm_inputs[unit.norm] for unit in units(*steps) if unit.norm}
        sizes = [floats_kept(norm, value.shape[1]) for norm, value in self.norm_inputs.items()]
        *starts, self.affines_size = itertools.accumulate(sizes, initial=0)
        self._affine_starts = dict(zip(self.norm_inputs, starts, strict=True))
        self.synchronized = any(norm.ranks for norm in self.norm_inputs)
        #: The synchronized norms whose input needs a gradient. Stock's backward pass communicates only for those.
        self.communicating = self._communicating(x_wanted) if self.synchronized else set()
        #: The layout of each dropout mask, by its layer.
        self.masks: dict[Layer, Layout] = {}
        for step, value in zip(self.steps, self.values, strict=False):
            if isinstance(step, Block):
                self._plan_masks(step, value)
        self._plan_copies(propagator.autocast)

    def _flows(self, x_wanted: bool) -> list[bool]:
        return [x_wanted or not self.wanted.isdisjoint(slots(*self.steps[:i])) for i in range(len(self.values))]

    def _communicating(self, flows: bool) -> set[Norm]:
        found = set()
        for unit in units(*self.steps):
            if flows and unit.norm and unit.norm.ranks:
                found.add(unit.norm)
            flows = flows or not self.wanted.isdisjoint(slots(unit))  # type: ignore[arg-type]
        return found

    def _slots_behind(self, output: int) -> list[int]:
        """Those that an output depends on."""
        norms = [unit.norm for unit in units(*self.steps[output : output + 1]) if unit.norm]
        return [*slots(*self.steps[:output]), *(slot for norm in norms for slot in norm.slots)]

    def requires_grad(self, output: int) -> bool:
        return self.flows[0] or not self.wanted.isdisjoint(self._slots_behind(output))

    def last_used(self, demand: Demand) -> int:
        """The output at which a backward pass starts."""
        return max(output for output in self.outputs if output not in demand.unused)

    def narrowed(self, demand: Demand) -> "Outline":
        """For a backward pass that computes less. What the forward pass did and saved stays as it is."""
        narrow = copy.copy(self)
        narrow.wanted = self.wanted.intersection(self._slots_behind(self.last_used(demand))).difference(demand.unasked)
        narrow.flows = narrow._flows(self.flows[0] and "x" not in demand.unasked)
        return narrow

    def _plan_masks(self, block: Block, x: Value) -> None:
        for layer in block.layers:
            if layer.dropout:
                new = x.with_channels(self.growth(layer)).layout
                self.masks[layer] = Layout(new.shape, new.strides, torch.uint8)

    def _plan_copies(self, autocast: torch.dtype | None) -> None:
        """Where autocast gives a stock convolution a cast copy, stock saves that, and the original is free to change.
        So there our backward pass reads a copy too: the one that the forward pass makes anyway."""
        sent_back = [step for step, flows in zip(self.steps, self.flows[1:], strict=True) if flows]
        weights = [unit.weight for unit in units(*sent_back) if isinstance(unit, Conv)]
        cast = [slot for slot in weights if autocast and self.layouts[slot].dtype != autocast]
        #: The weights that the backward pass reads themselves.
        self.reread_weights = frozenset(weights).difference(cast)
        sizes = (ceil_div(math.prod(self.layouts[slot].shape), WEIGHT_ALIGNMENT) * WEIGHT_ALIGNMENT for slot in cast)
        *starts, self.weight_copies_size = itertools.accumulate(sizes, initial=0)
        #: Where each of the others starts, in one table of copies.
        self.weight_copies = dict(zip(cast, starts, strict=True))
        first = self.steps[0]
        casts_input = bool(is_bare_conv(first) and autocast and self.values[0].dtype != autocast)
        #: Whether stock saves only a copy of the input: a cast, or a block's concatenation.
        self.stock_copies_input = casts_input or first == copy_step(first.run)
        self.copies_input = casts_input and self.rereads(0)

    def weight_copy(self, copies: Tensor, slot: int) -> Tensor:
        shape = self.layouts[slot].shape
        return copies[self.weight_copies[slot] :].as_strided(shape, channels_last_strides(shape))

    def copied_input(self, x_copy: Tensor) -> Tensor:
        """The input within its copy, which for an image is the packed image."""
        first = self.steps[0]
        assert isinstance(first, Conv)
        return (
            inside_border(x_copy, self.values[0].shape, first.geometry.window.size[0])
            if packs(first, self.layouts)
            else x_copy
        )

    @property
    def separable(self) -> bool:
        """Whether the images of the batch can go through the steps apart from one another."""
        return not (self.saving or self.masks or any(norm.batch for norm in self.norm_inputs))

    @property
    def stages(self) -> list[range]:
        """The steps' numbers, cut after each pool. Only a separable op is run stage by stage."""
        ends = itertools.accumulate(map(len, cut(self.steps) if self.separable else [self.steps]), initial=0)
        return list(itertools.starmap(range, itertools.pairwise(ends)))

    def bytes_per_image(self, stage: range) -> int:
        """What a stage works on at a time: a block's buffer, or the input and output of a convolution."""
        values = self.values[stage.start : stage.stop + 1]
        largest = max(math.prod(value.shape[1:]) * value.dtype.itemsize for value in values)
        return largest if any(isinstance(self.steps[i], Block) for i in stage) else 2 * largest

    def growth(self, layer: Layer) -> int:
        return self.layouts[layer.convs[-1].weight].shape[0]

    def affine(self, affines: Tensor, norm: Norm) -> Tensor:
        start = self._affine_starts[norm]
        channels = self.norm_inputs[norm].shape[1]
        return affines[start : start + AFFINE_ROWS * channels].view(AFFINE_ROWS, channels)

    def synchronization(self, affines: Tensor, norm: Norm) -> Synchronized:
        assert norm.ranks is not None
        channels = self.norm_inputs[norm].shape[1]
        rest = affines[self._affine_starts[norm] + AFFINE_ROWS * channels :]
        return Synchronized(norm.ranks, message=rest[: 2 * channels + 1], total=rest[2 * channels + 1 :][:1])

    def applies_early(self, unit: Unit) -> bool:
        """Whether a convolution before `unit` may apply its activation, and forget the raw result."""
        return unit.norm is None or not (unit.norm.batch or self.saving)

    def hoisted(self, i: int) -> bool:
        """Whether the step before step i applies step i's activation."""
        if not 0 < i < len(self.steps) or not isinstance(self.steps[i - 1], Conv):
            return False
        step = self.steps[i]
        return not isinstance(step, Block) and self.applies_early(step)

    def in_place(self, i: int) -> bool:
        """Whether value i is the start of value i + 1."""
        step = self.steps[i] if i < len(self.steps) else None
        only_activates = isinstance(step, Average) and step.window.copies and not step.tapped
        return isinstance(step, Block) or (only_activates and self.hoisted(i))

    def owner(self, i: int) -> int:
        """The value whose memory holds value i."""
        return self.owner(i + 1) if self.in_place(i) else i

    def memory_for(self, i: int) -> Value:
        """A block's buffer that only we see gets spare channels, so that its pixels are aligned at any width."""
        value = self.values[i]
        padded = 0 < i < len(self.steps) and isinstance(self.steps[i - 1], Block)
        return value.with_channels(aligned(value.shape[1])) if padded else value

    def name(self, i: int) -> Any:
        owner = self.owner(i)
        if owner == 0:
            return "x copy" if self.copies_input else "x"
        is_output = owner == len(self.steps) or (owner in self.taps and self.hoisted(owner))
        return self.outputs[owner] if is_output else ("value", owner)

    def measured(self, i: int) -> bool:
        """Whether anything normalizes the memory of value i by batch statistics."""
        readers: list[Unit] = []
        for step in self.steps[i : self.owner(i) + 1]:
            readers += [layer.convs[0] for layer in step.layers] if isinstance(step, Block) else [step]
        return any(unit.norm and unit.norm.batch for unit in readers)

    def rereads(self, i: int) -> bool:
        """Whether the backward pass of step i reads value i."""
        step = self.steps[i]
        if not self.flows[i + 1]:
            return False
        if isinstance(step, Block) or step.norm:
            return True
        if isinstance(step, Conv):
            return step.weight in self.wanted or (step.relu and self.flows[i])
        # A max pool's winners hold the ReLU's mask only at the maxima, and a map's gradient needs it everywhere.
        return step.relu and (isinstance(step, Average) or step.tapped)
