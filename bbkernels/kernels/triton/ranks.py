"""A synchronized BN's arithmetic on either side of its collectives (collectives.py). A program owns CHANNELS."""

import triton
import triton.language as tl
from torch import Tensor

from .. import collectives
from ..builder import Builder
from ..operands import NormGradients, NormParameters, Synchronized
from ..sizes import ceil_div
from .launch import launch
from .norms import inverse_deviation, load_optional, store_affine
from .prologues import await_inputs

CHANNELS = 256


@triton.jit
def write_message(order, moments, message, channels, count, eps, CHANNELS: tl.constexpr):
    await_inputs(order)
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    inside = channel < channels
    tl.store(message + channel, tl.load(moments + 2 * channel, inside, 0.0), inside)
    variance = tl.load(moments + 2 * channel + 1, inside, 1.0)
    tl.store(message + channels + channel, inverse_deviation(variance, eps), inside)
    tl.store(message + 2 * channels, count, tl.program_id(0) == 0)


@triton.jit
def fold_ranks(order, gathered, ranks, channels, affine, total, weight, bias, eps, CHANNELS: tl.constexpr):
    """Merges the ranks' statistics by Chan's formula, in the same order on every rank."""
    await_inputs(order)
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    seen = tl.zeros((), tl.float32)
    mean, squares = tl.zeros((CHANNELS,), tl.float32), tl.zeros((CHANNELS,), tl.float32)
    for rank in range(ranks):
        message = gathered + rank * (2 * channels + 1)
        count = tl.load(message + 2 * channels)
        present = channel < tl.where(count > 0, channels, 0)
        step = tl.load(message + channel, present, 0.0) - mean
        inverse = tl.load(message + channels + channel, present, 1.0)
        variance = tl.maximum(tl.div_rn(1.0, inverse * inverse) - eps, 0.0, propagate_nan=tl.PropagateNan.ALL)
        share = tl.div_rn(count, tl.maximum(seen + count, 1.0))
        squares += variance * count + step * step * seen * share
        mean += step * share
        seen += count
    gamma, beta = load_optional(weight, channel, channels, 1.0), load_optional(bias, channel, channels, 0.0)
    store_affine(affine, channel, channels, mean, squares / tl.maximum(seen, 1.0), gamma, beta, eps)
    tl.store(total, seen, tl.program_id(0) == 0)


@triton.jit
def finish_ranks(
    order, sums, channels, affine, eps, message, total, correction, conv_bias,
    ACCUMULATE: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """`sums` is [2, channels], over every rank."""
    await_inputs(order)
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    inside = channel < channels
    scale = tl.load(affine + channel, inside, 0.0)
    mean = tl.load(affine + 2 * channels + channel, inside, 0.0)
    variance = tl.load(affine + 3 * channels + channel, inside, 1.0)
    factor = -scale / tl.maximum(tl.load(total), 1.0)
    at_mean = factor * tl.load(sums + channel, inside, 0.0)
    slope = factor * tl.load(sums + channels + channel, inside, 0.0) / (variance + eps)
    if conv_bias is not None:
        # The correction, summed over this rank's pixels. Only over all ranks does it cancel the rest.
        own_mean, own_count = tl.load(message + channel, inside, 0.0), tl.load(message + 2 * channels)
        so_far = tl.load(conv_bias + channel, inside, 0.0).to(tl.float32)
        tl.store(conv_bias + channel, so_far + own_count * (slope * (own_mean - mean) + at_mean), inside)
    if correction is not None:
        offset = at_mean - slope * mean
        if ACCUMULATE:
            slope += tl.load(correction + 2 * channel, inside, 0.0)
            offset += tl.load(correction + 2 * channel + 1, inside, 0.0)
        tl.debug_barrier()  # every warp has read the terms
        tl.store(correction + 2 * channel, slope, inside)
        tl.store(correction + 2 * channel + 1, offset, inside)


def launch_over(builder: Builder, kernel, channels: int, **arguments) -> None:
    launch(builder, kernel, (ceil_div(channels, CHANNELS), 1), channels=channels, CHANNELS=CHANNELS, **arguments)


def record_gather(builder: Builder, sync: Synchronized) -> Tensor:
    gathered = builder.table(sync.ranks.count, len(sync.message))
    return builder.call(collectives.all_gather, gathered, sync.message, sync.ranks)


def record_fold(
    builder: Builder, moments: Tensor, count: int, norm: NormParameters, affine: Tensor, sync: Synchronized
) -> None:
    channels, eps = len(moments), float(norm.eps)
    launch_over(builder, write_message, channels, moments=moments, message=sync.message, count=float(count), eps=eps)
    launch_over(
        builder,
        fold_ranks,
        channels,
        gathered=record_gather(builder, sync),
        ranks=sync.ranks.count,
        affine=affine,
        total=sync.total,
        weight=norm.weight,
        bias=norm.bias,
        eps=eps,
    )


def record_finish(
    builder: Builder, sums: Tensor, affine: Tensor, eps: float, sync: Synchronized, out: NormGradients
) -> None:
    channels = affine.shape[1]
    assert affine.stride(0) == channels, "a synchronized norm is finished whole"
    launch_over(
        builder,
        finish_ranks,
        channels,
        sums=builder.call(collectives.all_reduce, builder.table(2, channels), sums, sync.ranks),
        affine=affine,
        eps=float(eps),
        message=sync.message,
        total=sync.total,
        correction=out.correction,
        conv_bias=out.conv_bias,
        ACCUMULATE=out.accumulate,
    )
