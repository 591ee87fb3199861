"""Gives each primitive to one of the extension's sm_90 kernels, if one takes its shapes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from . import hopper_rules as rules
from .hopper_kernels import HopperKernels
from .primitives import (
    PACKED_PIXEL,
    Activation,
    Correction,
    Filter,
    GradientSink,
    Partials,
    Pool,
    Sink,
)
from .runtime.recording import ALIGNMENT

BOTTLENECK, GROWTH = 128, 32
Convs = Sequence[tuple[Filter, Activation]]


def is_norm_relu(activation: Activation) -> bool:
    return activation.affine is not None and activation.relu


def is_plain(filter: Filter, size: int, outputs: int) -> bool:
    return filter.size == size and filter.weight.shape[0] == outputs and filter.bias is None and not filter.reads_image


class Hopper(HopperKernels):
    def _takes(self, *tensors: Tensor | None) -> bool:
        """Whether the copy engine can move these images and tables: it needs rows of 16 bytes."""

        def fits(x: Tensor) -> bool:
            if x.dim() == 4 and (x.dtype != self.dtype or x.stride(3) % 8 or x.shape[1] % 8):
                return False
            return int(x.storage_offset()) * x.itemsize % ALIGNMENT == 0

        return self.chip.hopper_kernels and self.dtype.itemsize == 2 and all(x is None or fits(x) for x in tensors)

    def _grows(self, x: Tensor, before: Activation, filter: Filter, out: Sink) -> bool:
        bare = is_norm_relu(before) and out.after.identity and not out.dropout
        return (
            bare
            and is_plain(filter, 3, GROWTH)
            and filter.weight.shape[1] == BOTTLENECK
            and self._takes(x, before.affine, out.tensor)
        )

    def _is_dense_backward(self, gradient: Tensor, filter: Filter, into: GradientSink) -> bool:
        fits = is_plain(filter, 1, BOTTLENECK) or (is_plain(filter, 3, GROWTH) and not into.accumulate)
        return (
            fits
            and is_norm_relu(into.activation)
            and into.tensor is not None
            and self._takes(gradient, into.tensor, into.x)
        )

    def _is_stem(self, filter: Filter, out: Sink) -> bool:
        outputs, inputs = filter.weight.shape[:2]
        fits = (filter.size, outputs) == (7, 64) and inputs <= PACKED_PIXEL and filter.bias is None
        return fits and out.after.identity and self._takes(out.tensor)

    def _is_halo(self, x: Tensor, inputs: int, outputs: int, filter: Filter, *tensors: Tensor | None) -> bool:
        fits = filter.size == 3 and inputs in (64, 128) and outputs % 64 == 0 and outputs <= 256
        return fits and self._takes(*tensors) and rules.prefers_halo(x.shape, inputs, outputs)

    def conv(self, x: Tensor, before: Activation, filter: Filter, out: Sink) -> Partials | None:
        bare = is_norm_relu(before) and out.after.identity and not out.dropout
        if self._grows(x, before, filter, out):
            return self._dense_layer(x, before, None, filter, out)
        if bare and is_plain(filter, 1, BOTTLENECK) and self._takes(x, before.affine, out.tensor):
            return self._bottleneck(x, before, filter, out)
        if self._is_stem(filter, out):
            return self._stem(x, before, filter, None, out)
        if not out.dropout and self._is_halo(x, x.shape[1], out.tensor.shape[1], filter, x, out.tensor):
            return self._halo_forward(self._activated(x, before), None, filter, None, out)
        return super().conv(x, before, filter, out)

    def conv_stack(self, x: Tensor, before: Activation, convs: Convs, pool: Pool | None, out: Sink) -> Partials | None:
        if not out.measure and len(convs) <= 2:
            whole = self._pooled(x, before, convs, pool, out) if pool else self._layer(x, before, convs, out)
            if whole:
                return None
        return super().conv_stack(x, before, convs, pool, out)

    def _layer(self, x: Tensor, before: Activation, convs: Convs, out: Sink) -> bool:
        """Launch a whole dense layer, if that is what the stack is."""
        (first, between), (last, after) = convs[0], convs[-1]
        narrows = len(convs) == 2 and is_norm_relu(between) and is_plain(first, 1, BOTTLENECK)
        if found := narrows and self._grows(x, before, last, replace(out, after=after)):
            self._dense_layer(x, before, convs[0], last, out)
        return found

    def _pooled(self, x: Tensor, before: Activation, convs: Convs, pool: Pool, out: Sink) -> bool:
        """Launch one kernel for the stack and its pool, if there is one."""
        (first, between), (last, after) = convs[0], convs[-1]
        outputs, inputs = last.weight.shape[:2]
        if pool.size == 3:
            if found := len(convs) == 1 and pool.winners is None and is_norm_relu(after) and self._is_stem(last, out):
                self._stem(x, before, last, after, out)
            return found
        halo = self._is_halo(x, inputs, outputs, last, out.tensor)
        if halo and len(convs) == 1 and self._takes(x):
            self._halo_forward(self._activated(x, before), None, last, pool, replace(out, after=after))
            return True
        from_image = len(convs) == 2 and first.size == 3 and x.shape[1] <= PACKED_PIXEL and before.identity
        if halo and from_image and inputs == outputs == 64 and between.relu and pool.winners is None:
            self._halo_forward(x, convs[0], last, pool, replace(out, after=after))
            return True
        return False

    def _input_gradient(self, gradient: Tensor, filter: Filter, into: GradientSink) -> Any:
        halo = self._is_halo(gradient, gradient.shape[1], into.shape[1], filter, gradient, into.tensor, into.x)
        if halo and into.tensor is not None and not into.accumulate:
            return self._halo_backward(gradient, filter, into)
        return super()._input_gradient(gradient, filter, into)

    def conv_backward(
        self, gradient: Tensor, filter: Filter, into: GradientSink, weight_gradient: Tensor | None
    ) -> Tensor | None:
        if self._is_dense_backward(gradient, filter, into):
            return self._dense_backward(gradient, None, filter, into, weight_gradient)
        return super().conv_backward(gradient, filter, into, weight_gradient)

    def corrected_conv_backward(
        self,
        gradient: Tensor,
        correction: Correction,
        filter: Filter,
        into: GradientSink,
        weight_gradient: Tensor | None,
    ) -> Tensor | None:
        if (
            filter.size == 1
            and self._is_dense_backward(gradient, filter, into)
            and self._takes(correction.x, correction.terms)
        ):
            return self._dense_backward(gradient, correction, filter, into, weight_gradient)
        return super().corrected_conv_backward(gradient, correction, filter, into, weight_gradient)
