"""A whole dense layer in one kernel, or in training its BN-ReLU-3x3 alone."""

import functools
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from ..builder import Builder
from ..chip import Chip
from ..operands import Activation, Filter, Partials
from ..problems import ConvProblem, StackProblem
from ..runtime.recording import Launch
from ..sizes import ceil_div
from ..specs import Spec
from .common import BOTTLENECK, GROWTH, forward_filter, images, is_bare, is_plain, launch, statistics, takes

KERNEL = "hopper_dense_layer"
ROUND_PIXELS = 112
WIDEST_STRIP = 56
WARPS = 8  # each writes a row of statistics


class Options(NamedTuple):
    widest_strip: int
    ahead: int  # chunks of 64 channels that are prefetched into L2, beyond the stages in shared memory


class Walk(NamedTuple):
    """The batch is a stack of lines. Each block takes `span` lines of one strip, `rows` by `strip` pixels a round."""

    strip: int
    rows: int
    strips: int
    span: int
    blocks: int


@functools.lru_cache(256)
def walk(lines: int, width: int, chip: Chip, widest_strip: int = WIDEST_STRIP) -> Walk:
    """The fewest rounds, and then the fewest pixels loaded. Strips and spans overlap by two, for the 3x3's border."""
    costs = {}
    for strip in range(min(width, 3), min(width, widest_strip) + 1):
        strips = 1 if strip == width else ceil_div(width - 2, strip - 2)
        for waves in (1, 2, 3) if strips > chip.processors // 8 else (1,):
            span = ceil_div(lines, max(1, waves * chip.processors // strips))
            rounds = ceil_div(span + 2, ROUND_PIXELS // strip)
            rows = ceil_div(span + 2, rounds)
            blocks = strips * ceil_div(lines, span)
            duration = ceil_div(blocks, chip.processors) * (rounds + 1)  # starting a block costs about a round
            costs[Walk(strip, rows, strips, span, blocks)] = duration, blocks * rounds * rows * strip
    return min(costs, key=costs.__getitem__)


def conv_configurations(problem: ConvProblem[Spec], chip: Chip) -> list[Options]:
    filter = problem.filter
    fits = problem.before.is_norm_relu and is_plain(filter, 3, GROWTH) and filter.inputs == BOTTLENECK
    if not (fits and is_bare(problem.out) and takes(chip, problem.math, problem.x, problem.out.tensor)):
        return []
    return [Options(WIDEST_STRIP, ahead=0), Options(WIDEST_STRIP, ahead=4), Options(30, ahead=0)]


def stack_configurations(problem: StackProblem[Spec], chip: Chip) -> list[Options]:
    if problem.pool or len(problem.convs) != 2:
        return []
    (narrowing, between), (growing, after) = problem.convs
    narrows = between.is_norm_relu and is_plain(narrowing, 1, BOTTLENECK)
    rest = ConvProblem(problem.x, problem.before, growing, replace(problem.out, after=after), problem.math)
    if not (narrows and conv_configurations(rest, chip)):
        return []
    return [*(Options(WIDEST_STRIP, ahead) for ahead in (4, 0, 8)), Options(30, ahead=4)]


def record_conv(builder: Builder, conv: ConvProblem, options: Options) -> Partials | None:
    return _record(builder, conv, options, None)


def record_stack(builder: Builder, stack: StackProblem, options: Options) -> bool:
    first, (growing, _) = stack.convs
    _record(builder, ConvProblem(stack.x, stack.before, growing, stack.out, stack.math), options, first)
    return True


def _settled_channels(builder: Builder, x: Tensor) -> int:
    """The channels that the launch before this one only reads, if that is the previous whole layer of this block."""
    previous = builder.recording.work[-1] if builder.recording.work else None
    if not isinstance(previous, Launch) or previous.name != KERNEL or previous.argument("narrowing") is None:
        return 0
    (ours,), theirs = builder.recording.refer((x,)), previous.argument("x")
    return previous.argument("channels") if (ours.buffer, ours.offset) == (theirs.buffer, theirs.offset) else 0


def _record(
    builder: Builder, conv: ConvProblem, options: Options, first: tuple[Filter, Activation] | None
) -> Partials | None:
    """`first` is the 1x1 and the activation after it, if the kernel is to apply them too."""
    batch, channels, height, width = conv.x.shape
    path = walk(batch * height, width, builder.chip, options.widest_strip)
    partials = builder.partials(conv.out, WARPS * path.blocks)
    launch(
        builder,
        KERNEL,
        **images(x=conv.x, out=conv.out.tensor),
        **statistics(partials),
        channels=channels,
        settled=_settled_channels(builder, conv.x) if first else 0,
        before=conv.before.affine,
        narrowing=forward_filter(builder, first[0]) if first else None,
        between=first[1].affine if first else None,
        growing=forward_filter(builder, conv.filter),
        lines=batch * height,
        height=height,
        width=width,
        strip=path.strip,
        rows=path.rows,
        strips=path.strips,
        span=path.span,
        backwards=builder.turn_around(),
        ahead=options.ahead,
    )
    return partials
