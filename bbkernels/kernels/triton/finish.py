"""Adds up the partial sums that a backward kernel left, in a fixed order."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from ..builder import Builder
from ..chip import Chip
from ..filters import FilterLayout
from ..problems import FinishProblem, NormSums, Spec, WeightSums
from ..runtime.recording import Aligned
from ..sizes import ceil_div, power_of_two
from .launch import launch
from .norms import inverse_deviation, load_pairs
from .pack_filters import locate
from .prologues import await_inputs, divide
from .tiles import INTERPRETER_ELEMENTS


@triton.jit
def finish_weight(of, program, ROWS: tl.constexpr, ELEMENTS: tl.constexpr):
    index = program * ELEMENTS + tl.arange(0, ELEMENTS)
    total = tl.zeros((ROWS, ELEMENTS), tl.float32)
    for top in tl.range(0, of.rows, ROWS, loop_unroll_factor=4):
        row = (top + tl.arange(0, ROWS))[:, None]
        total += tl.load(
            of.partials + (row * of.size + index[None, :]), (row < of.rows) & (index < of.size)[None, :], 0.0
        )
    line = divide(index, of.layout.inner)
    at, exists = locate(of.layout, line, index - line * of.layout.inner)
    tl.store(of.out + at, tl.sum(total, 0), exists)


@triton.jit
def finish_norm(of, program, ROWS: tl.constexpr, CHANNELS: tl.constexpr):
    """The parameters' gradients, and the slope and offset in x that batch statistics add to x's."""
    channel = program * CHANNELS + tl.arange(0, CHANNELS)
    inside, terms = channel < of.channels, 2 * channel
    # The kernel's time is all latency, so these loads start before the sums.
    if of.affine is not None:
        scale = tl.load(of.affine + channel, inside, 0.0)
        mean = tl.load(of.affine + 2 * of.channels + channel, inside, 0.0)
        variance = tl.load(of.affine + 3 * of.channels + channel, inside, 1.0)
    slope, offset = tl.zeros((CHANNELS,), tl.float32), tl.zeros((CHANNELS,), tl.float32)
    if of.ACCUMULATE:
        slope, offset = tl.load(of.correction + terms, inside, 0.0), tl.load(of.correction + terms + 1, inside, 0.0)
    plains, weighteds = tl.zeros((ROWS, CHANNELS), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    for top in range(0, of.rows, ROWS):
        first, second = load_pairs(of.sums, top + tl.arange(0, ROWS), of.rows, channel, of.channels)
        plains += first
        weighteds += second
    plain, weighted = tl.sum(plains, 0), tl.sum(weighteds, 0)
    if of.bias is not None:
        tl.store(of.bias + channel, plain, inside)
    if of.affine is not None:
        inverse = inverse_deviation(variance, of.eps)
        if of.weight is not None:
            tl.store(of.weight + channel, weighted * inverse, inside)
        if of.correction is not None:
            own = -scale * inverse * (weighted * inverse * of.per_pixel)
            tl.debug_barrier()  # every warp has read the terms
            tl.store(of.correction + terms, slope + own, inside)
            tl.store(of.correction + terms + 1, offset - scale * plain * of.per_pixel - own * mean, inside)
        # Batch statistics cancel a bias before them.
        plain *= 0.0 if of.BATCH else scale
    if of.conv_bias is not None:
        tl.store(of.conv_bias + channel, plain, inside)


@triton.jit
def finish(
    order, norm, weight, norm_programs,
    NORM_ROWS: tl.constexpr, CHANNELS: tl.constexpr, WEIGHT_ROWS: tl.constexpr, ELEMENTS: tl.constexpr,
):  # fmt: skip
    """A layer's norm and its weight in one launch. One that is absent has a tile size of 0."""
    await_inputs(order)
    if tl.program_id(0) < norm_programs:
        if CHANNELS > 0:
            finish_norm(norm, tl.program_id(0), NORM_ROWS, CHANNELS)
    elif ELEMENTS > 0:
        finish_weight(weight, tl.program_id(0) - norm_programs, WEIGHT_ROWS, ELEMENTS)


