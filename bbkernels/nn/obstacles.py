"""What can keep a chain from being fused on one call, though its modules are fine."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import private
from ..kernels.backend import Precision
from ..kernels.operands import pixels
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


def why_not_input(x: Any, spatial_dims: list[int], own_dispatch_modes: int) -> str | None:
    """`spatial_dims` are a chain's."""
    for rank in spatial_dims or [2]:
        if not isinstance(x, Tensor) or x.layout != torch.strided or x.is_nested or x.dim() != rank + 2:
            return f"the input is not a dense tensor of {rank + 2} dimensions"
    if not x.is_floating_point():
        return f"the input is in {x.dtype}"
    if pixels(x.shape) > MOST_PIXELS:
        return "the batch has more than 2^30 pixels"
    if reason := why_intercepted(x, own_dispatch_modes):
        return reason
    if type(x) not in (Tensor, nn.Parameter) and torch.compiler.is_dynamo_compiling():
        return f"the input is a {type(x).__name__}, and a compiled graph passes only plain tensors to a custom operator"
    return "the input is on the meta device" if x.is_meta else None


def lies_densely(tensor: Tensor) -> bool:
    """As far as the kernels need it: of vectors, and of 3-D filters."""
    if tensor.dim() == 5:
        return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last_3d)
    return tensor.dim() != 1 or tensor.is_contiguous()


def why_promoted(tensors: list[Tensor], x: Tensor, precision: Precision) -> str | None:
    """Of a chain with frozen norms, which widen an image where other layers would refuse it."""
    allowed = (torch.int64, x.dtype, *((precision.dtype, torch.float32) if precision.autocast else ()))
    for tensor in tensors:
        if tensor.dtype not in allowed:
            return f"the input is in {x.dtype}, and a layer beside a frozen BN in {tensor.dtype}"
    return None


def why_not_tensors(chain: Chain, tensors: list[Tensor]) -> str | None:
    for tensor in tensors:
        if type(tensor) not in (Tensor, nn.Parameter):
            return f"a weight is a {type(tensor).__name__}"
        if tensor.layout != torch.strided or not lies_densely(tensor):
            return "a weight is not dense"
    for unit in units(*chain.steps):
        if isinstance(unit, Conv) and tuple(tensors[unit.weight].shape[2:]) != unit.geometry.window.size:
            return "a convolution's weight does not have its kernel_size"
    if torch.compiler.is_dynamo_compiling():
        for momentum in chain.momenta():
            if momentum is not None and type(momentum) not in (int, float):
                return "under torch.compile a BN's momentum must be a Python number"
    return None
