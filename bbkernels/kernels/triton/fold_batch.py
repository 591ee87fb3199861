"""Merges a batch's partial statistics, and turns them into a norm's affine."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..builder import Builder
from ..chip import Chip
from ..problems import FoldBatchProblem
from ..sizes import ceil_div, power_of_two
from ..specs import Spec
from .launch import launch
from .norms import load_optional, load_pairs, store_affine
from .prologues import await_inputs


@triton.jit
def fold_batch(
    order, moments, partials, counts, rows, first, fresh, affine, channels, weight, bias, eps,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Merge the `fresh` channels from `first` on into `moments`, then fold a norm over all channels.

    `moments` is [channels, 2]. The merge is Chan's, in a fixed order. A program owns CHANNELS.
    """
    await_inputs(order)
    start = tl.program_id(0) * CHANNELS
    channel = start + tl.arange(0, CHANNELS)
    # The kernel's time is all latency, so these loads start before the merge.
    gamma, beta = load_optional(weight, channel, channels, 1.0), load_optional(bias, channel, channels, 0.0)
    mean = tl.load(moments + 2 * channel, channel < first, 0.0)
    variance = tl.load(moments + 2 * channel + 1, channel < first, 0.0)
    if partials is not None:
        seen = tl.zeros((CHANNELS,), tl.float32)
        centre, squares = tl.zeros((CHANNELS,), tl.float32), tl.zeros((CHANNELS,), tl.float32)
        for top in range(0, tl.where(start + CHANNELS > first, rows, 0), ROWS):
            row = top + tl.arange(0, ROWS)
            count = tl.load(counts + row, row < rows, 0.0)[:, None]
            means, spreads = load_pairs(partials, row, rows, channel - first, fresh)
            count = tl.broadcast_to(count, means.shape)
            added = tl.sum(count, 0)
            middle = tl.sum(count * means, 0) / tl.maximum(added, 1.0)
            apart = means - middle[None, :]
            share, step = added / tl.maximum(seen + added, 1.0), middle - centre
            squares += tl.sum(spreads + count * apart * apart, 0) + step * step * seen * share
            centre += step * share
            seen += added
        mean = tl.where(channel < first, mean, centre)
        variance = tl.where(channel < first, variance, squares / tl.maximum(seen, 1.0))
        merged = (channel >= first) & (channel < channels)
        tl.store(moments + 2 * channel, mean, merged)
        tl.store(moments + 2 * channel + 1, variance, merged)
    if affine is not None:
        store_affine(affine, channel, channels, mean, variance, gamma, beta, eps)


class Options(NamedTuple):
    rows: int  # of partial statistics, at a time
    channels: int
    warps: int


def configurations(problem: FoldBatchProblem[Spec], chip: Chip) -> list[Options]:
    if chip.interpreted:
        return [
            Options(power_of_two(problem.rows, 64, least=1), power_of_two(problem.moments.shape[0], 4096, least=1), 4)
        ]
    height = power_of_two(problem.rows, 4096, least=1024)
    by_rule = Options(height, 2, warps=16 if height == 4096 else 8)
    return [by_rule, Options(256, 4, 4), Options(512, 2, 4), Options(1024, 1, 4), Options(1024, 4, 8)]


def record(builder: Builder, fold: FoldBatchProblem, options: Options) -> None:
    fresh, parameters, channels = fold.fresh, fold.parameters, len(fold.moments)
    fresh_channels = fresh.table.shape[1] if fresh else 0
    launch(
        builder,
        fold_batch,
        (ceil_div(channels, options.channels), 1),
        options.warps,
        moments=fold.moments,
        partials=fresh.table if fresh else None,
        counts=fresh.counts if fresh else None,
        rows=fold.rows,
        first=channels - fresh_channels,
        fresh=fresh_channels,
        affine=fold.affine,
        channels=channels,
        weight=parameters.weight if parameters else None,
        bias=parameters.bias if parameters else None,
        eps=float(parameters.eps) if parameters else 0.0,
        ROWS=options.rows,
        CHANNELS=options.channels,
    )
