"""PyTorch's operators for a `Geometry` or a `Window` of any rank.

PyTorch has no channels-last format for 1-D images, so those are taken as 2-D images of one row.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .geometry import Border, Geometry, Window


def as_one_row(window: Window) -> Window:
    size, stride, dilation = ((1, *values) for values in (window.size, window.stride, window.dilation))
    return replace(window, size=size, stride=stride, padding=(0, *window.padding), dilation=dilation)


def convolution_arguments(window: Window, groups: int) -> tuple[Any, ...]:
    transposed, output_padding = False, (0,) * len(window.size)
    return window.stride, window.padding, window.dilation, transposed, output_padding, groups


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int) -> Tensor:
    if x.dim() == 3:
        return convolve(x.unsqueeze(2), weight.unsqueeze(2), bias, as_one_row(window), groups).squeeze(2)
    return torch.convolution(x, weight, bias, *convolution_arguments(window, groups))


def convolve_with_border(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    return convolve(with_border(x, geometry.border), weight, bias, geometry.window, geometry.groups)


def convolution_gradient(gradient: Tensor, x: Tensor, weight: Tensor, window: Window, groups: int, of: str) -> Tensor:
    """`of` is "input" or "weight". Of that operand only the layout matters."""
    if x.dim() == 3:
        rows = (tensor.unsqueeze(2) for tensor in (gradient, x, weight))
        return convolution_gradient(next(rows), next(rows), next(rows), as_one_row(window), groups, of).squeeze(2)
    wanted = [of == "input", of == "weight", False]
    arguments = convolution_arguments(window, groups)
    found: Tensor = torch.ops.aten.convolution_backward(gradient, x, weight, None, *arguments, wanted)[of == "weight"]
    return found


def placeholder(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """An operand that gives only its shape, and takes no memory."""
    return like.new_empty(1).expand(shape)


def with_border(x: Tensor, border: Border | None) -> Tensor:
    return x if border is None else F.pad(x, border.amounts, border.mode)


def border_gradient(gradient: Tensor, border: Border | None) -> Tensor:
    """Each pixel collects the gradients of its copies."""
    if border is None:
        return gradient
    if border.mode == "constant":
        return F.pad(gradient, [-amount for amount in border.amounts])
    for axis, amounts in enumerate(zip(border.before, border.after, strict=True), 2):
        extent = gradient.shape[axis] - sum(amounts)
        indices = torch.arange(extent, dtype=torch.float64, device=gradient.device)
        sources = F.pad(indices[None], amounts, border.mode)[0].long()
        gradient = torch.zeros_like(gradient.narrow(axis, 0, extent)).index_add_(axis, sources, gradient)
    return gradient


def max_pool(x: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """The maxima, and the index of each among its image's pixels."""
    if x.dim() == 3:
        best, index = max_pool(x.unsqueeze(2), as_one_row(window))
        return best.squeeze(2), index.squeeze(2)
    pool = torch.ops.aten.max_pool2d_with_indices if x.dim() == 4 else torch.ops.aten.max_pool3d_with_indices
    best, index = pool(x, window.size, window.stride, window.padding, window.dilation, window.ceil_mode)
    return best, index


def average_arguments(window: Window) -> tuple[Any, ...]:
    return window.size, window.stride, window.padding, window.ceil_mode, window.counts_padding, None


def average(x: Tensor, window: Window) -> Tensor:
    if not window.size:
        return x.mean(tuple(range(2, x.dim())), keepdim=True) if window.whole else x
    if x.dim() == 3:
        return average(x.unsqueeze(2), as_one_row(window)).squeeze(2)
    pool = torch.ops.aten.avg_pool2d if x.dim() == 4 else torch.ops.aten.avg_pool3d
    out: Tensor = pool(x, *average_arguments(window))
    return out


def average_gradient(gradient: Tensor, shape: tuple[int, ...], window: Window) -> Tensor:
    """`shape` is the input's."""
    if not window.size:
        return gradient.expand(shape) / torch.Size(shape[2:]).numel() if window.whole else gradient
    if len(shape) == 3:
        return average_gradient(gradient.unsqueeze(2), (*shape[:2], 1, shape[2]), as_one_row(window)).squeeze(2)
    unpool = torch.ops.aten.avg_pool2d_backward if len(shape) == 4 else torch.ops.aten.avg_pool3d_backward
    spread: Tensor = unpool(gradient.contiguous(), gradient.new_empty(shape), *average_arguments(window))
    return spread
