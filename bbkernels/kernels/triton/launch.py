"""Records the launch of a Triton kernel, whose arguments go by name."""

from typing import Any

from triton.language import constexpr

from ..builder import Builder
from .arguments import Order
from .tiles import Tiles


def launch(
    builder: Builder, kernel: Any, grid: tuple[int, int], warps: int = 4, stages: int = 1, **arguments: Any
) -> None:
    """Every kernel's first argument, `order`, is added here. Its last ones, in capitals, are compile-time constants."""
    arguments["order"] = Order(int(builder.backwards), constexpr(builder.chip.capability >= 90))
    if differing := set(kernel.arg_names).symmetric_difference(arguments):
        raise TypeError(f"{kernel.__name__} and its launch disagree about the arguments {sorted(differing)}")
    values = {name: arguments[name] for name in kernel.arg_names if not name.isupper()}
    constants = {name: arguments[name] for name in kernel.arg_names if name.isupper()}
    builder.launch(kernel, values, grid=grid, constants=constants, warps=warps, stages=stages)


def launch_pass(builder: Builder, kernel: Any, grid: tuple[int, int], tiles: Tiles, **arguments: Any) -> None:
    """Launch a kernel that passes over an image in `tiles`, the other way round from the last such one."""
    builder.turn_around()
    launch(builder, kernel, grid, tiles.warps, tiles.stages, PIXELS=tiles.pixels, CHANNELS=tiles.channels, **arguments)
