"""A dense layer's BN-ReLU-1x1, with the statistics of its result."""

from ..builder import Builder
from ..chip import Chip
from ..composite import NO_OPTIONS
from ..operands import Partials, pixels
from ..problems import ConvProblem
from ..sizes import ceil_div
from ..specs import Spec
from .common import BOTTLENECK, forward_filter, images, is_bare, is_plain, launch, split_count, statistics, takes

TILE_PIXELS = 128
STATISTICS_PER_BLOCK = 4


def configurations(problem: ConvProblem[Spec], chip: Chip) -> list[None]:
    fits = problem.before.is_norm_relu and is_plain(problem.filter, 1, BOTTLENECK) and is_bare(problem.out)
    return NO_OPTIONS if fits and takes(chip, problem.math, problem.x, problem.out.tensor) else []


def record(builder: Builder, conv: ConvProblem, _: None) -> Partials | None:
    count = pixels(conv.x.shape)
    blocks = split_count(ceil_div(count, TILE_PIXELS), 1, builder.chip)
    partials = builder.partials(conv.out, STATISTICS_PER_BLOCK * blocks)
    launch(
        builder,
        "hopper_bottleneck",
        **images(x=conv.x, out=conv.out.tensor),
        **statistics(partials),
        channels=conv.x.shape[1],
        before=conv.before.affine,
        weight=forward_filter(builder, conv.filter),
        pixels=count,
        blocks=blocks,
        backwards=builder.turn_around(),
    )
    return partials
