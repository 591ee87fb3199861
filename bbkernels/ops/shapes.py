"""Follows an input through a chain: what stock PyTorch would give, or the error it would raise."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.geometry import Border, Window, by
from ..kernels.operands import channels_last_strides, pixels
from ..kernels.runtime.recording import Layout
from .steps import Average, Block, Conv, MaxPool, Norm, Step, is_tapped


class Described(NamedTuple):
    """All that matters about a tensor, short of its values."""

    layout: Layout
    device: torch.device
    requires_grad: bool

    @staticmethod
    def of(tensor: Tensor) -> "Described":
        return Described(Layout.of(tensor), tensor.device, tensor.requires_grad)


@dataclass(frozen=True)
class Value:
    """An image between two steps."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def layout(self) -> Layout:
        """How we hold it."""
        return Layout(self.shape, channels_last_strides(self.shape), self.dtype)

    def with_channels(self, channels: int) -> "Value":
        return replace(self, shape=(self.shape[0], channels, *self.shape[2:]))


def channels_last_format(shape: tuple[int, ...]) -> torch.memory_format | None:
    """PyTorch has none for 1-D images."""
    return {4: torch.channels_last, 5: torch.channels_last_3d}.get(len(shape))


def stock_format(steps: Sequence[Step], x: Layout, layouts: dict[int, Layout]) -> torch.memory_format:
    """Channels-last spreads from the input or any convolution's weight, except through a concatenation."""
    for layout in [x, *[layouts[step.weight] for step in steps if isinstance(step, Conv)]]:
        if layout.suggests_channels_last:
            return channels_last_format(layout.shape) or torch.contiguous_format
    return torch.contiguous_format


def stock_formats(steps: Sequence[Step], x: Layout, layouts: dict[int, Layout]) -> list[torch.memory_format]:
    """Of each of a chain's outputs."""
    ends = [i for i, step in enumerate(steps) if is_tapped(step)]
    return [stock_format(steps[:end], x, layouts) for end in [*ends, len(steps)]]


def stock_dtypes(
    steps: Sequence[Step], x: torch.dtype, dtypes: Mapping[int, torch.dtype], autocast: torch.dtype | None
) -> list[torch.dtype]:
    """Of each of a chain's outputs. They are wider than ours only after a frozen norm."""
    found = []
    for step in steps:
        if isinstance(step, Block):
            x = torch.promote_types(x, autocast or x) if step.layers else x
            continue
        if step.norm is not None and step.norm.frozen:
            for slot in step.norm.slots:
                x = torch.promote_types(x, dtypes[slot])
        if step.tapped:
            found.append(x)
        if isinstance(step, Conv):
            x = autocast or x
    return [*found, x]


def check_border(border: Border, shape: tuple[int, ...]) -> None:
    for before, extent, after in zip(border.before, shape[2:], border.after, strict=True):
        most = {"reflect": extent - 1, "circular": extent}.get(border.mode)
        if most is not None and max(before, after) > most:
            raise RuntimeError(
                f"The image is too small: it has shrunk to {by(shape[2:])} before a padding of {max(before, after)} "
                f"in {border.mode} mode. Use a larger input"
            )


def check_fits(positions: tuple[int, ...], x: Value, window: Window, what: str) -> None:
    if any(count < 1 for count in positions):
        raise RuntimeError(
            f"The image is too small: it has shrunk to {by(x.shape[2:])} before a {by(window.spans)} {what}. "
            "Use a larger input"
        )


class ShapePropagator:
    """Gives the shape and dtype after each step, and keeps those of every norm's input."""

    def __init__(self, layouts: dict[int, Layout], autocast: torch.dtype | None) -> None:
        self.layouts = layouts
        self.autocast = autocast
        self.norm_inputs: dict[Norm, Value] = {}

    def propagate(self, step: Step, x: Value) -> Value:
        if isinstance(step, Block):
            return self._block(step, x)
        if step.norm:
            self._norm(step.norm, x)
        return self._conv(step, x) if isinstance(step, Conv) else self._pool(step, x)

    def _norm(self, norm: Norm, x: Value) -> None:
        self.norm_inputs[norm] = x
        for slot in (norm.weight, norm.bias, norm.mean, norm.variance):
            if slot not in self.layouts:
                continue
            layout = self.layouts[slot]
            if layout.shape != (x.shape[1],):
                raise RuntimeError(f"A BatchNorm of {layout.shape[0]} channels got an input with {x.shape[1]}")
            if not norm.frozen and layout.dtype not in (x.dtype, torch.promote_types(x.dtype, torch.float32)):
                raise RuntimeError(f"A BatchNorm in {layout.dtype} got an input in {x.dtype}; cast one of them")
        if norm.frozen or norm.ranks:
            return
        if norm.eps < 0 or (norm.batch and norm.eps == 0):
            raise ValueError(f"A BatchNorm's eps must be positive, or in eval mode zero, but got {norm.eps}")
        if norm.batch and pixels(x.shape) == 1:
            raise ValueError(
                f"Expected more than 1 value per channel when training, got input size {torch.Size(x.shape)}; "
                "use a larger batch or image, or call eval()"
            )

    def _conv(self, conv: Conv, x: Value) -> Value:
        weight = self.layouts[conv.weight]
        geometry = conv.geometry
        if weight.shape[0] % geometry.groups:
            raise RuntimeError(f"A weight of size {list(weight.shape)} cannot be divided into {geometry.groups} groups")
        if weight.shape[1] * geometry.groups != x.shape[1]:
            raise RuntimeError(
                f"Given a weight of size {list(weight.shape)}, expected input{list(x.shape)} to have "
                f"{weight.shape[1] * geometry.groups} channels, but got {x.shape[1]} channels instead"
            )
        if conv.bias is not None and self.layouts[conv.bias].shape != weight.shape[:1]:
            raise RuntimeError(
                f"A convolution of {weight.shape[0]} filters has a bias of size {self.layouts[conv.bias].shape}"
            )
        for dtype in (self.layouts[slot].dtype for slot in (conv.weight, conv.bias) if slot is not None):
            if dtype != x.dtype and (self.autocast is None or dtype == torch.float64):
                raise RuntimeError(
                    f"Input type ({x.dtype}) and weight type ({dtype}) should be the same; "
                    "cast one of them, or use torch.autocast"
                )
        if geometry.border:
            check_border(geometry.border, x.shape)
        positions = geometry.positions(x.shape[2:])
        check_fits(positions, x, geometry.window, "convolution")
        return Value((x.shape[0], weight.shape[0], *positions), self.autocast or x.dtype)

    def _pool(self, pool: MaxPool | Average, x: Value) -> Value:
        window, extents = pool.window, x.shape[2:]
        positions = window.positions(extents)
        check_fits(positions, x, window, "pool")
        if isinstance(pool, Average) and len(window.size) == 3:  # of all the pools, this one ignores its padding here
            check_fits(
                tuple(extent - size + 1 for extent, size in zip(extents, window.size, strict=True)), x, window, "pool"
            )
        return replace(x, shape=(*x.shape[:2], *positions))

    def _block(self, block: Block, x: Value) -> Value:
        for layer in block.layers:
            new = x
            for conv in layer.convs:
                new = self.propagate(conv, new)
            if new.shape[2:] != x.shape[2:]:
                raise RuntimeError(
                    f"Cannot concatenate: a dense layer turns {by(x.shape[2:])} pixels into {by(new.shape[2:])}"
                )
            joined = x.with_channels(x.shape[1] + new.shape[1])
            x = replace(joined, dtype=torch.promote_types(x.dtype, new.dtype))
        return x
