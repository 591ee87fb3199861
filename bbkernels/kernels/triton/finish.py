"""Adds up the partial sums that backward kernels left, in a fixed order, and can apply the correction that results.

programs:  | correct a gradient | finish the norms | weight 0 | weight 1 | ...
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr

from ..builder import Builder
from ..chip import Chip
from ..filters import FilterLayout
from ..operands import pixels
from ..problems import FinishProblem, NormSums, WeightSums
from ..runtime.recording import Aligned
from ..sizes import ceil_div, power_of_two
from ..specs import Spec
from .correct import correct_arguments
from .corrections import correct_tile
from .launch import launch
from .norms import inverse_deviation, load_pairs
from .pack_filters import locate
from .prologues import await_inputs, divide, in_order
from .tiles import INTERPRETER_ELEMENTS, elementwise_tiles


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
def add_up_norm(of, channel, ROWS: tl.constexpr, STORES: tl.constexpr):
    """The slope and offset in x that batch statistics add to x's gradient. With STORES, the parameters' gradients."""
    inside = channel < of.channels
    # The kernel's time is all latency, so these loads start before the sums.
    if of.affine is not None:
        scale = tl.load(of.affine + channel, inside, 0.0)
        mean = tl.load(of.affine + 2 * of.pitch + channel, inside, 0.0)
        variance = tl.load(of.affine + 3 * of.pitch + channel, inside, 1.0)
    plains, weighteds = tl.zeros((ROWS, channel.shape[0]), tl.float32), tl.zeros((ROWS, channel.shape[0]), tl.float32)
    for top in range(0, of.rows, ROWS):
        first, second = load_pairs(of.sums, top + tl.arange(0, ROWS), of.rows, channel, of.channels)
        plains += first
        weighteds += second
    plain, weighted = tl.sum(plains, 0), tl.sum(weighteds, 0)
    slope, offset = tl.zeros(channel.shape, tl.float32), tl.zeros(channel.shape, tl.float32)
    if STORES and of.bias is not None:
        tl.store(of.bias + channel, plain, inside)
    if of.affine is not None:
        inverse = inverse_deviation(variance, of.eps)
        if STORES and of.weight is not None:
            tl.store(of.weight + channel, weighted * inverse, inside)
        slope = -scale * inverse * (weighted * inverse * of.per_pixel)
        offset = -scale * plain * of.per_pixel - slope * mean
        # Batch statistics cancel a bias before them.
        plain *= 0.0 if of.BATCH else scale
    if STORES and of.conv_bias is not None:
        tl.store(of.conv_bias + channel, plain, inside)
    return slope, offset


@triton.jit
def add_up_norms(norms, channel, ROWS: tl.constexpr, STORES: tl.constexpr):
    """The correction's terms so far, and those of every norm."""
    slope, offset = tl.zeros(channel.shape, tl.float32), tl.zeros(channel.shape, tl.float32)
    if norms[0].ACCUMULATE:
        slope = tl.load(norms[0].correction + 2 * channel, channel < norms[0].channels, 0.0)
        offset = tl.load(norms[0].correction + 2 * channel + 1, channel < norms[0].channels, 0.0)
    terms = [add_up_norm(norm, channel, ROWS, STORES) for norm in norms]
    for index in tl.static_range(len(terms)):
        slope += terms[index][0]
        offset += terms[index][1]
    return slope, offset


@triton.jit
def finish_norms(norms, kept, program, ROWS: tl.constexpr, CHANNELS: tl.constexpr):
    """Only the first `kept` channels' terms are stored, since the correcting programs are reading the others."""
    channel = program * CHANNELS + tl.arange(0, CHANNELS)
    slope, offset = add_up_norms(norms, channel, ROWS, True)
    if norms[0].correction is not None:
        tl.debug_barrier()  # every warp has read the terms
        tl.store(norms[0].correction + 2 * channel, slope, channel < kept)
        tl.store(norms[0].correction + 2 * channel + 1, offset, channel < kept)


