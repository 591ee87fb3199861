"""Adds to a gradient what batch statistics contribute, and applies dropout's mask."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..builder import Builder
from ..chip import Chip
from ..operands import pixels
from ..problems import CorrectProblem
from ..specs import Spec
from .arguments import CorrectionPrologue, Rows, correction_prologue, rows
from .corrections import correct_tile, load_terms
from .launch import launch_pass
from .prologues import claim_tile
from .tiles import Tiles, elementwise_tiles


@triton.jit
def correct(order, of, PIXELS: tl.constexpr, CHANNELS: tl.constexpr):
    """A program owns PIXELS by CHANNELS."""
    _, pixel, channels = claim_tile(order, of.out.channels, PIXELS, CHANNELS)
    slope, offset = load_terms(of.correction, channels, of.out.channels)
    correct_tile(of, slope[None, :], offset[None, :], pixel, channels[None, :])


class CorrectArguments(NamedTuple):
    gradient: Rows
    correction: CorrectionPrologue
    keep: Any
    keep_scale: Any
    out: Rows
    pixels: Any


def correct_arguments(problem: CorrectProblem) -> CorrectArguments:
    dropout = problem.dropout
    return CorrectArguments(
        rows(problem.gradient),
        correction_prologue(problem.correction),
        keep=dropout.keep if dropout else None,
        keep_scale=dropout.scale if dropout else 1.0,
        out=rows(problem.out),
        pixels=pixels(problem.out.shape),
    )


def configurations(problem: CorrectProblem[Spec], chip: Chip) -> list[Tiles]:
    return elementwise_tiles(problem.out.pixels, problem.out.channels, chip)


def record(builder: Builder, problem: CorrectProblem, tiles: Tiles) -> None:
    grid = tiles.covering(pixels(problem.out.shape), problem.out.shape[1]), 1
    launch_pass(builder, correct, grid, tiles, of=correct_arguments(problem))