class NormArguments(NamedTuple):
    """[rows, channels, 2] partial sums of g and g * (x - mean), and the tensors that they fill."""

    sums: Any
    rows: Any
    channels: Any
    affine: Any
    eps: Any
    per_pixel: Any
    weight: Any
    bias: Any
    conv_bias: Any
    correction: Any
    BATCH: Any
    ACCUMULATE: Any


class WeightArguments(NamedTuple):
    partials: Any
    rows: Any
    size: Any
    layout: FilterLayout
    out: Any


class Options(NamedTuple):
    """The blocks of the two tables that a program loads at a time."""

    norm_rows: int
    channels: int
    weight_rows: int
    elements: int
    warps: int


def configurations(problem: FinishProblem[Spec], chip: Chip) -> list[Options]:
    norm_rows, channels = problem.norm.sums.shape[:2] if problem.norm else (0, 0)
    weight_rows, size = problem.weight.partials.shape if problem.weight else (0, 0)
    if chip.interpreted:
        of_norm = power_of_two(norm_rows, 64, least=1), power_of_two(channels, 4096, least=1)
        return [Options(*of_norm, 1, power_of_two(size, INTERPRETER_ELEMENTS), warps=4)]
    of_norm = (1024, 2) if norm_rows > 256 else (256, 4)
    of_weight = (16, 64) if weight_rows > 32 else (4, 256)
    others = [(16, 64, 4), (32, 32, 4), (8, 128, 4), (16, 128, 8), (4, 256, 4)] if problem.weight else []
    return [Options(*of_norm, *of_weight, warps=8), *(Options(*of_norm, *other) for other in others)]


def norm_arguments(norm: NormSums) -> NormArguments:
    out = norm.out
    return NormArguments(
        norm.sums,
        rows=norm.sums.shape[0],
        channels=norm.sums.shape[1],
        affine=norm.affine,
        eps=norm.eps,
        per_pixel=1 / (norm.count or 1),
        weight=out.weight,
        bias=out.bias,
        conv_bias=out.conv_bias,
        correction=out.correction,
        BATCH=constexpr(norm.count is not None),
        ACCUMULATE=constexpr(out.accumulate),
    )


def weight_arguments(weight: WeightSums) -> WeightArguments:
    count, size = weight.partials.shape
    return WeightArguments(weight.partials, count, Aligned(size), weight.layout, weight.out)


def record(builder: Builder, problem: FinishProblem, options: Options) -> None:
    norm = norm_arguments(problem.norm) if problem.norm else None
    weight = weight_arguments(problem.weight) if problem.weight else None
    norm_programs = ceil_div(norm.channels, options.channels) if norm else 0
    weight_programs = ceil_div(weight.size, options.elements) if weight else 0
    launch(
        builder,
        finish,
        (norm_programs + weight_programs, 1),
        options.warps,
        norm=norm,
        weight=weight,
        norm_programs=norm_programs,
        NORM_ROWS=options.norm_rows,
        CHANNELS=options.channels if norm else 0,
        WEIGHT_ROWS=options.weight_rows,
        ELEMENTS=options.elements if weight else 0,
    )


def add_up_sums(builder: Builder, norm: NormSums | None) -> None:
    """Finish a norm, and in the same launch any weight gradient that is waiting."""
    weight, builder.weight_sums = builder.weight_sums, None
    if norm or weight:
        builder.serve(FinishProblem(norm, weight))


def add_up_later(builder: Builder, partials: Tensor, layout: FilterLayout, out: Tensor) -> None:
    """A weight's partial gradients wait for the next norm's sums, which mostly follow at once."""
    add_up_sums(builder, None)
    builder.weight_sums = WeightSums(partials, layout, out)
