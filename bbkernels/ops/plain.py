"""An op in differentiable PyTorch operators, for gradients of gradients."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels import functional
from .named_tensors import Operands
from .outline import Outline
from .steps import Block, Conv, MaxPool, Step


def compute(outline: Outline, tensors: Mapping[Any, Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The op's outputs."""
    operands = Operands(outline, tensors, tensors["affines"])
    maps: list[Tensor] = []

    def run(step: Step, x: Tensor) -> Tensor:
        if isinstance(step, Block):
            for layer in step.layers:
                new = x
                for conv in layer.convs:
                    new = run(conv, new)
                if dropout := operands.dropout(layer):
                    new = new * dropout.keep * dropout.scale
                x = torch.cat([x, new], 1)
            return x
        if norm := step.norm:
            mean, variance = (None, None) if norm.batch else (tensors[norm.mean], tensors[norm.variance])
            parameters = operands.parameters(norm)
            x = torch.batch_norm(
                x, parameters.weight, parameters.bias, mean, variance, norm.batch, 0.0, norm.eps, False
            )
        if step.relu:
            x = x.relu()
        if step.tapped:
            maps.append(x)
        if isinstance(step, Conv):
            filter = operands.filter(step)
            bias = None if filter.bias is None else filter.bias.to(dtype)
            return functional.convolve_with_border(x.to(dtype), filter.weight.to(dtype), bias, filter.geometry)
        if isinstance(step, MaxPool):
            return functional.max_pool(x, step.window)[0]
        return functional.average(x, step.window)

    x = tensors["x"]
    with torch.enable_grad(), torch.autocast(x.device.type, enabled=False):
        for step in outline.steps:
            x = run(step, x)
    return [*maps, x]


def gradients(
    outline: Outline, tensors: Mapping[Any, Tensor], given: Sequence[Tensor | None], dtype: torch.dtype
) -> dict[Any, Tensor]:
    """Of the input, as "x", and of the wanted slots, except those that have been frozen since the forward pass.

    `given` has the gradient of each output, or None.
    """
    if outline.synchronized:
        raise NotImplementedError("SyncBatchNorm has no gradient of a gradient, and takes no batched or dual gradient")
    create_graph = torch.is_grad_enabled()
    wanted: list[Any] = list(outline.wanted)
    if outline.flows[0]:
        wanted.append("x")
    names = [name for name in wanted if tensors[name].requires_grad]
    if not names:
        return {}
    with torch.enable_grad():
        # Views, so that a weight used twice gets each use's share once.
        views = {name: tensors[name].view_as(tensors[name]) for name in names}
    outputs = compute(outline, {**tensors, **views}, dtype)
    used = [i for i, gradient in enumerate(given) if gradient is not None and outputs[i].requires_grad]
    sent: list[Any] = [given[i] for i in used]
    results = torch.autograd.grad([outputs[i] for i in used], list(views.values()), sent, create_graph=create_graph)
    return dict(zip(names, results, strict=True))
