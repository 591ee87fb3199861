"""The function that takes the place of a chain's nodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import private
from ..kernels.backend import Precision
from ..kernels.runtime.recording import Layout
from ..nn.chain import Chain
from ..ops import library
from ..ops.outline import packs
from ..ops.steps import running_slots, slots
from .channels import Order, inverse, select, with_channels_last

#: Gives a chain's outputs, from its input and its tensors.
Runner = Callable[[Chain, Tensor, list[Tensor]], list[Tensor]]


def run_as_operators(chain: Chain, x: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    return library.run_ops(chain.steps, x, tensors, chain.momenta(), Precision.of(x))


@dataclass(frozen=True)
class Result:
    """How a value of the program's is made of one of a chain's outputs."""

    output: int
    channels: Order | None  # None for all, as they lie
    dtype: torch.dtype
    memory_format: torch.memory_format
    copied: bool  # it needs memory of its own

    def of(self, outputs: Sequence[Tensor]) -> Tensor:
        image = outputs[self.output]
        if self.channels is not None:
            image = select(image, self.channels)
        # `to` sets even the strides of axes of size 1, and `contiguous` is for 1-D images, which `to` leaves alone.
        image = image.to(self.dtype, memory_format=self.memory_format, copy=self.copied)
        return image.contiguous(memory_format=self.memory_format)


@dataclass(frozen=True)
class FusedChain:
    """AOTAutograd traces through it, and so it obeys the autocast and the gradient mode of its place in the graph."""

    chain: Chain
    results: list[Result]
    #: For each slot whose channels the program has in another order, which of them each of ours is.
    orders: dict[int, Order]
    #: The program writes the input later, which must not reach what the backward pass reads.
    copies_input: bool

    def compute(self, run: Runner, x: Tensor, given: Sequence[Tensor | None]) -> list[Tensor]:
        """The results, and then the last output as it lies. `given` has None for a counter that a BN lacks."""
        steps = self.chain.steps
        originals = [x.new_zeros((), dtype=torch.int64) if tensor is None else tensor for tensor in given]
        tensors = list(originals)
        for slot, order in self.orders.items():
            tensors[slot] = select(originals[slot], order)
        if not packs(steps[0], {slot: Layout.of(tensors[slot]) for slot in slots(steps[0])}):
            x = with_channels_last(x)  # here Inductor can fuse it with what makes x
        running = running_slots(*steps)
        # As PyTorch's BN does. Otherwise an unfused use of the same BN would find that what it saved has changed.
        with private.versions_kept([originals[slot] for slot in running]):
            outputs = run(self.chain, x.clone() if self.copies_input else x, tensors)
            for slot in filter(self.orders.__contains__, running):
                originals[slot].copy_(select(tensors[slot], inverse(self.orders[slot])))
        return [*(result.of(outputs) for result in self.results), outputs[-1]]
