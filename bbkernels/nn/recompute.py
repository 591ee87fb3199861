"""`memory_efficient` for a dense layer that runs on its stock children."""

import itertools

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .. import private
from .obstacles import being_traced


def can_recompute(features: list[Tensor]) -> bool:
    """Tracers and torch.func cannot see through a checkpoint."""
    if private.WHY_UNSUPPORTED or being_traced(features[0]) or private.is_transforming():
        return False
    return torch.is_grad_enabled() and any(feature.requires_grad for feature in features)


def recomputed(modules: list[nn.Module], features: list[Tensor]) -> Tensor:
    """Concatenates and calls the modules in turn, saving nothing but `features`.

    The backward pass calls them again: on copies of the buffers, so that running statistics are updated
    once, and on these very weights, which `functional_call` may have taken out by then.
    """
    states = [(dict(module.named_parameters()), dict(module.named_buffers())) for module in modules]
    calls = itertools.count()

    def call(*parts: Tensor) -> Tensor:
        # The compiler recomputes from its graph instead.
        x = torch.cat(parts, 1)
        again = not torch.compiler.is_dynamo_compiling() and next(calls) > 0
        for module, (weights, buffers) in zip(modules, states, strict=True):
            if again:
                copies = {name: buffer.clone() for name, buffer in buffers.items()}
                x = torch.func.functional_call(module, weights | copies, x)
            else:
                x = module(x)
        return x

    out: Tensor = checkpoint(call, *features, use_reentrant=False)
    return out
