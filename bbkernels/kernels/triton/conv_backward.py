"""Input gradient, weight gradient and BN sums from one read of the input, for one convolution or a group of 1x1s.

It serves filters that are small enough for a program to keep its share of each weight's gradient in registers. The
gradient of the result is read as an im2col matrix, a panel of columns at a time, and can be corrected on the way in.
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
from .arguments import CorrectionPrologue, GradientEpilogue, Windows, correction_prologue, gradient_epilogue, windows
from .corrections import corrected, load_terms, rounded
from .epilogues import add_up, store_pairs, store_rows, through_activation
from .launch import launch_pass
from .prologues import (
    as_accumulator,
    await_inputs,
    coefficient,
    in_order,
    load_rows,
    multiply,
    normalize,
    operand,
    rectify,
    within,
)
from .tiles import FULL_PRECISION, INTERPRETER_ELEMENTS, SPARE_SHARED_BYTES, Tiles
from .weight_gradient import load_columns, store_partial


@triton.jit
def count_columns(layer):
    return layer.gradient.TAP_ROWS * layer.gradient.TAP_COLUMNS * layer.gradient.rows.channels


class Coefficients(NamedTuple):
    scale: Any
    shift: Any
    mean: Any


@triton.jit
def load_coefficients(norm, owned):
    return Coefficients(coefficient(norm, 0, owned, 1), coefficient(norm, 1, owned, 1), coefficient(norm, 2, owned, 1))


@triton.jit
def load_weights(layer, channel, panels):
    columns = count_columns(layer)
    row, exists = layer.weight + channel * columns, channel < layer.into.channels
    return [tl.load(row + panel[None, :], exists & (panel[None, :] < columns), 0.0) for panel in panels]


@triton.jit
def load_panels_terms(layer, panels):
    return [load_terms(layer.correction, panel, count_columns(layer)) for panel in panels]


@triton.jit
def zero_panels(owned, panels):
    return [tl.zeros((owned.shape[0], panel.shape[0]), tl.float32) for panel in panels]


@triton.jit
def load_panel(layer, terms, pixel, panel, pixels, MATH: tl.constexpr):
    """[pixels, columns] of the gradient."""
    if layer.correction.terms is None:
        tile = load_columns(layer.gradient, pixel, panel[None, :], pixels, MATH)
    else:
        gradient, correction, column, mine = layer.gradient.rows, layer.correction, panel[None, :], pixel < pixels
        slope, offset = terms
        value = load_rows(gradient, pixel, column, mine)
        value = corrected(value, correction, slope[None, :], offset[None, :], pixel, column, mine)
        value = rounded(value, correction, pixel, column, gradient.data.dtype.element_ty)
        tile = operand(tl.where(mine, value, 0.0), MATH)
    return tile


@triton.jit
def load_input_tile(order, x, tile, channel, pixels, PIXELS: tl.constexpr):
    """Zeros past the last tile."""
    pixel = in_order(order, tile, (pixels + PIXELS - 1) // PIXELS) * PIXELS + tl.arange(0, PIXELS)[None, :]
    return load_rows(x, pixel, channel, within(pixel, pixels))


@triton.jit
def add_to_weight_gradient(layer, totals, gradients, x, norm, MATH: tl.constexpr):
    new_totals = totals
    if layer.partials is not None:
        active = rectify(normalize(x, layer.into.activation, norm.scale, norm.shift), layer.into.activation)
        new_totals = ()
        for i in tl.static_range(len(totals)):
            new_totals += (multiply(operand(active, MATH), gradients[i], totals[i], MATH),)
    return new_totals


@triton.jit
def add_up_in_threads(tile):
    """[channels, pixels] to [channels, 4]. Four threads share a row of a product, each with two of every eight columns.

    So this needs no shuffles, and the four are added up once, after the loop.
    """
    return add_up(add_up(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 8, 4, 2)), 3), 1)


@triton.jit
def input_gradient(layer, weights, gradients, x, norm, sums, pixel, channel, mine, MATH: tl.constexpr):
    """One layer's share of the gradient of a tile of `x`, and its norm's new sums."""
    back = tl.zeros(x.shape, tl.float32)
    for i in tl.static_range(len(weights)):
        back = multiply(weights[i], tl.trans(gradients[i]), back, MATH)
    back, share = through_activation(layer.into, back, x, norm.scale, norm.shift, pixel, channel, mine)
    weighted = back * (x.to(tl.float32) - norm.mean)
    return share, (sums[0] + add_up_in_threads(back), sums[1] + add_up_in_threads(weighted))


@triton.jit
def store_totals(layer, weight_totals, sums, owned, panels):
    channels = layer.into.channels
    if layer.partials is not None:
        for i in tl.static_range(len(panels)):
            store_partial(
                layer.partials, weight_totals[i], owned[:, None], channels, panels[i][None, :], count_columns(layer)
            )
    if layer.into.sums is not None:
        store_pairs(layer.into.sums, tl.program_id(1), owned, channels, add_up(sums[0], 1), add_up(sums[1], 1))


@triton.jit
def conv_backward(
    order, layers, pixels,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, PANELS: tl.constexpr, DEPTH: tl.constexpr, LAST_DEPTH: tl.constexpr,
    MATH: tl.constexpr,
):  # fmt: skip
    """Program (i, j) owns block i of the channels, in every layer, and every j-th tile of pixels.

    Records are never given a local name, which would turn their compile-time fields into run-time values.
    Tiles are [channels, pixels]. Each of the PANELS has DEPTH columns, but for the last.
    """
    await_inputs(order)
    owned = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    panels = ()
    for panel in tl.static_range(PANELS):
        panels += (panel * DEPTH + tl.arange(0, DEPTH if panel < PANELS - 1 else LAST_DEPTH),)
    channel = owned[:, None]
    # Each of these has an entry for every layer.
    weights = [load_weights(layer, channel, panels) for layer in layers]
    terms = [load_panels_terms(layer, panels) for layer in layers]
    norms = [load_coefficients(layer.into.activation, owned) for layer in layers]
    totals = [zero_panels(owned, panels) for layer in layers]
    sums = [(tl.zeros((CHANNELS, 4), tl.float32), tl.zeros((CHANNELS, 4), tl.float32)) for layer in layers]

    tiles = (pixels + PIXELS - 1) // PIXELS
    next_x = load_input_tile(order, layers[0].into.x, tl.program_id(1), channel, pixels, PIXELS)
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        pixel = in_order(order, tile, tiles) * PIXELS + tl.arange(0, PIXELS)
        mine = pixel[None, :] < pixels
        x = as_accumulator(next_x)
        result = None
        new_totals, new_sums = (), ()
        for i in tl.static_range(len(totals)):
            gradients = ()
            for j in tl.static_range(PANELS):
                gradients += (load_panel(layers[i], terms[i][j], pixel[:, None], panels[j], pixels, MATH),)
            new_totals += (add_to_weight_gradient(layers[i], totals[i], gradients, x, norms[i], MATH),)
            # Triton pipelines only the gradients' loads. The next product hides these two, and registers are free now.
            if i == 0 and layers[0].into.ACCUMULATE:
                result = load_rows(layers[0].into.rows, pixel[None, :], channel, mine)
            if i == len(totals) - 1:
                next_x = load_input_tile(order, layers[0].into.x, tile + tl.num_programs(1), channel, pixels, PIXELS)
            share, own_sums = input_gradient(
                layers[i], weights[i], gradients, x, norms[i], sums[i], pixel[None, :], channel, mine, MATH
            )
            new_sums += (own_sums,)
            if layers[0].into.rows.data is not None:
                if result is not None:
                    share += result.to(tl.float32)
                result = share.to(layers[0].into.rows.data.dtype.element_ty)  # which halves its registers
        totals, sums = new_totals, new_sums
        if result is not None:
            store_rows(layers[0].into.rows, result, pixel[None, :], channel, mine)
    for i in tl.static_range(len(totals)):
        store_totals(layers[i], totals[i], sums[i], owned, panels)


class LayerArguments(NamedTuple):
    gradient: Windows
    correction: CorrectionPrologue
    weight: Any  # [channels, taps, outputs]
    into: GradientEpilogue
    partials: Any


def fixed_width(gradient: Windows) -> Windows:
    """With its channels as a compile-time constant. A model has few such widths, and it frees many registers."""
    return gradient._replace(rows=gradient.rows._replace(channels=tl.constexpr(int(gradient.rows.channels))))


#: Each warp keeps 16 channels of every layer's weight gradient. So many columns of those fill its registers.
MOST_COLUMNS = 288
CHANNELS_PER_WARP = 16
WARPS_PER_PROCESSOR = 8  # each has all the registers that a thread can have


def panels_of(columns: int, depth: int) -> tuple[int, int]:
    """How many panels cover the columns, and the depth of the last."""
    count = ceil_div(columns, depth)
    return count, power_of_two(columns - (count - 1) * depth, depth)


def padded_columns(columns: int, depth: int = 64) -> int:
    count, last_depth = panels_of(columns, depth)
    return (count - 1) * depth + last_depth


def fits(layers: int, columns: int, math: str) -> bool:
    """Whether the kernel takes so many layers, each with so many taps times outputs."""
    halves = operand_type(math).itemsize // 2  # a float32 weight needs twice the shared memory
    return math not in FULL_PRECISION and layers * padded_columns(columns) * halves <= MOST_COLUMNS


def depth_of(conv: ConvBackwardProblem[Spec], chip: Chip) -> int:
    """wgmma wants long panels. For mma.sync they are as long as leaves registers for operands and addresses."""
    filter = conv.filter
    if not chip.operands_in_registers:
        return 256
    if filter.size > 1:
        return 32
    return 128 if filter.outputs <= 128 and filter.inputs > 32 else 64


def columns_of(group: GroupProblem[Spec], chip: Chip) -> int:
    conv = group.convs[0]
    return len(group.convs) * padded_columns(conv.filter.size**2 * conv.filter.outputs, depth_of(conv, chip))


def shared_bytes(group: GroupProblem[Spec], count: int, channels: int, chip: Chip) -> tuple[int, int]:
    """For one tile of the gradients, and for the weights."""
    conv, columns = group.convs[0], columns_of(group, chip)
    tensors = 2 if conv.correction else 1
    return count * columns * tensors * conv.gradient.dtype.itemsize, channels * columns * operand_type(
        conv.math
    ).itemsize


def tiles_of(group: GroupProblem[Spec], count: int, channels: int, stages: int, chip: Chip) -> Tiles:
    warps = channels // CHANNELS_PER_WARP
    tiles = Tiles(count, channels, depth_of(group.convs[0], chip), warps, stages, waves=WARPS_PER_PROCESSOR // warps)
    stage_bytes, weight_bytes = shared_bytes(group, count, channels, chip)
    return tiles.within(chip, stage_bytes, weight_bytes - stage_bytes)  # there is one buffer fewer than stages


def channels_by_rule(group: GroupProblem[Spec], chip: Chip) -> int:
    """Each block of channels loads the whole gradient, so narrow blocks must save enough padding to pay for that."""
    conv = group.convs[0]
    channels = conv.filter.inputs
    if channels <= 64:
        return power_of_two(channels, 64, least=32)
    if not chip.operands_in_registers and columns_of(group, chip) > 128:
        return 128  # four warps would each load twice as much of the gradients, and spill
    overhead = 1.25 if conv.correction else 1.1
    two_fit = 2 * (sum(shared_bytes(group, 32, 64, chip)) + SPARE_SHARED_BYTES) <= chip.shared_memory
    return 64 if two_fit and overhead * ceil_div(channels, 64) < 2 * ceil_div(channels, 128) else 128


def pixels_by_rule(group: GroupProblem[Spec], chip: Chip) -> int:
    """The most that spill no registers."""
    conv, layers, columns = group.convs[0], len(group.convs), columns_of(group, chip)
    assert conv.into.x is not None
    is_transition = conv.filter.size == 1 and columns > 128 and not conv.into.accumulate
    if is_transition or conv.into.x.dtype.itemsize > 2 or layers > 2 or (layers > 1 and conv.correction):
        return 16
    if chip.capability >= 120 and columns > 128:  # its compiler needs more registers for the same code
        return 16
    is_light = layers == 1 and columns <= 128 and conv.filter.inputs > 32
    return 64 if is_light and not chip.operands_in_registers else 32


def group_configurations(group: GroupProblem[Spec], chip: Chip) -> list[Tiles]:
    conv, layers = group.convs[0], len(group.convs)
    filter = conv.filter
    if not conv.wants_input or conv.into.x is None or filter.reads_image:
        return []
    if not fits(layers, filter.size**2 * filter.outputs, conv.math) or (filter.size > 1 and conv.correction):
        return []
    if chip.interpreted:
        count = power_of_two(conv.gradient.pixels, INTERPRETER_ELEMENTS // 512)
        return [Tiles(count, power_of_two(filter.inputs, 512), depth=256)]
    count = pixels_by_rule(group, chip)
    shapes = [(count, channels_by_rule(group, chip), 3 if count == 16 else 2)]
    for channels in sorted({power_of_two(filter.inputs, most, least=32) for most in (64, 128)}):
        shapes += [(16, channels, 3), (32, channels, 2), (32, channels, 3)]
        shapes += [(64, channels, 2)] if columns_of(group, chip) <= 128 and channels >= 64 else []
    return [tiles_of(group, *shape, chip) for shape in shapes]


def configurations(problem: ConvBackwardProblem[Spec], chip: Chip) -> list[Tiles]:
    return group_configurations(GroupProblem((problem,)), chip)


def record_group(builder: Builder, group: GroupProblem, tiles: Tiles) -> list[Tensor | None]:
    first = group.convs[0]
    filter, count = first.filter, pixels(first.gradient.shape)
    across = ceil_div(filter.inputs, tiles.channels)
    splits = tiles.weight_splits(count, across, builder.chip)
    layers = tuple(
        LayerArguments(
            fixed_width(windows(conv.gradient, filter.size)),
            correction_prologue(conv.correction),
            weight=builder.packed(conv.filter.weight, filters.backward_layout(conv.filter.weight), conv.math),
            into=gradient_epilogue(conv.into, builder.sums(conv.into, splits)),
            partials=builder.weight_partials(conv.weight_gradient, filters.backward_layout, splits),
        )
        for conv in group.convs
    )
    panels, last_depth = panels_of(filter.size**2 * filter.outputs, tiles.depth)
    launch_pass(
        builder,
        conv_backward,
        (across, splits),
        tiles,
        layers=layers,
        pixels=count,
        PANELS=panels,
        DEPTH=tiles.depth,
        LAST_DEPTH=last_depth,
        MATH=first.math,
    )
    return [layer.into.sums for layer in layers]


def record(builder: Builder, conv: ConvBackwardProblem, tiles: Tiles) -> Tensor | None:
    return record_group(builder, GroupProblem((conv,)), tiles)[0]
