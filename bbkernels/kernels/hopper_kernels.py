"""Launches of the extension's sm_90 kernels. Each lists its kernel's struct of arguments, field by field."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import hopper_rules as rules
from . import jobs
from .cudnn import WithCudnn
from .primitives import (
    IDENTITY,
    Activation,
    Correction,
    Filter,
    GradientSink,
    Partials,
    Pool,
    Sink,
    pixels,
)
from .runtime.recording import Launch
from .tiles import ceil_div

STORE, POOL, GRADIENT, FROM_IMAGE = range(4)


def with_pitch(x: Tensor | None) -> tuple[Tensor | None, int]:
    return x, 0 if x is None else x.stride(3)


@dataclass
class HopperKernels(WithCudnn):
    _last_grown: tuple[int, Tensor] | None = None  # the last fused layer's place in the work, and its input

    def _native(self, name: str, *values: Any) -> None:
        arguments = self.recording.refer((int(self.dtype == torch.bfloat16), *values))
        self.recording.work.append(Launch(f"hopper_{name}", arguments, label=self.label))

    def _forward_filter(self, filter: Filter) -> Tensor:
        return self._packed(
            filter.weight, (jobs.image_layout if filter.reads_image else jobs.forward_layout)(filter.weight)
        )

    def _partials(self, out: Sink, rows: int) -> tuple[Partials | None, tuple[Tensor | None, ...]]:
        partials = self._new_partials(out, rows)
        return partials, (partials.table, partials.counts) if partials else (None, None)

    def _dense_layer(
        self, x: Tensor, before: Activation, narrowing: tuple[Filter, Activation] | None, growing: Filter, out: Sink
    ) -> Partials | None:
        batch, channels, height, width = x.shape
        walk, position = rules.walk(batch * height, width, self.chip), len(self.recording.work)
        settled = 0
        if narrowing and self._last_grown:
            last, earlier = self._last_grown
            if last == position - 1 and earlier.untyped_storage() is x.untyped_storage():
                settled = earlier.shape[1]
        self._last_grown = (position, x) if narrowing else None
        first = (self._forward_filter(narrowing[0]), narrowing[1].affine) if narrowing else (None, None)
        partials, tables = self._partials(out, 8 * walk.blocks)
        self._native(
            "dense_layer", *with_pitch(x), channels, settled, before.affine, *first, self._forward_filter(growing),
            *with_pitch(out.tensor), *tables, batch * height, height, width,
            walk.strip, walk.rows, walk.strips, walk.span, self._turn(),
            rules.CHUNKS_AHEAD if narrowing else 0,
        )  # fmt: skip
        return partials

    def _bottleneck(self, x: Tensor, before: Activation, filter: Filter, out: Sink) -> Partials | None:
        blocks = rules.splits(ceil_div(pixels(x.shape), 128), 1, self.chip)
        partials, tables = self._partials(out, 4 * blocks)
        self._native(
            "bottleneck", *with_pitch(x), x.shape[1], before.affine, self._forward_filter(filter),
            *with_pitch(out.tensor), *tables, pixels(x.shape), blocks, self._turn(),
        )  # fmt: skip
        return partials

    def _dense_backward(
        self,
        gradient: Tensor,
        correction: Correction | None,
        filter: Filter,
        into: GradientSink,
        weight_gradient: Tensor | None,
    ) -> Tensor | None:
        batch, channels, height, width = into.shape
        splits = rules.splits(ceil_div(pixels(into.shape), 128), ceil_div(channels, 128), self.chip)
        order = jobs.backward_layout(filter.weight)
        sums = self.table(splits, channels, 2) if into.sums else None
        partials = None if weight_gradient is None else self.table(splits, jobs.size_of(order))
        terms = (*with_pitch(correction.x), correction.terms, correction.salt) if correction else (None, 0, None, 0)
        self._native(
            "dense_backward", filter.size**2, *with_pitch(gradient), *terms, self._packed(filter.weight, order),
            *with_pitch(into.x), channels, into.activation.affine, *with_pitch(into.tensor), int(into.accumulate),
            sums, partials, batch, height, width, splits, self._turn(),
        )  # fmt: skip
        if partials is not None and weight_gradient is not None:
            self._unpack(partials, jobs.backward_layout(weight_gradient), weight_gradient)
        return sums

    def _stem(
        self, x: Tensor, before: Activation, filter: Filter, pooled: Activation | None, out: Sink
    ) -> Partials | None:
        image, (batch, _, height, width) = self._pack_image(x, before, filter), filter.output_shape(x.shape)
        band, blocks = rules.stem_band(batch, out.tensor.shape[2], out.tensor.shape[3], pooled is not None, self.chip)
        partials, tables = self._partials(out, blocks)
        self._backwards = False
        self._native(
            "stem", image, *image.shape[2:], self._forward_filter(filter), pooled and pooled.affine,
            *with_pitch(out.tensor), *tables, batch, height, width, band, blocks,
        )  # fmt: skip
        return partials

    def _halo_forward(
        self,
        x: Tensor,
        first: tuple[Filter, Activation] | None,
        filter: Filter,
        pool: Pool | None,
        out: Sink,
    ) -> Partials | None:
        """With `first`, `x` is an image, and the kernel applies that convolution to it as well."""
        outputs, inputs = filter.weight.shape[:2]
        splits = rules.halo_splits(x.shape, outputs, self.chip)
        partials, tables = self._partials(out, 2 * splits)
        mode, source = POOL if pool else STORE, with_pitch(x)
        made: tuple[Tensor | None, ...] = (None, None, None)
        if first:
            image = self._pack_image(x, IDENTITY, first[0])
            mode, source = FROM_IMAGE, (image, image.shape[3])
            made = (self._forward_filter(first[0]), self._bias(first[0]), first[1].affine)
        self._native(
            "halo_conv", mode, *source, inputs, self._forward_filter(filter), outputs, self._bias(filter),
            out.after.affine, int(out.after.relu), *with_pitch(out.tensor), pool and pool.winners, None, 0, *tables,
            *made, x.shape[0], *x.shape[2:], splits, self._turn(),
        )  # fmt: skip
        return partials

    def _halo_backward(self, gradient: Tensor, filter: Filter, into: GradientSink) -> Tensor | None:
        (batch, outputs, height, width), activation = into.shape, into.activation
        splits = rules.halo_splits(into.shape, outputs, self.chip)
        sums = self.table(2 * splits, outputs, 2) if into.sums else None
        weight = self._packed(filter.weight, jobs.backward_layout(filter.weight))
        self._native(
            "halo_conv", GRADIENT, *with_pitch(gradient), gradient.shape[1], weight, outputs, None,
            activation.affine, int(activation.relu), *with_pitch(into.tensor), None,
            *with_pitch(None if activation.identity else into.x), sums, None,
            None, None, None, batch, height, width, splits, self._turn(),
        )  # fmt: skip
        return sums
