"""Convolutions of any geometry on cuDNN. Triton's kernels apply the prologues and epilogues, in passes of their own."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.backends import cudnn

from . import filters, functional
from .builder import Builder
from .chip import Chip, interpreting
from .composite import NO_OPTIONS
from .geometry import ONE_PIXEL, Window
from .operands import IDENTITY, Activation, Filter, GradientSink, Sink, Unpooled, channels_last_strides
from .problems import (
    AverageProblem,
    ConvBackwardProblem,
    ConvProblem,
    CorrectProblem,
    ImageWeightGradientProblem,
    InputGradientProblem,
    PadProblem,
    UnpadProblem,
    UnpoolProblem,
    WeightGradientProblem,
)
from .specs import MATH, Spec, operand_type
from .triton.pack_image import packed_image

AnyConv = ConvProblem[Spec] | WeightGradientProblem[Spec] | InputGradientProblem[Spec]


# What a plan calls. Only an image of few channels can still be of another type than the weight.


def cudnn_conv(x: Tensor, weight: Tensor, window: Window, groups: int) -> Tensor:
    return functional.convolve(x.to(weight.dtype), weight, None, window, groups)


def cudnn_conv_relu(x: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
    # The fused call ignores these settings, and takes no CPU tensors outside the simulator.
    if cudnn.deterministic or torch.are_deterministic_algorithms_enabled() or not cudnn.enabled or interpreting():
        return functional.convolve(x, weight, bias, window, 1).relu_()
    return torch.cudnn_convolution_relu(x, weight, bias, window.stride, window.padding, window.dilation, 1)


def cudnn_weight_gradient(x: Tensor, gradient: Tensor, weight: Tensor, window: Window, groups: int) -> Tensor:
    x, weight = x.to(gradient.dtype), functional.placeholder(gradient, weight.shape)
    return functional.convolution_gradient(gradient, x, weight, window, groups, of="weight")


def cudnn_input_gradient(gradient: Tensor, weight: Tensor, window: Window, groups: int, *shape: int) -> Tensor:
    x = functional.placeholder(gradient, shape)
    return functional.convolution_gradient(gradient, x, weight, window, groups, of="input")


def configurations(problem: AnyConv | ImageWeightGradientProblem[Spec], chip: Chip) -> list[None]:
    """It takes everything but a part of a weight's gradient."""
    is_part = isinstance(problem, WeightGradientProblem) and not problem.out.is_dense
    return [] if is_part else NO_OPTIONS


def backward_configurations(problem: ConvBackwardProblem[Spec], chip: Chip) -> list[None]:
    is_part = problem.weight_gradient is not None and not problem.weight_gradient.is_dense
    return [] if problem.correction or is_part else NO_OPTIONS


def is_wide(problem: AnyConv, chip: Chip) -> bool:
    """Unlike Triton, cuDNN runs wide 3x3 convolutions near the tensor cores' rate. A cast would cost it a pass."""
    images = [] if isinstance(problem, InputGradientProblem) else [problem.x]
    images += [] if isinstance(problem, ConvProblem) else [problem.gradient]
    filter, same_type = problem.filter, all(image.dtype == operand_type(problem.math) for image in images)
    return not chip.interpreted and same_type and filter.size == 3 and min(filter.inputs, filter.outputs) >= 64


def dense(builder: Builder, x: Tensor, before: Activation = IDENTITY) -> Tensor:
    is_dense = x.stride(-1) == x.shape[1] and x.dtype == builder.dtype
    return x if before.identity and is_dense else builder.copy(x, before)


def dense_input(builder: Builder, x: Tensor, before: Activation, filter: Filter) -> Tensor:
    """`before(x)` with the filter's border."""
    if border := filter.geometry.border:
        padded = builder.image((*x.shape[:2], *border.around(x.shape[2:])))
        builder.serve(PadProblem(x, before, border, padded))
        return padded
    return x if filter.reads_image and before.identity else dense(builder, x, before)


def channels_last_weight(builder: Builder, weight: Tensor, transposed: bool, math: str) -> Tensor:
    shape = weight.transpose(0, 1).shape if transposed else weight.shape
    layout = filters.backward_layout(weight) if transposed else filters.forward_layout(weight)
    return builder.packed(weight, layout, math).as_strided(shape, channels_last_strides(shape))


def has_fused_relu(filter: Filter) -> bool:
    """PyTorch's fused call is little used beyond plain 2-D convolutions, so we trust it no further."""
    geometry = filter.geometry
    return geometry.window.dilation == (1, 1) and geometry.groups == 1 and not filter.reads_image


