"""The backward passes of a group of 1x1 convolutions that read the same channels, in one pass over those.

A group of one is a single dense layer's 1x1. Each layer's gradient can be corrected as it is loaded.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .. import filters
from ..builder import Builder
from ..chip import Chip
from ..operands import pixels
from ..problems import ConvBackwardProblem, GroupProblem
from ..sizes import ceil_div, power_of_two
from ..specs import Spec, operand_type
from .arguments import AffineRelu, CorrectionPrologue, Rows, affine_relu, correction_prologue, gradient_epilogue, rows
from .conv_backward import split_columns
from .corrections import corrected, load_terms, rounded
from .epilogues import add_up, store_pairs, store_rows
from .launch import launch_pass
from .prologues import await_inputs, coefficient, in_order, load_rows, multiply, normalize, operand, rectify
from .tiles import FULL_PRECISION, INTERPRETER_ELEMENTS, Tiles
from .weight_gradient import store_partial


@triton.jit
def load_weight(layer, channel, channels, column):
    outputs = layer.gradient.channels
    return tl.load(layer.weight + (channel * outputs + column), (channel < channels) & (column < outputs), 0.0)


@triton.jit
def load_constants(layer, owned, channels, head, tail):
    head_weight = load_weight(layer, owned[:, None], channels, head[None, :])
    tail_weight = load_weight(layer, owned[:, None], channels, tail[None, :])
    scale, shift = coefficient(layer.before, 0, owned, 1), coefficient(layer.before, 1, owned, 1)
    return head_weight, tail_weight, scale, shift, coefficient(layer.before, 2, owned, 1)


@triton.jit
def zero_totals(owned, head, tail):
    """The two parts of a weight's gradient, and a norm's two sums."""
    head_total = tl.zeros((owned.shape[0], head.shape[0]), tl.float32)
    tail_total = tl.zeros((owned.shape[0], tail.shape[0]), tl.float32)
    return head_total, tail_total, tl.zeros(owned.shape, tl.float32), tl.zeros(owned.shape, tl.float32)


@triton.jit
def load_gradient(layer, pixel, column, pixels, MATH: tl.constexpr):
    """[pixels, columns], corrected."""
    mine = pixel < pixels
    gradient = load_rows(layer.gradient, pixel, column[None, :], mine)
    if layer.correction.terms is not None:
        slope, offset = load_terms(layer.correction, column, layer.gradient.channels)
        value = corrected(gradient, layer.correction, slope[None, :], offset[None, :], pixel, column[None, :], mine)
        value = rounded(value, layer.correction, pixel, column[None, :], layer.gradient.data.dtype.element_ty)
        gradient = tl.where(mine, value, 0.0)
    return operand(gradient, MATH)


@triton.jit
def layer_backward(layer, constants, totals, inputs, pixel, pixels, head, tail, TAIL: tl.constexpr, MATH: tl.constexpr):
    """One layer's share of the gradient of a tile of `inputs`, and its new totals."""
    head_weight, tail_weight, scale, shift, mean = constants
    head_total, tail_total, plain_sum, weighted_sum = totals
    gradient = load_gradient(layer, pixel, head, pixels, MATH)
    back = multiply(head_weight, tl.trans(gradient), None, MATH)
    normalized = normalize(inputs, layer.before, scale, shift)
    active = operand(rectify(normalized, layer.before), MATH)
    if layer.partials is not None:
        head_total = multiply(active, gradient, head_total, MATH)
    if TAIL > 0:
        tail_gradient = load_gradient(layer, pixel, tail, pixels, MATH)
        back = multiply(tail_weight, tl.trans(tail_gradient), back, MATH)
        if layer.partials is not None:
            tail_total = multiply(active, tail_gradient, tail_total, MATH)
    back = tl.where(normalized <= 0, 0.0, back)
    plain_sum += add_up(back, 1)
    weighted_sum += add_up(back * (inputs - mean), 1)
    return back * scale, (head_total, tail_total, plain_sum, weighted_sum)


@triton.jit
def store_totals(layer, totals, owned, channels, head, tail, TAIL: tl.constexpr):
    head_total, tail_total, plain_sum, weighted_sum = totals
    if layer.partials is not None:
        store_partial(layer.partials, head_total, owned[:, None], channels, head[None, :], layer.gradient.channels)
        if TAIL > 0:
            store_partial(layer.partials, tail_total, owned[:, None], channels, tail[None, :], layer.gradient.channels)
    if layer.sums is not None:
        store_pairs(layer.sums, tl.program_id(1), owned, channels, plain_sum, weighted_sum)


