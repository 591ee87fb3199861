"""Convolutions on cuDNN. Triton's kernels apply the prologues and epilogues that it lacks, in passes of their own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cudnn
from torch.nn.grad import conv2d_weight

from . import filters
from .builder import Builder
from .chip import Chip
from .composite import NO_OPTIONS
from .operands import IDENTITY, Activation, Sink, channels_last_strides
from .problems import (
    AverageProblem,
    ConvBackwardProblem,
    ConvProblem,
    InputGradientProblem,
    UnpoolProblem,
    WeightGradientProblem,
)
from .specs import MATH, Spec, operand_type

AnyConv = ConvProblem[Spec] | WeightGradientProblem[Spec] | InputGradientProblem[Spec]


def cudnn_conv(x: Tensor, weight: Tensor) -> Tensor:
    return F.conv2d(x, weight, padding=weight.shape[2] // 2)


def cudnn_conv_relu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    pad = weight.shape[2] // 2
    if cudnn.deterministic or torch.are_deterministic_algorithms_enabled() or not cudnn.enabled:
        return F.conv2d(x, weight, bias, padding=pad).relu_()  # the fused call ignores these settings
    return torch.cudnn_convolution_relu(x, weight, bias, (1, 1), (pad, pad), (1, 1), 1)


def cudnn_weight_gradient(x: Tensor, gradient: Tensor, weight: Tensor) -> Tensor:
    return conv2d_weight(x, weight.shape, gradient, padding=weight.shape[2] // 2)


def configurations(problem: AnyConv, chip: Chip) -> list[None]:
    """cuDNN takes no packed image, no operand of another type than its products', and no part of a weight."""
    images = [] if isinstance(problem, InputGradientProblem) else [problem.x]
    images += [] if isinstance(problem, ConvProblem) else [problem.gradient]
    same_type = all(image.dtype == operand_type(problem.math) for image in images)
    whole_weight = not isinstance(problem, WeightGradientProblem) or problem.out.is_dense
    return NO_OPTIONS if same_type and whole_weight and not problem.filter.reads_image else []


def is_wide(problem: AnyConv, chip: Chip) -> bool:
    """cuDNN runs wide 3x3 convolutions near the tensor cores' rate, which Triton does not reach."""
    filter = problem.filter
    return not chip.interpreted and filter.size == 3 and min(filter.inputs, filter.outputs) >= 64


def backward_configurations(problem: ConvBackwardProblem[Spec], chip: Chip) -> list[None]:
    if problem.correction or problem.filter.reads_image:
        return []
    parts: list[Any] = [problem.of_weight(), problem.of_input()]
    return NO_OPTIONS if all(configurations(part, chip) for part in parts if part) else []


def is_dense(x: Tensor) -> bool:
    return x.stride(3) == x.shape[1]


def dense(builder: Builder, x: Tensor, before: Activation) -> Tensor:
    return x if before.identity and is_dense(x) else builder.copy(x, before)


def channels_last_weight(builder: Builder, weight: Tensor, transposed: bool, math: str) -> Tensor:
    shape = weight.transpose(0, 1).shape if transposed else weight.shape
    layout = filters.backward_layout(weight) if transposed else filters.forward_layout(weight)
    return builder.packed(weight, layout, math).as_strided(shape, channels_last_strides(shape))


def record(builder: Builder, conv: ConvProblem, _: None) -> Any:
    filter, out = conv.filter, conv.out
    x = dense(builder, conv.x, conv.before)
    # cuDNN rounds to TF32 by itself, so a weight that lies right needs no copy.
    weight = channels_last_weight(builder, filter.weight, False, MATH[builder.dtype])
    is_result = builder.is_whole(out.tensor) and out.tensor.dtype == builder.dtype
    direct = is_result and out.after.affine is None and not out.dropout
    if direct and out.after.relu:
        builder.call(cudnn_conv_relu, out.tensor, x, weight, builder.bias(filter))
    elif direct and filter.bias is None:
        builder.call(cudnn_conv, out.tensor, x, weight)
    else:
        bare = builder.call(cudnn_conv, builder.image(out.tensor.shape), x, weight)
        return builder.serve(AverageProblem(bare, IDENTITY, 1, out, bias=filter.bias))
    if not out.measure:
        return None
    return builder.serve(AverageProblem(out.tensor, IDENTITY, 1, Sink(out.tensor, measure=True), writes=False))


def record_weight_gradient(builder: Builder, conv: WeightGradientProblem, _: None) -> None:
    x = dense(builder, conv.x, conv.before)
    gradient = dense(builder, conv.gradient, IDENTITY)
    builder.call(cudnn_weight_gradient, conv.out, x, gradient, conv.filter.weight)


def record_input_gradient(builder: Builder, conv: InputGradientProblem, _: None) -> Any:
    gradient = dense(builder, conv.gradient, IDENTITY)
    weight = channels_last_weight(builder, conv.filter.weight, True, conv.math)
    into, target = conv.into, conv.into.tensor
    no_epilogue = into.activation.identity and not into.accumulate and not into.sums and into.addend is None
    if no_epilogue and target is not None and builder.is_whole(target) and target.dtype == builder.dtype:
        builder.call(cudnn_conv, target, gradient, weight)
        return None
    bare = builder.call(cudnn_conv, builder.image(into.shape), gradient, weight)
    return builder.serve(UnpoolProblem(bare, None, 1, into))


def record_backward(builder: Builder, conv: ConvBackwardProblem, _: None) -> Any:
    if isinstance(of_weight := conv.of_weight(), WeightGradientProblem):
        record_weight_gradient(builder, of_weight, None)
    of_input = conv.of_input()
    return record_input_gradient(builder, of_input, None) if of_input else None
