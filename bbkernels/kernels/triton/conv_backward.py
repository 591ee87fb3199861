"""Both gradients of a convolution whose filter is small enough for a program to keep its share of it."""

import triton
import triton.language as tl
from torch import Tensor

from .. import filters
from ..builder import Builder
from ..chip import Chip
from ..operands import pixels
from ..problems import ConvBackwardProblem
from ..sizes import ceil_div, power_of_two, previous_power_of_two
from ..specs import Spec, operand_type
from .arguments import gradient_epilogue, windows
from .epilogues import add_up, send_back, store_pairs
from .launch import launch_pass
from .prologues import await_inputs, coefficient, in_order, load_rows, multiply, normalize, operand, rectify
from .tiles import FULL_PRECISION, INTERPRETER_ELEMENTS, Tiles
from .weight_gradient import load_columns, store_partial


@triton.jit
def conv_backward(
    order, gradient, weight, into, partials, pixels,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr,
    PREFETCH: tl.constexpr, MATH: tl.constexpr,
):  # fmt: skip
    """Input gradient, weight gradient and BN sums from one read of the input.

    The filter's taps times outputs fit HEAD + TAIL columns, two powers of two, so a program keeps
    its CHANNELS rows of the weight and of its gradient throughout. Tiles are [channels, pixels].
    """
    await_inputs(order)
    channels, before = into.channels, into.activation
    columns = gradient.TAP_ROWS * gradient.TAP_COLUMNS * gradient.rows.channels
    owned = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    channel = owned[:, None]
    scale, shift = coefficient(before, 0, owned, 1), coefficient(before, 1, owned, 1)
    mean = coefficient(before, 2, owned, 1)
    weight += channel * columns
    head = tl.arange(0, HEAD)[None, :]
    head_weight = tl.load(weight + head, (channel < channels) & (head < columns), 0.0)
    head_total = tl.zeros((CHANNELS, HEAD), tl.float32)
    if TAIL > 0:
        tail = HEAD + tl.arange(0, TAIL)[None, :]
        tail_weight = tl.load(weight + tail, (channel < channels) & (tail < columns), 0.0)
        tail_total = tl.zeros((CHANNELS, TAIL), tl.float32)
    plain_sum, weighted_sum = tl.zeros((CHANNELS,), tl.float32), tl.zeros((CHANNELS,), tl.float32)
    tiles = (pixels + PIXELS - 1) // PIXELS
    for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), num_stages=PREFETCH):
        pixel = in_order(order, tile, tiles) * PIXELS + tl.arange(0, PIXELS)
        mine = pixel[None, :] < pixels
        x = load_rows(into.x, pixel[None, :], channel, mine).to(tl.float32)
        head_gradient = load_columns(gradient, pixel[:, None], head, pixels, MATH)
        back = multiply(head_weight, tl.trans(head_gradient), None, MATH)
        if TAIL > 0:
            tail_gradient = load_columns(gradient, pixel[:, None], tail, pixels, MATH)
            back = multiply(tail_weight, tl.trans(tail_gradient), back, MATH)
        if partials is not None:
            active = operand(rectify(normalize(x, before, scale, shift), before), MATH)
            head_total = multiply(active, head_gradient, head_total, MATH)
            if TAIL > 0:
                tail_total = multiply(active, tail_gradient, tail_total, MATH)
        plain, weighted = send_back(into, back, x, scale, shift, mean, pixel[None, :], channel, mine)
        plain_sum += add_up(plain, 1)
        weighted_sum += add_up(weighted, 1)
    if partials is not None:
        store_partial(partials, head_total, channel, channels, head, columns)
        if TAIL > 0:
            store_partial(partials, tail_total, channel, channels, tail, columns)
    if into.sums is not None:
        store_pairs(into.sums, tl.program_id(1), owned, channels, plain_sum, weighted_sum)


MOST_ROW_BYTES = 576  # of the filter's columns for one input channel
#: Pixels, channels, no depth, warps, stages, waves and prefetch.
TILES = [
    Tiles(64, 64, 0, 4, 2, 2, True),
    Tiles(64, 64, 0, 4, 3, 2),
    Tiles(32, 64, 0, 4, 3, 3),
    Tiles(32, 64, 0, 4, 3, 2, True),
    Tiles(64, 128, 0, 8, 2, 1, True),
    Tiles(64, 128, 0, 8, 3, 1),
    Tiles(32, 128, 0, 8, 4, 1, True),
]


def split_columns(columns: int) -> tuple[int, int]:
    """Two powers of two, the second perhaps zero, that cover `columns` with little to spare."""
    head = max(16, previous_power_of_two(columns))
    tail = power_of_two(columns - head, head) if columns > head else 0
    return (2 * head, 0) if tail == head else (head, tail)


def configurations(problem: ConvBackwardProblem[Spec], chip: Chip) -> list[Tiles]:
    filter, x, gradient = problem.filter, problem.into.x, problem.gradient
    if problem.correction or not problem.wants_input or x is None or filter.reads_image:
        return []
    columns, itemsize = sum(split_columns(filter.size**2 * filter.outputs)), operand_type(problem.math).itemsize
    if problem.math in FULL_PRECISION or columns * itemsize > MOST_ROW_BYTES:
        return []
    if chip.interpreted:
        channels = power_of_two(filter.inputs, 512)
        return [Tiles(power_of_two(gradient.pixels, INTERPRETER_ELEMENTS // max(channels, columns)), channels)]

    if problem.math == "tf32":
        by_rule = Tiles(32, 128 if filter.inputs > 64 else 64, warps=8, stages=3)
    elif columns > 192:
        by_rule = Tiles(64, 128, warps=8, stages=2, prefetch=True)
    else:
        by_rule = Tiles(64, 64, warps=4, stages=2, waves=2, prefetch=True)
    if chip.shared_memory < 200_000:
        by_rule = by_rule._replace(pixels=32, channels=64)

    def fitted(tiles: Tiles) -> Tiles:
        stage_bytes = tiles.pixels * (columns * gradient.dtype.itemsize + tiles.channels * x.dtype.itemsize)
        return tiles.within(chip, stage_bytes, fixed_bytes=tiles.channels * (columns + 2 * tiles.pixels) * itemsize)

    return [fitted(tiles) for tiles in [by_rule, *TILES]]


def record(builder: Builder, conv: ConvBackwardProblem, tiles: Tiles) -> Tensor | None:
    filter, count = conv.filter, pixels(conv.gradient.shape)
    across = ceil_div(filter.inputs, tiles.channels)
    splits = tiles.weight_splits(count, across, builder.chip)
    layout = filters.backward_layout(filter.weight)
    partials = builder.weight_partials(conv.weight_gradient, filters.backward_layout, splits)
    sums = builder.sums(conv.into, splits)
    head, tail = split_columns(filter.size**2 * filter.outputs)
    launch_pass(
        builder,
        conv_backward,
        (across, splits),
        tiles,
        gradient=windows(conv.gradient, filter.size),
        weight=builder.packed(filter.weight, layout, conv.math),
        into=gradient_epilogue(conv.into, sums),
        partials=partials,
        pixels=count,
        HEAD=head,
        TAIL=tail,
        PREFETCH=tiles.stages if tiles.prefetch else None,
        MATH=conv.math,
    )
    return sums
