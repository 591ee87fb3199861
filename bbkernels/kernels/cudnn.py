"""Gives wide convolutions to cuDNN, where the rules say that it is faster than our Triton kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cudnn
from torch.nn.grad import conv2d_weight

from . import jobs, tiles
from .fused import Fused
from .primitives import IDENTITY, Activation, Filter, GradientSink, Partials, Sink, channels_last_strides, pixels
from .recorder import MATH
from .tiles import Problem


def cudnn_conv(x: Tensor, weight: Tensor) -> Tensor:
    return F.conv2d(x, weight, padding=weight.shape[2] // 2)


def cudnn_conv_relu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    pad = weight.shape[2] // 2
    if cudnn.deterministic or torch.are_deterministic_algorithms_enabled() or not cudnn.enabled:
        return F.conv2d(x, weight, bias, padding=pad).relu_()  # the fused call ignores these settings
    return torch.cudnn_convolution_relu(x, weight, bias, (1, 1), (pad, pad), (1, 1), 1)


def cudnn_weight_gradient(x: Tensor, gradient: Tensor, weight: Tensor) -> Tensor:
    return conv2d_weight(x, weight.shape, gradient, padding=weight.shape[2] // 2)


def is_dense(x: Tensor) -> bool:
    return x.stride(3) == x.shape[1]


class WithCudnn(Fused):
    def _prefers_cudnn(self, x: Tensor, outputs: int, filter: Filter) -> bool:
        problem = Problem(pixels(x.shape), x.shape[1], outputs, filter.size**2, self.math)
        return not filter.reads_image and x.dtype == self.dtype and tiles.prefers_cudnn(problem, self.chip)

    def _dense(self, x: Tensor, before: Activation) -> Tensor:
        if before.identity and is_dense(x):
            return x
        self.average(x, before, 1, Sink(copy := self.image(x.shape)))
        return copy

    def _channels_last(self, weight: Tensor, transposed: bool) -> Tensor:
        shape = (weight.shape[transposed], weight.shape[not transposed], *weight.shape[2:])
        order = jobs.backward_layout(weight) if transposed else jobs.forward_layout(weight)
        return self._packed(weight, order).as_strided(shape, channels_last_strides(shape))

    def conv(self, x: Tensor, before: Activation, filter: Filter, out: Sink) -> Partials | None:
        if not self._prefers_cudnn(x, out.tensor.shape[1], filter):
            return super().conv(x, before, filter, out)
        self.math = MATH[self.dtype]  # cuDNN rounds to TF32 by itself
        x, weight = self._dense(x, before), self._channels_last(filter.weight, False)
        direct = (
            is_dense(out.tensor) and out.tensor.dtype == self.dtype and out.after.affine is None and not out.dropout
        )
        if direct and out.after.relu:
            self.recording.call(cudnn_conv_relu, self.label, out.tensor, x, weight, self._bias(filter))
        elif direct and filter.bias is None:
            self.recording.call(cudnn_conv, self.label, out.tensor, x, weight)
        else:
            bare = self._call(cudnn_conv, out.tensor.shape, self.dtype, x, weight)
            return self.average(bare, IDENTITY, 1, out, bias=filter.bias)
        return self.measure(out.tensor) if out.measure else None

    def _weight_gradient(self, gradient: Tensor, filter: Filter, x: Tensor, before: Activation, out: Tensor) -> None:
        if self._prefers_cudnn(gradient, x.shape[1], filter) and x.dtype == self.dtype:
            operands = self._dense(x, before), self._dense(gradient, IDENTITY), filter.weight
            self.recording.call(cudnn_weight_gradient, self.label, out, *operands)
        else:
            super()._weight_gradient(gradient, filter, x, before, out)

    def _input_gradient(self, gradient: Tensor, filter: Filter, into: GradientSink) -> Any:
        if not self._prefers_cudnn(gradient, into.shape[1], filter):
            return super()._input_gradient(gradient, filter, into)
        operands = self._dense(gradient, IDENTITY), self._channels_last(filter.weight, True)
        target, plain = into.tensor, into.activation.identity and not into.accumulate and not into.sums
        if plain and target is not None and is_dense(target) and target.dtype == self.dtype:
            self.recording.call(cudnn_conv, self.label, target, *operands)
            return None
        return self.average_backward(self._call(cudnn_conv, into.shape, self.dtype, *operands), 1, into)
