"""The input gradient of the 7x7 stem of stride 2, as a convolution of stride 1 that writes 2x2 blocks of pixels."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .. import filters
from ..builder import Builder
from ..chip import Chip
from ..geometry import ONE_PIXEL
from ..operands import IDENTITY, Sink
from ..problems import InputGradientProblem, UnpoolProblem
from ..specs import Spec
from . import conv, pack_filters
from .arguments import windows
from .gemm import Gemm, GemmOperands, launch_gemm
from .tiles import Tiles

SIZE = 4  # of the filter over blocks


def split_by_parity(weight: Tensor) -> Tensor:
    """A 7x7 filter of stride 2 as a 4x4 filter of stride 1 over 2x2 blocks of the image."""
    return F.pixel_unshuffle(F.pad(weight, (1, 0, 1, 0)), 2)


def join_parities(blocks: Tensor, height: int, width: int) -> Tensor:
    return F.pixel_shuffle(blocks, 2)[:, :, :height, :width]


def configurations(problem: InputGradientProblem[Spec], chip: Chip) -> list[Tiles]:
    filter, gradient = problem.filter, problem.gradient
    if (filter.size, filter.stride) != (7, 2):
        return []
    gemm = Gemm(gradient.pixels, filter.outputs, 4 * filter.inputs, SIZE**2, problem.math, gradient.dtype.itemsize)
    return conv.tiles_for(gemm, chip)


def record(builder: Builder, problem: InputGradientProblem, tiles: Tiles) -> Any:
    filter, gradient, into = problem.filter, problem.gradient, problem.into
    split = builder.image((filter.outputs, 4 * filter.inputs, SIZE, SIZE), filter.weight.dtype)
    builder.call(split_by_parity, split, filter.weight)
    weight = pack_filters.packed_now(builder, split, filters.backward_layout(split), problem.math)

    dtype = builder.dtype if into.tensor is None else into.tensor.dtype
    blocks = builder.image((gradient.shape[0], 4 * filter.inputs, *gradient.shape[2:]), dtype)
    operands = GemmOperands(windows(gradient, SIZE), IDENTITY, weight, None, Sink(blocks), problem.math)
    launch_gemm(builder, conv.conv, operands, tiles, tiles.pixels)

    joined = builder.call(join_parities, builder.image(into.shape, dtype), blocks, *into.shape[2:])
    return builder.serve(UnpoolProblem(joined, None, ONE_PIXEL, into))
