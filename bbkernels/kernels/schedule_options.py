"""The options of schedules, as implementations that record nothing and return what was chosen."""

from typing import NamedTuple

from .builder import Builder
from .chip import Chip
from .hopper.common import BOTTLENECK, takes
from .operands import Grouping
from .problems import GroupingProblem, StageProblem
from .sizes import ceil_div
from .specs import Spec
from .triton import conv_backward

MEGABYTE = 2**20


def takes_hopper_kernels(problem: GroupingProblem[Spec], chip: Chip) -> bool:
    return problem.weights[0].shape[0] == BOTTLENECK and takes(chip, problem.math, problem.x)


def group_sizes(problem: GroupingProblem[Spec], chip: Chip) -> list[int]:
    """Those that a kernel takes in one pass."""
    bottleneck = problem.weights[0].shape[0]
    larger = [
        size for size in (2, 4) if size <= len(problem.weights) and conv_backward.fits(size, bottleneck, problem.math)
    ]
    return [1, *larger]


def extra_elements(problem: GroupingProblem[Spec], grouping: Grouping) -> float:
    """What a layer moves through DRAM for each pixel, apart from the three passes over its prefix."""
    size = grouping.layers
    bottleneck, shared_prefix = problem.weights[size - 1].shape[:2]
    loads = 2 - 1 / size  # of the bottleneck's gradient: every layer but a group's first needs it twice
    if problem.corrected:
        # A pass of its own reads the gradient and the bottleneck, and writes one. Otherwise each load is of both.
        loads = loads + 3 if grouping.correct_early else 2 * loads
    return loads * bottleneck - (1 - 1 / size) * 3 * shared_prefix


def groupings(problem: GroupingProblem[Spec], chip: Chip) -> list[Grouping]:
    timings = (False, True) if problem.corrected else (False,)
    listed = [Grouping(size, early) for size in group_sizes(problem, chip) for early in timings]
    return [grouping_by_rule(problem, chip), *listed]


def grouping_by_rule(problem: GroupingProblem[Spec], chip: Chip) -> Grouping:
    if takes_hopper_kernels(problem, chip):
        return Grouping(1, correct_early=False)  # `hopper_dense_backward` has been timed, and its challenger has not
    bottleneck, corrected = problem.weights[0].shape[0], problem.corrected
    # Groups of four, and groups that correct on the way in, have registers only for small tiles.
    options = [Grouping(size, correct_early=corrected) for size in group_sizes(problem, chip) if size <= 2]
    if conv_backward.fits(1, bottleneck, problem.math):
        options.append(Grouping(1, correct_early=False))
    if problem.recomputed and problem.x.channels < 2 * bottleneck:  # a second bottleneck would raise the peak of memory
        options = [option for option in options if option.layers == 1]
    return min(options, key=lambda option: extra_elements(problem, option))


def record_grouping(builder: Builder, problem: GroupingProblem, grouping: Grouping) -> Grouping:
    return grouping


class Chunk(NamedTuple):
    """The part of a batch that goes through a stage together, by the memory that it works on: at best, L2."""

    megabytes: int  # 0 for the whole batch


def chunks(problem: StageProblem[Spec], chip: Chip) -> list[Chunk]:
    """Counts cannot tell what stays in L2, so the rule takes the whole batch."""
    whole = problem.x.shape[0] * problem.bytes_per_image
    sizes = [size for size in (16, 32, 48, 64) if problem.bytes_per_image <= size * MEGABYTE < whole]
    return [Chunk(0), *map(Chunk, sizes)]


def record_chunk(builder: Builder, problem: StageProblem, chunk: Chunk) -> int:
    """Chunks are even, so that the last is no sliver."""
    batch = problem.x.shape[0]
    if not chunk.megabytes:
        return batch
    return ceil_div(batch, ceil_div(batch, chunk.megabytes * MEGABYTE // problem.bytes_per_image))
