"""What the ranks of a synchronized BN send one another. It is what stock sends, so stock and fused ranks can mix.

forward, all-gather     [2 * channels + 1]    the rank's means, 1 / sqrt(variance + eps), and count of pixels
backward, all-reduce    [2 * channels]        its sums of g, and of g * (x - mean)
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from .. import private

_alone = ContextVar("alone", default=False)


@dataclass(frozen=True)
class Ranks:
    """A process group, as plain data."""

    name: str
    count: int


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Within it this thread sends nothing, as if every rank held its batch. For timing, where ranks are out of step."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def all_gather(message: Tensor, ranks: Ranks) -> Tensor:
    """A row for each rank."""
    if _alone.get():
        return message.repeat(ranks.count, 1)
    group = private.process_group_named(ranks.name)
    gathered = message.new_empty(ranks.count, len(message))
    if private.backend_of(group) == "gloo":
        dist.all_gather(list(gathered), message, group)
    else:
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its older name
        gather(gathered.view(1, -1), message, group)
    return gathered


def all_reduce(sums: Tensor, ranks: Ranks) -> Tensor:
    """`sums` is [rows, channels, 2]. The result is [2, channels], over the rows of every rank."""
    message = torch.sum(sums.transpose(1, 2), 0).contiguous()
    if _alone.get():
        return message * ranks.count
    dist.all_reduce(message.view(-1), dist.ReduceOp.SUM, private.process_group_named(ranks.name))
    return message
