"""DenseNet's 7x7 stem: bare with statistics, or with its BN, ReLU and max pool."""

from typing import NamedTuple

from torch import Tensor

from ..builder import Builder
from ..chip import Chip
from ..geometry import STEM_POOL
from ..operands import PACKED_PIXEL, Partials
from ..problems import ConvProblem, StackProblem
from ..sizes import ceil_div
from ..specs import Spec
from ..triton.pack_image import packed_image
from .common import forward_filter, images, is_bare, launch, statistics, takes

BLOCKS_PER_PROCESSOR = 3
MOST_ROWS = 15  # whose lines of the image fit in shared memory
STRIP_COLUMNS, POOLED_STRIP_COLUMNS = 64, 31


class Options(NamedTuple):
    most_rows: int  # of the convolution's result, in one item of work


def conv_configurations(problem: ConvProblem[Spec], chip: Chip) -> list[Options]:
    filter = problem.filter
    fits = (filter.size, filter.stride, filter.outputs) == (7, 2, 64) and filter.inputs <= PACKED_PIXEL
    if not (fits and filter.bias is None and is_bare(problem.out) and takes(chip, problem.math, problem.out.tensor)):
        return []
    return [Options(MOST_ROWS), Options(9)]


def stack_configurations(problem: StackProblem[Spec], chip: Chip) -> list[Options]:
    pool, (_, after) = problem.pool, problem.convs[0]
    fits = pool and pool.window == STEM_POOL and not pool.winners and len(problem.convs) == 1 and after.is_norm_relu
    return conv_configurations(problem.first_conv(), chip) if fits else []


def record_conv(builder: Builder, conv: ConvProblem, options: Options) -> Partials | None:
    return _record(builder, conv, options, None)


def record_stack(builder: Builder, stack: StackProblem, options: Options) -> bool:
    ((_, after),) = stack.convs
    _record(builder, stack.first_conv(), options, after.affine)
    return True


def _record(builder: Builder, conv: ConvProblem, options: Options, affine: Tensor | None) -> Partials | None:
    """With an `affine` the kernel applies it and a ReLU, and pools."""
    pools = affine is not None
    image = packed_image(builder, conv.x, conv.before, conv.filter)
    batch, _, height, width = conv.filter.output_shape(conv.x.shape)

    # An item is a band of the output's rows in one strip. Bands are even, and short enough to keep all blocks busy.
    rows, columns = conv.out.tensor.shape[2:]
    most_blocks = BLOCKS_PER_PROCESSOR * builder.chip.processors
    strips = batch * ceil_div(columns, POOLED_STRIP_COLUMNS if pools else STRIP_COLUMNS)
    tallest = min(options.most_rows // 2 if pools else options.most_rows, ceil_div(strips * rows, most_blocks))
    band = ceil_div(rows, ceil_div(rows, tallest))
    blocks = min(most_blocks, strips * ceil_div(rows, band))

    partials = builder.partials(conv.out, blocks)
    builder.backwards = False  # this kernel only goes forwards
    launch(
        builder,
        "hopper_stem",
        **images(out=conv.out.tensor),
        **statistics(partials),
        image=image,
        image_height=image.shape[2],
        image_width=image.shape[3],
        weight=forward_filter(builder, conv.filter),
        affine=affine,
        batch=batch,
        height=height,
        width=width,
        band=band,
        blocks=blocks,
    )
    return partials