@triton.jit
def group_backward(
    order, layers, x, out, channels, pixels,
    ACCUMULATE: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr,
    PREFETCH: tl.constexpr, MATH: tl.constexpr,
):  # fmt: skip
    """Program (i, j) owns block i of the channels, in every layer, and every j-th tile of pixels.

    A layer's outputs fit HEAD + TAIL columns, two powers of two. Tiles are [channels, pixels].
    """
    await_inputs(order)
    owned = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    head = tl.arange(0, HEAD)
    tail = HEAD + tl.arange(0, TAIL if TAIL > 0 else 1)
    constants = [load_constants(layer, owned, channels, head, tail) for layer in layers]
    totals = [zero_totals(owned, head, tail) for layer in layers]
    tiles = (pixels + PIXELS - 1) // PIXELS
    for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), num_stages=PREFETCH):
        pixel = in_order(order, tile, tiles) * PIXELS + tl.arange(0, PIXELS)
        mine = pixel[None, :] < pixels
        inputs = load_rows(x, pixel[None, :], owned[:, None], mine).to(tl.float32)
        result = tl.zeros((CHANNELS, PIXELS), tl.float32)
        new_totals = ()
        for i in tl.static_range(len(layers)):
            share, own_totals = layer_backward(
                layers[i], constants[i], totals[i], inputs, pixel[:, None], pixels, head, tail, TAIL, MATH
            )
            result += share
            new_totals += (own_totals,)
        totals = new_totals
        if ACCUMULATE:
            result += load_rows(out, pixel[None, :], owned[:, None], mine).to(tl.float32)
        store_rows(out, result, pixel[None, :], owned[:, None], mine)
    for i in tl.static_range(len(layers)):
        store_totals(layers[i], totals[i], owned, channels, head, tail, TAIL)


class LayerArguments(NamedTuple):
    gradient: Rows
    correction: CorrectionPrologue
    weight: Any  # [channels, outputs]
    before: AffineRelu
    sums: Any
    partials: Any


MOST_ROW_BYTES = 1024
OVERRIDE: list = []


def fits(layers: int, outputs: int, math: str) -> bool:
    """Whether a program can keep its share of so many layers' weight gradients."""
    row_bytes = layers * sum(split_columns(outputs)) * operand_type(math).itemsize
    return math not in FULL_PRECISION and row_bytes <= MOST_ROW_BYTES


def configurations(problem: GroupProblem[Spec], chip: Chip) -> list[Tiles]:
    first = problem.convs[0]
    filter, into = first.filter, first.into
    if filter.size != 1 or not (into.activation.is_norm_relu and into.tensor) or into.addend:
        return []
    if not fits(len(problem.convs), filter.outputs, first.math):
        return []
    if chip.interpreted:
        channels = power_of_two(filter.inputs, 512)
        return [Tiles(power_of_two(first.gradient.pixels, INTERPRETER_ELEMENTS // max(channels, 512)), channels)]
    return OVERRIDE or [Tiles(16, 128, 0, 8, 2, 1, True)]


def single_configurations(problem: ConvBackwardProblem[Spec], chip: Chip) -> list[Tiles]:
    return configurations(GroupProblem((problem,)), chip)


def record(builder: Builder, group: GroupProblem, tiles: Tiles) -> list[Tensor | None]:
    first = group.convs[0]
    count, channels = pixels(first.gradient.shape), first.filter.inputs
    across = ceil_div(channels, tiles.channels)
    splits = tiles.weight_splits(count, across, builder.chip)
    layers = tuple(
        LayerArguments(
            rows(conv.gradient),
            correction_prologue(conv.correction),
            weight=builder.packed(conv.filter.weight, filters.backward_layout(conv.filter.weight), conv.math),
            before=affine_relu(conv.into.activation),
            sums=builder.sums(conv.into, splits),
            partials=builder.weight_partials(conv.weight_gradient, filters.backward_layout, splits),
        )
        for conv in group.convs
    )
    into = gradient_epilogue(first.into, None)
    head, tail = split_columns(first.filter.outputs)
    launch_pass(
        builder,
        group_backward,
        (across, splits),
        tiles,
        layers=layers,
        x=into.x,
        out=into.rows,
        channels=into.channels,
        pixels=count,
        ACCUMULATE=first.into.accumulate,
        HEAD=head,
        TAIL=tail,
        PREFETCH=tiles.stages if tiles.prefetch else None,
        MATH=first.math,
    )
    return [layer.sums for layer in layers]


def record_single(builder: Builder, conv: ConvBackwardProblem, tiles: Tiles) -> Tensor | None:
    return record(builder, GroupProblem((conv,)), tiles)[0]
