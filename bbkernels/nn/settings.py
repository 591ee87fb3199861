"""Reads a layer's settings as the geometry that it has, or says why no kernel takes them."""

from dataclasses import replace
from typing import Any

from torch import nn

from .. import private
from ..kernels.geometry import WHOLE_IMAGE, Border, Geometry, Window
from ..kernels.operands import NO_WINNER
from .known import AVERAGE_POOL, CONV, FROZEN, GLOBAL_POOL, MAX_POOL, NORM, PADDING, Known
from .reader import Reader

Form = Geometry | Window | Border | None
#: What a pool must be set to.
FIXED: dict[str, dict[str, Any]] = {MAX_POOL: {"return_indices": False}, AVERAGE_POOL: {"divisor_override": None}}


def per_axis(value: Any, count: int, least: int) -> tuple[int, ...] | None:
    """As PyTorch expands a setting, or None unless it is so many integers from `least` up."""
    values = value if isinstance(value, tuple) else (value,)
    values = values * count if len(values) == 1 else values
    valid = [item for item in values if type(item) is int and item >= least]
    return values if len(valid) == len(values) == count else None


class Settings:
    """Each method gives what it reads, or as a string the reason against it."""

    def __init__(self, name: str, module: nn.Module, entry: Known, reader: Reader) -> None:
        self.name, self.module, self.entry, self.reader = name, module, entry, reader
        self.rank = entry.rank or 0

    def get(self, key: str) -> Any:
        return self.reader.setting(self.module, key)

    def against(self, key: str) -> str:
        return f"{self.name} has {key}={self.get(key)!r}"

    def form(self) -> Form | str:
        role = self.entry.role
        if role == CONV:
            return self.geometry()
        if role in (MAX_POOL, AVERAGE_POOL):
            return self.pool()
        if role == PADDING:
            return self.border("padding", self.entry.variant)
        if role == NORM:
            return self.norm()
        return WHOLE_IMAGE if role == GLOBAL_POOL else None

    def window(self, **given: Any) -> Window | str:
        """`given` are settings to take instead of the layer's."""
        fields = []
        for key in ("kernel_size", "stride", "padding", "dilation"):
            values = per_axis(given[key] if key in given else self.get(key), self.rank, 0 if key == "padding" else 1)
            if values is None:
                return self.against(key)
            fields.append(values)
        return Window(fields[0], fields[1], fields[2], fields[3])

    def border(self, key: str, mode: str) -> Border | str:
        value = self.get(key)
        if key == private.CONV_PADDING and isinstance(listed := self.reader.get(self.module, key), list):
            value = tuple(listed)
        amounts = per_axis(value, 2 * self.rank, 0) if isinstance(value, tuple) and len(value) > 1 else None
        if amounts is None:
            return self.against("padding")
        if self.entry.role == PADDING and mode == "constant" and self.get("value") != 0:
            return self.against("value")
        return Border(mode, before=amounts[::2][::-1], after=amounts[1::2][::-1])

    def geometry(self) -> Geometry | str:
        groups, mode, padding = self.get("groups"), self.get("padding_mode"), self.get("padding")
        if per_axis(groups, 1, 1) != (groups,):
            return self.against("groups")
        if mode not in ("zeros", "reflect", "replicate", "circular"):
            return self.against("padding_mode")
        window = self.window(padding=0) if mode != "zeros" or padding in ("same", "valid") else self.window()
        if isinstance(window, str):
            return window
        border: Border | str | None = None
        if mode != "zeros":
            border = self.border(private.CONV_PADDING, mode)
        elif padding == "same":
            before, after = [(span - 1) // 2 for span in window.spans], [span // 2 for span in window.spans]
            border = (
                self.against("stride") if max(window.stride) > 1 else Border("constant", tuple(before), tuple(after))
            )
        return border if isinstance(border, str) else with_border(Geometry(window, groups), border)

    def pool(self) -> Window | str:
        role = self.entry.role
        for key, value in FIXED[role].items():
            if self.get(key) != value:
                return self.against(key)
        window = self.window() if role == MAX_POOL else self.window(dilation=1)
        if isinstance(window, str):
            return window
        if [size for size, padding in zip(window.size, window.padding, strict=True) if padding > size // 2]:
            return self.against("padding")  # PyTorch refuses it
        if role == MAX_POOL and window.taps > NO_WINNER:  # a winner is one byte
            return self.against("kernel_size")
        if type(self.get("ceil_mode")) is not bool:
            return self.against("ceil_mode")
        counts_padding = role == AVERAGE_POOL and max(window.padding) > 0 and self.get("count_include_pad")
        if type(counts_padding) is not bool:
            return self.against("count_include_pad")
        return replace(window, ceil_mode=self.get("ceil_mode"), counts_padding=counts_padding)

    def norm(self) -> str | None:
        module, reader = self.module, self.reader
        keys = ("running_mean", "running_var", "num_batches_tracked", "weight", "bias")
        mean, variance, counter, weight, bias = [reader.tensor(module, key) is not None for key in keys]
        if self.entry.variant == FROZEN:
            if not (mean and variance and weight and bias):
                return f"{self.name} lacks one of its four buffers"
        elif mean != variance or (mean and not counter and reader.get(module, "training")):
            return f"{self.name} has only some of its running statistics"
        return None if type(self.get("eps")) in (int, float) else f"{self.name} has an eps that is not a number"


def with_border(geometry: Geometry, border: Border | None) -> Geometry:
    """For a geometry that has none. Even zeros need not be written, since a window has a padding of its own."""
    if border is None or max(border.before + border.after) == 0:
        return geometry
    if border.mode != "constant" or border.before != border.after:
        return replace(geometry, border=border)
    padding = tuple([own + more for own, more in zip(geometry.window.padding, border.before, strict=True)])
    return replace(geometry, window=replace(geometry.window, padding=padding))
