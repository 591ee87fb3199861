"""The options of schedules, as implementations that record nothing and return what was chosen."""

from typing import NamedTuple

from .builder import Builder
from .chip import Chip
from .operands import Grouping
from .problems import GroupingProblem, StageProblem
from .sizes import ceil_div
from .specs import Spec
from .triton import group_backward

GROUP_SIZES = (1, 2, 4)
MEGABYTE = 2**20


def groupings(problem: GroupingProblem[Spec], chip: Chip) -> list[Grouping]:
    sizes = [size for size in GROUP_SIZES if size <= len(problem.weights)]
    timings = (False, True) if problem.corrected else (False,)
    return [grouping_by_rule(problem, chip), *(Grouping(size, early) for size in sizes for early in timings)]


def grouping_by_rule(problem: GroupingProblem[Spec], chip: Chip) -> Grouping:
    bottleneck = problem.weights[0].shape[0]
    if chip.hopper_kernels and bottleneck == 128 and problem.math in ("bf16", "fp16"):
        return Grouping(1, correct_early=False)  # `hopper_dense_backward` has been timed, and its challenger has not
    if not group_backward.fits(1, bottleneck, problem.math):
        return Grouping(1, correct_early=problem.corrected)
    return Grouping(2 if len(problem.weights) > 1 else 1, False)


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
