"""What can keep a chain from being fused on one call, though its modules are fine."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import private
from ..ops.steps import Conv, units
from .chain import Chain
from .known import WRAPPING_TENSORS

MOST_PIXELS = 2**30


def being_traced(x: Any) -> bool:
    """Exporters and tracers get the stock children, and so plain operators."""
    return private.is_exporting() or torch.jit.is_tracing() or private.is_fx_tracing() or isinstance(x, torch.fx.Proxy)


def only_wraps(kind: type) -> bool:
    """Whether a tensor subclass is known to leave what operators compute as it is."""
    definer = next(base for base in kind.__mro__ if "__torch_function__" in base.__dict__)
    return definer is nn.Parameter or f"{definer.__module__}.{definer.__name__}" in WRAPPING_TENSORS


def why_intercepted(x: Tensor, own_dispatch_modes: int = 0) -> str | None:
    """Something that wants to see PyTorch's operators, and could change what they compute."""
    if private.is_transforming():
        return "torch.func and forward-mode AD need PyTorch's own operators"
    if private.count_function_modes():
        for mode in private.function_modes():
            if type(mode) is not private.DefaultDeviceMode:
                return f"the mode {type(mode).__name__} needs to see PyTorch's own operators"
    if type(x) is not Tensor and (
        type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__ or not only_wraps(type(x))
    ):
        return f"the input is a {type(x).__name__}, which needs to see PyTorch's own operators"
    if not torch.compiler.is_dynamo_compiling() and private.count_dispatch_modes() > own_dispatch_modes:
        return "a dispatch mode needs to see PyTorch's own operators"
    return None


def why_not_input(x: Any, own_dispatch_modes: int) -> str | None:
    if not isinstance(x, Tensor) or x.layout != torch.strided or x.is_nested or x.dim() != 4:
        return "the input is not a dense tensor of 4 dimensions"
    if not x.is_floating_point():
        return f"the input is in {x.dtype}"
    batch, _, height, width = x.shape
    if batch * height * width > MOST_PIXELS:
        return "the batch has more than 2^30 pixels"
    if reason := why_intercepted(x, own_dispatch_modes):
        return reason
    return "the input is on the meta device" if x.is_meta else None


def why_not_tensors(chain: Chain, tensors: list[Tensor]) -> str | None:
    for tensor in tensors:
        if type(tensor) not in (Tensor, nn.Parameter):
            return f"a weight is a {type(tensor).__name__}"
        if tensor.layout != torch.strided or (tensor.dim() == 1 and not tensor.is_contiguous()):
            return "a weight is not dense"
    for unit in units(*chain.steps):
        if isinstance(unit, Conv) and tuple(tensors[unit.weight].shape[2:]) != (unit.size, unit.size):
            return "a convolution's weight does not have its kernel_size"
    if torch.compiler.is_dynamo_compiling():
        for momentum in chain.momenta():
            if momentum is not None and type(momentum) not in (int, float):
                return "under torch.compile a BN's momentum must be a Python number"
    return None