@triton.jit
def correct_last_channels(order, of, norms, kept, program, programs, PIXELS: tl.constexpr, CHANNELS: tl.constexpr):
    """A program adds up the terms of its CHANNELS for itself, and then takes its share of the tiles of pixels."""
    across = ((of.out.channels + CHANNELS - 1) // CHANNELS).to(tl.int32)
    channel = program % across * CHANNELS + tl.arange(0, CHANNELS)
    slope, offset = add_up_norms(norms, kept + channel, 32, False)
    tiles = (of.pixels + PIXELS - 1) // PIXELS
    for tile in range(program // across, tiles, programs // across):
        pixel = in_order(order, tile, tiles) * PIXELS + tl.arange(0, PIXELS)
        correct_tile(of, slope[None, :], offset[None, :], pixel[:, None], channel[None, :])


@triton.jit
def finish(
    order, then, norms, weights, kept, correct_programs, norm_programs,
    PIXELS: tl.constexpr, WIDTH: tl.constexpr, NORM_ROWS: tl.constexpr, CHANNELS: tl.constexpr,
    WEIGHT_ROWS: tl.constexpr, ELEMENTS: tl.constexpr,
):  # fmt: skip
    """A part that is absent has tiles of size 0."""
    await_inputs(order)
    program = tl.program_id(0)
    if program < correct_programs:
        if PIXELS > 0:
            correct_last_channels(order, then, norms, kept, program, correct_programs, PIXELS, WIDTH)
    elif program < correct_programs + norm_programs:
        if CHANNELS > 0:
            finish_norms(norms, kept, program - correct_programs, NORM_ROWS, CHANNELS)
    elif ELEMENTS > 0:
        program -= correct_programs + norm_programs
        for index in tl.static_range(len(weights)):
            if (program >= 0) & (program < weights[index].programs):
                finish_weight(weights[index], program, WEIGHT_ROWS, ELEMENTS)
            program -= weights[index].programs


class NormArguments(NamedTuple):
    """[rows, channels, 2] partial sums of g and g * (x - mean), and the tensors that they fill."""

    sums: Any
    rows: Any
    channels: Any
    affine: Any
    pitch: Any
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
    programs: Any


class Options(NamedTuple):
    """The blocks that a program loads at a time: of a norm's sums, of a weight's, and of the gradient to correct."""

    norm_rows: int
    channels: int
    weight_rows: int
    elements: int
    warps: int
    pixels: int = 0
    width: int = 0
    waves: int = 0  # correcting programs per processor


#: Every correcting program reads all the rows of its channels' sums. Beyond so many, two launches are less work.
MOST_ROWS_TO_CORRECT = 600
#: It takes at least so many pixels for each of those rows, which holds that reading to a quarter of its traffic.
PIXELS_PER_ROW = 6


def configurations(problem: FinishProblem[Spec], chip: Chip) -> list[Options]:
    then = problem.then
    if then and problem.norm_rows * len(problem.norms) > MOST_ROWS_TO_CORRECT:
        return []
    if chip.interpreted:
        channels = problem.norms[0].sums.channels if problem.norms else 0
        size = max((weight.partials.shape[1] for weight in problem.weights), default=0)
        of_norm = power_of_two(problem.norm_rows, 64, least=1), power_of_two(channels, 4096, least=1)
        of_gradient = elementwise_tiles(then.out.pixels, then.out.channels, chip)[0][:2] if then else (0, 0)
        return [Options(*of_norm, 1, power_of_two(size, INTERPRETER_ELEMENTS), 4, *of_gradient, waves=1)]
    of_norm = (1024, 2) if problem.norm_rows > 256 and not then else (256, 4)
    of_weight = (16, 64) if problem.weight_rows > 32 else (4, 256)
    if then:
        width = power_of_two(then.out.channels, 64, least=8)
        sizes = [(4096, 4), (2048, 4), (4096, 2), (2048, 6)]
        return [Options(*of_norm, *of_weight, 8, elements // width, width, waves) for elements, waves in sizes]
    others = [(16, 64, 4), (32, 32, 4), (8, 128, 4), (16, 128, 8), (4, 256, 4)] if problem.weights else []
    return [Options(*of_norm, *of_weight, warps=8), *(Options(*of_norm, *other) for other in others)]


def norm_arguments(norm: NormSums) -> NormArguments:
    out = norm.out
    return NormArguments(
        norm.sums,
        rows=norm.sums.shape[0],
        channels=norm.sums.shape[1],
        affine=norm.affine,
        pitch=0 if norm.affine is None else norm.affine.stride(0),
        eps=norm.eps,
        per_pixel=1 / (norm.count or 1),
        weight=out.weight,
        bias=out.bias,
        conv_bias=out.conv_bias,
        correction=out.correction,
        BATCH=constexpr(norm.count is not None),
        ACCUMULATE=constexpr(out.accumulate),
    )


def weight_arguments(weight: WeightSums, options: Options) -> WeightArguments:
    count, size = weight.partials.shape
    programs = ceil_div(size, options.elements)
    return WeightArguments(weight.partials, count, Aligned(size), weight.layout, weight.out, programs)


def count_correct_programs(problem: FinishProblem, options: Options, chip: Chip) -> int:
    if not problem.then:
        return 0
    shape = problem.then.out.shape
    across = ceil_div(shape[1], options.width)
    least_pixels = max(options.pixels, PIXELS_PER_ROW * problem.norm_rows * len(problem.norms))
    return across * max(1, min(options.waves * chip.processors // across, ceil_div(pixels(shape), least_pixels)))


def record(builder: Builder, problem: FinishProblem, options: Options) -> None:
    norms = tuple(map(norm_arguments, problem.norms))
    weights = tuple(weight_arguments(weight, options) for weight in problem.weights)
    channels = norms[0].channels if norms else 0
    correct_programs = count_correct_programs(problem, options, builder.chip)
    norm_programs = ceil_div(channels, options.channels)
    if problem.then:
        builder.turn_around()
    launch(
        builder,
        finish,
        (correct_programs + norm_programs + sum(weight.programs for weight in weights), 1),
        options.warps,
        then=correct_arguments(problem.then) if problem.then else None,
        norms=norms or None,
        weights=weights or None,
        kept=channels - problem.then.out.shape[1] if problem.then else channels,
        correct_programs=correct_programs,
        norm_programs=norm_programs,
        PIXELS=options.pixels,
        WIDTH=options.width,
        NORM_ROWS=options.norm_rows,
        CHANNELS=options.channels if norms else 0,
        WEIGHT_ROWS=options.weight_rows,
        ELEMENTS=options.elements if weights else 0,
    )
