"""VGG's 3x3 convolutions of 64 or 128 channels: alone, with a pool, as the whole first stage, or transposed."""

import enum
from dataclasses import replace
from typing import Any

from torch import Tensor

from .. import filters
from ..builder import Builder
from ..chip import Chip
from ..composite import NO_OPTIONS
from ..geometry import HALVING, ONE_PIXEL
from ..operands import IDENTITY, PACKED_PIXEL, Activation, Filter, GradientSink, Partials
from ..problems import ConvProblem, InputGradientProblem, StackProblem, UnpoolProblem
from ..sizes import ceil_div
from ..specs import Spec
from ..triton.pack_image import packed_image
from .common import forward_filter, images, launch, split_count, statistics, takes

TILE_ROWS, TILE_COLUMNS = 16, 8
BLOCK_CHANNELS = 64
WARPGROUPS = 2  # each takes tiles of its own, and writes a row of statistics or sums
#: The arguments that only some modes use.
UNUSED = (
    images(saved=None)
    | statistics(None)
    | dict.fromkeys(["bias", "winners", "first_weight", "first_bias", "first_affine"])
)


class Mode(enum.IntEnum):
    """As in halo_conv.cu."""

    STORE = 0
    POOL = 1
    GRADIENT = 2
    FROM_IMAGE = 3


def _fits(filter: Filter[Spec], transposed: bool = False) -> bool:
    inputs, outputs = (filter.outputs, filter.inputs) if transposed else (filter.inputs, filter.outputs)
    return (filter.size, filter.stride) == (3, 1) and inputs in (64, 128) and outputs in (64, 128, 192, 256)


def conv_configurations(problem: ConvProblem[Spec], chip: Chip) -> list[None]:
    fits = _fits(problem.filter) and not problem.out.dropout
    return NO_OPTIONS if fits and takes(chip, problem.math, problem.x, problem.out.tensor) else []


def stack_configurations(problem: StackProblem[Spec], chip: Chip) -> list[None]:
    (first, between), (last, _) = problem.convs[0], problem.convs[-1]
    pool = problem.pool
    if not (pool and pool.window == HALVING and _fits(last) and takes(chip, problem.math, problem.out.tensor)):
        return []
    if len(problem.convs) == 1:
        return NO_OPTIONS if takes(chip, problem.math, problem.x) else []
    from_image = first.size == 3 and first.inputs <= PACKED_PIXEL and problem.before.identity and between.relu
    return NO_OPTIONS if from_image and last.inputs == last.outputs == 64 and not pool.winners else []


def gradient_configurations(problem: InputGradientProblem[Spec], chip: Chip) -> list[None]:
    into = problem.into
    fits = _fits(problem.filter, transposed=True) and into.tensor and not into.accumulate
    return NO_OPTIONS if fits and takes(chip, problem.math, problem.gradient, into.tensor, into.x) else []


def fills_tiles(problem: ConvProblem[Spec] | StackProblem[Spec] | InputGradientProblem[Spec], chip: Chip) -> bool:
    """The tiles must be nearly full, or cuDNN is faster. At 64 channels it is weak, so less will do."""
    filter = problem.convs[-1][0] if isinstance(problem, StackProblem) else problem.filter
    height, width = (problem.gradient if isinstance(problem, InputGradientProblem) else problem.x).shape[2:]
    covered = ceil_div(height, TILE_ROWS) * TILE_ROWS * ceil_div(width, TILE_COLUMNS) * TILE_COLUMNS
    return height * width >= (0.6 if filter.inputs == filter.outputs == 64 else 0.9) * covered


def record_conv(builder: Builder, conv: ConvProblem, _: None) -> Partials | None:
    x = builder.activated(conv.x, conv.before)
    partials = builder.partials(conv.out, WARPGROUPS * _splits(x.shape, conv.filter.outputs, builder.chip))
    _launch_forward(builder, Mode.STORE, conv, **images(x=x), **statistics(partials))
    return partials


def record_stack(builder: Builder, stack: StackProblem, _: None) -> bool:
    (first, between), (last, after) = stack.convs[0], stack.convs[-1]
    conv = ConvProblem(stack.x, stack.before, last, replace(stack.out, after=after), stack.math)
    if len(stack.convs) == 1:
        assert stack.pool is not None
        x = builder.activated(stack.x, stack.before)
        _launch_forward(builder, Mode.POOL, conv, **images(x=x), winners=stack.pool.winners)
        return True
    image = packed_image(builder, stack.x, IDENTITY, first)
    _launch_forward(
        builder,
        Mode.FROM_IMAGE,
        conv,
        x=image,
        x_pitch=image.shape[3],
        first_weight=forward_filter(builder, first),
        first_bias=builder.bias(first),
        first_affine=between.affine,
    )
    return True


def record_gradient(builder: Builder, conv: InputGradientProblem, _: None) -> Tensor | None:
    into, filter = conv.into, conv.filter
    if into.addend is not None:  # which the kernel's epilogue does not take
        bare = builder.image(into.shape)
        record_gradient(builder, replace(conv, into=GradientSink(into.shape, bare)), None)
        return builder.serve(UnpoolProblem(bare, None, ONE_PIXEL, into))
    sums = builder.sums(into, WARPGROUPS * _splits(into.shape, filter.inputs, builder.chip))
    _launch(
        builder,
        Mode.GRADIENT,
        into.shape,
        filter.inputs,
        into.activation,
        **images(x=conv.gradient, out=into.tensor, saved=None if into.activation.identity else into.x),
        inputs=filter.outputs,
        weight=builder.packed(filter.weight, filters.backward_layout(filter.weight), conv.math),
        partials=sums,
    )
    return sums


def _splits(shape: tuple[int, ...], outputs: int, chip: Chip) -> int:
    batch, _, height, width = shape
    tiles = batch * ceil_div(height, TILE_ROWS) * ceil_div(width, TILE_COLUMNS)
    return split_count(ceil_div(tiles, WARPGROUPS), outputs // BLOCK_CHANNELS, chip)


def _launch_forward(builder: Builder, mode: Mode, conv: ConvProblem, **arguments: Any) -> None:
    filter = conv.filter
    _launch(
        builder,
        mode,
        conv.x.shape,
        filter.outputs,
        conv.out.after,
        **images(out=conv.out.tensor),
        inputs=filter.inputs,
        weight=forward_filter(builder, filter),
        bias=builder.bias(filter),
        **arguments,
    )


def _launch(
    builder: Builder, mode: Mode, shape: tuple[int, ...], outputs: int, activation: Activation, **arguments: Any
) -> None:
    batch, _, height, width = shape
    launch(
        builder,
        "hopper_halo_conv",
        **(UNUSED | arguments),
        mode=mode,
        outputs=outputs,
        affine=activation.affine,
        relu=activation.relu,
        batch=batch,
        height=height,
        width=width,
        splits=_splits(shape, outputs, builder.chip),
        backwards=builder.turn_around(),
    )