def record(builder: Builder, conv: ConvProblem, _: None) -> Any:
    filter, out = conv.filter, conv.out
    window, groups = filter.geometry.window, filter.geometry.groups
    if filter.packed is not None:  # for the backward pass
        packed_image(builder, conv.x, conv.before, filter)
    x = dense_input(builder, conv.x, conv.before, filter)
    # cuDNN rounds to TF32 by itself, so a weight that lies right needs no copy.
    weight = channels_last_weight(builder, filter.weight, False, MATH[builder.dtype])
    is_result = builder.is_whole(out.tensor) and out.tensor.dtype == builder.dtype
    direct = is_result and out.after.affine is None and not out.dropout
    if direct and out.after.relu and has_fused_relu(filter):
        builder.call(cudnn_conv_relu, out.tensor, x, weight, builder.bias(filter), window)
    elif direct and not out.after.relu and filter.bias is None:
        builder.call(cudnn_conv, out.tensor, x, weight, window, groups)
    else:
        bare = builder.call(cudnn_conv, builder.image(out.tensor.shape), x, weight, window, groups)
        return builder.serve(AverageProblem(bare, IDENTITY, ONE_PIXEL, out, bias=filter.bias))
    if not out.measure:
        return None
    return builder.serve(AverageProblem(out.tensor, IDENTITY, ONE_PIXEL, Sink(out.tensor, measure=True), writes=False))


def record_weight_gradient(builder: Builder, conv: WeightGradientProblem, _: None) -> None:
    filter, geometry = conv.filter, conv.filter.geometry
    x, gradient = dense_input(builder, conv.x, conv.before, filter), dense(builder, conv.gradient)
    builder.call(cudnn_weight_gradient, conv.out, x, gradient, filter.weight, geometry.window, geometry.groups)


def record_image_weight_gradient(builder: Builder, conv: ImageWeightGradientProblem, _: None) -> None:
    gradient = conv.gradient
    if isinstance(pooled := gradient, Unpooled):
        gradient = builder.image(conv.shape)
        into = GradientSink(conv.shape, gradient, activation=Activation(pooled.affine))
        builder.serve(UnpoolProblem(pooled.gradient, pooled.winners, pooled.window, into))
    assert isinstance(gradient, Tensor)
    if conv.correction:
        corrected = gradient if isinstance(pooled, Unpooled) else builder.image(conv.shape)
        builder.serve(CorrectProblem(gradient, conv.correction, None, corrected))
        gradient = corrected
    problem = WeightGradientProblem(gradient, conv.filter, conv.x, conv.before, conv.out, conv.math)
    record_weight_gradient(builder, problem, None)


def bare_input_gradient(builder: Builder, conv: InputGradientProblem, out: Tensor) -> Tensor:
    gradient, geometry = dense(builder, conv.gradient), conv.filter.geometry
    if geometry.is_usual and not conv.filter.reads_image:  # as the transposed convolution, which is timed
        weight = channels_last_weight(builder, conv.filter.weight, True, conv.math)
        return builder.call(cudnn_conv, out, gradient, weight, geometry.window, 1)
    weight = channels_last_weight(builder, conv.filter.weight, False, MATH[builder.dtype])
    return builder.call(cudnn_input_gradient, out, gradient, weight, geometry.window, geometry.groups, *out.shape)


def record_input_gradient(builder: Builder, conv: InputGradientProblem, _: None) -> Any:
    into, target = conv.into, conv.into.tensor
    if border := conv.filter.geometry.border:
        padded = bare_input_gradient(builder, conv, builder.image((*into.shape[:2], *border.around(into.shape[2:]))))
        return builder.serve(UnpadProblem(padded, border, into))
    no_epilogue = into.activation.identity and not into.accumulate and not into.sums and into.addend is None
    if no_epilogue and target is not None and builder.is_whole(target) and target.dtype == builder.dtype:
        bare_input_gradient(builder, conv, target)
        return None
    bare = bare_input_gradient(builder, conv, builder.image(into.shape))
    return builder.serve(UnpoolProblem(bare, None, ONE_PIXEL, into))


def record_backward(builder: Builder, conv: ConvBackwardProblem, _: None) -> Any:
    conv = replace(conv, gradient=dense(builder, conv.gradient))  # one copy serves both gradients
    of_weight, of_input = conv.of_weight(), conv.of_input()
    if isinstance(of_weight, ImageWeightGradientProblem):
        record_image_weight_gradient(builder, of_weight, None)
    elif of_weight:
        record_weight_gradient(builder, of_weight, None)
    return record_input_gradient(builder, of_input, None) if of_input else None
