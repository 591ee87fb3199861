"""What a chain of fused layers computes, as hashable data.

Every step is an optional norm, an optional ReLU and then one operation, so a convolution's own BN
and ReLU belong to the step after it. Integers named like tensors are slots in the chain's list of
parameters and buffers.

A chain's outputs are the activated input of each tapped step, in order, and then the last step's result.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..kernels.collectives import Ranks
from ..kernels.geometry import ONE_PIXEL, Border, Geometry, Window


@dataclass(frozen=True)
class Norm:
    number: int  # its position among the chain's norms
    weight: int | None
    bias: int | None
    mean: int | None
    variance: int | None
    counter: int | None  # present if the running statistics are to be updated
    eps: float
    batch: bool  # normalizes by the batch's statistics
    ranks: Ranks | None = None  # that share those statistics
    frozen: bool = False  # it is a FrozenBatchNorm2d, whose result in stock has the wider of the two types

    @property
    def slots(self) -> tuple[int, ...]:
        """What normalizing reads."""
        running = () if self.batch else (self.mean, self.variance)
        return tuple(slot for slot in (self.weight, self.bias, *running) if slot is not None)


@dataclass(frozen=True)
class Unit:
    run: int  # the run of modules that it came from
    norm: Norm | None
    relu: bool
    tapped: bool  # its activated input is also an output; only with a norm or a ReLU, and not inside a block


@dataclass(frozen=True)
class Conv(Unit):
    weight: int
    bias: int | None
    geometry: Geometry


@dataclass(frozen=True)
class MaxPool(Unit):
    window: Window


@dataclass(frozen=True)
class Average(Unit):
    window: Window  # ONE_PIXEL leaves the activated image as it is


@dataclass(frozen=True)
class Layer:
    convs: tuple[Conv, ...]  # a bottleneck has two
    dropout: float
    drops_channels: bool  # whole ones, as Dropout2d does
    recompute: bool


@dataclass(frozen=True)
class Block:
    run: int
    layers: tuple[Layer, ...]


Step = Conv | MaxPool | Average | Block


def copy_step(run: int) -> Average:
    return Average(run, None, False, False, ONE_PIXEL)


def is_tapped(step: Step) -> bool:
    return not isinstance(step, Block) and step.tapped


def units(*steps: Step) -> Iterator[Unit]:
    for step in steps:
        if isinstance(step, Block):
            yield from (conv for layer in step.layers for conv in layer.convs)
        else:
            yield step


def slots(*steps: Step) -> Iterator[int]:
    for unit in units(*steps):
        if unit.norm:
            yield from unit.norm.slots
        if isinstance(unit, Conv):
            yield from (slot for slot in (unit.weight, unit.bias) if slot is not None)


def running_slots(*steps: Step) -> list[Any]:
    """The mean, variance and counter of each norm that updates them."""
    norms = [unit.norm for unit in units(*steps) if unit.norm is not None and unit.norm.counter is not None]
    return [slot for norm in norms for slot in (norm.mean, norm.variance, norm.counter)]


def cut(steps: Sequence[Step]) -> list[list[Step]]:
    """Split between each pool and the convolution after it, where the image is small and is saved
    anyway. Each piece frees what it saved, and hands over its gradients, as soon as it is done. A pool
    alone, as after a feature map that the caller takes, has too little of either to pay for an op."""
    pieces = [[steps[0]]]
    for last, step in itertools.pairwise(steps):
        pools = isinstance(last, MaxPool) or (isinstance(last, Average) and not last.window.copies)
        if pools and isinstance(step, Conv) and len(pieces[-1]) > 1:
            pieces.append([])
        pieces[-1].append(step)
    return pieces


KINDS = {kind.__name__: kind for kind in (Norm, Conv, MaxPool, Average, Layer, Block, Ranks, Window, Border, Geometry)}


def encode(value: Any) -> Any:
    """A step as nested literals."""
    if isinstance(value, tuple):
        return [encode(item) for item in value]
    if type(value).__name__ in KINDS:
        fields = [encode(getattr(value, name)) for name in type(value).__match_args__]
        return (type(value).__name__, *fields)
    # Under dynamic shapes Dynamo makes a module's floats symbolic.
    return torch.fx.experimental.symbolic_shapes.guard_scalar(value) if isinstance(value, float) else value


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(decode, value))
    if isinstance(value, tuple):
        kind, *fields = value
        return KINDS[kind](*map(decode, fields))
    return value
