"""The launch that both pools share."""

from typing import Any

from ..builder import Builder
from ..operands import (
    pixels,
)
from ..problems import AverageProblem, MaxPoolProblem
from .arguments import affine_relu, rows
from .launch import launch_pass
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
        height=x.shape[2],
        width=x.shape[3],
        out_height=out.shape[2],
        out_width=out.shape[3],
        **arguments,
    )
