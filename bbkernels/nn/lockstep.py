"""Keeps DDP's all-reduces in the same order among SyncBatchNorm's on every rank, whichever layers each rank fuses.

DDP sends a bucket as soon as its gradients are ready. A fused op has all of its gradients ready at once, and stock
layers have them one by one, so a rank that falls back would send its buckets earlier, between other collectives. Here
every rank holds a container's gradients back until its backward pass is over. The two kinds of collective share a
stream, so they would hardly have overlapped.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import private
from .known import known, layer_base
from .reader import Children


def layers_in(children: Children) -> Iterator[nn.Module]:
    """Those that could be fused. A module that we do not know runs alike on every rank."""
    for _, child in children:
        if layer_base(type(child)):
            yield child
        elif known(type(child)).kind != "unknown":
            yield from layers_in(private.children_of(child))


def has_sync_norms(children: Children) -> bool:
    return any(isinstance(layer, nn.SyncBatchNorm) for layer in layers_in(children))


class Hold(torch.autograd.Function):
    """One more path to each parameter, which autograd waits for. It runs nodes last made first, so this one is late."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return parameters[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[None, ...]:
        return (None,) * ctx.count


class Attach(torch.autograd.Function):
    """Makes a `Hold` part of the output's graph."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, hold: Tensor) -> Tensor:
        return out.detach()  # not `out` itself, which would count as a view, and refuse a ReLU in place

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


def hold_gradients(children: Children) -> Tensor | None:
    """Called before the children run."""
    if not (torch.is_grad_enabled() and private.inside_ddp()) or private.is_transforming():
        return None
    parameters = [one for layer in layers_in(children) for one in layer.parameters() if one.requires_grad]
    hold: Tensor | None = Hold.apply(*parameters) if parameters else None
    return hold


def attached(out: Any, hold: Tensor | None) -> Any:
    return Attach.apply(out, hold) if hold is not None and isinstance(out, Tensor) else out
