"""Reads and updates the running statistics of many norms in one launch."""

import triton
import triton.language as tl

from ..builder import Builder
from ..jobs import Jobs
from ..sizes import ceil_div
from .launch import launch
from .norms import load_optional, store_affine
from .prologues import await_inputs, pick


@triton.jit
def fold_running(order, affine, channels, mean, variance, eps, weight, bias, CHANNELS: tl.constexpr):
    """The affines of many norms from their running statistics. Program (i, j) works on norm j."""
    await_inputs(order)
    job, channel = tl.program_id(1), tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    count = pick(channels, job)
    store_affine(
        pick(affine, job), channel, count,
        load_optional(pick(mean, job), channel, count, 0.0),
        load_optional(pick(variance, job), channel, count, 1.0),
        load_optional(None if weight is None else pick(weight, job), channel, count, 1.0),
        load_optional(None if bias is None else pick(bias, job), channel, count, 0.0),
        pick(eps, job),
    )  # fmt: skip


@triton.jit
def blend(running, batch, share, inside):
    old = tl.load(running, inside).to(tl.float32)
    tl.store(running, (1.0 - share) * old + share * batch, inside)


@triton.jit
def update_running(order, affine, channels, mean, variance, counter, momentum, unbias, total, CHANNELS: tl.constexpr):
    """Program (0, j) updates norm j. A negative momentum asks for the cumulative average.

    The factor that unbiases the variance is given, or follows from the `total` count of pixels in memory.
    """
    await_inputs(order)
    job = tl.program_id(1)
    count, steps = pick(channels, job), tl.load(pick(counter, job)) + 1
    share = tl.load(pick(momentum, job))
    share = tl.where(share < 0, 1.0 / steps.to(tl.float32), share)
    if total is not None:
        pixels = tl.load(pick(total, job))
        factor = pixels / (pixels - 1.0)
    else:
        factor = pick(unbias, job)
    for start in range(0, count, CHANNELS):
        channel = start + tl.arange(0, CHANNELS)
        batch, inside = pick(affine, job) + 2 * count + channel, channel < count
        blend(pick(mean, job) + channel, tl.load(batch, inside), share, inside)
        unbiased = tl.load(batch + count, inside) * factor
        blend(pick(variance, job) + channel, unbiased, share, inside)
    tl.debug_barrier()  # every warp has read the counter
    tl.store(pick(counter, job), steps)


def record_folds(builder: Builder, jobs: Jobs) -> None:
    width = 4096 if builder.chip.interpreted else 256
    for count, fields in jobs.batches():
        launch(builder, fold_running, (ceil_div(max(fields["channels"]), width), count), **fields, CHANNELS=width)


def record_updates(builder: Builder, jobs: Jobs) -> None:
    for count, fields in jobs.batches():
        launch(builder, update_running, (1, count), warps=8, **fields, CHANNELS=1024)
