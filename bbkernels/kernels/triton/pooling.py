"""The launch that both pools share."""

from typing import Any

from ..builder import Builder
from ..operands import (
    pixels,
)
from ..problems import AverageProblem, MaxPoolProblem
from .arguments import affine_relu, rows
from .launch import launch_pass
from .sliding import sliding
from .tiles import Tiles


def launch_pool(
    builder: Builder, kernel: Any, pool: MaxPoolProblem | AverageProblem, tiles: Tiles, **arguments: Any
) -> None:
    x, out = pool.x, pool.out.tensor
    launch_pass(
        builder,
        kernel,
        (tiles.covering(pixels(out.shape), out.shape[1]), 1),
        tiles,
        x=rows(x),
        before=affine_relu(pool.before),
        pixels=pixels(out.shape),
        windows=sliding(pool.window, x.shape[2:]),
        **arguments,
    )
