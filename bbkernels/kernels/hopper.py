"""The primitives on the extension's sm_90 kernels, for the shapes that those take.

Each `_native` call lists its kernel's `Arguments` struct in csrc, field by field.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from . import hopper_rules as rules
from . import jobs
from .cudnn import WithCudnn
from .hopper_rules import ceil_div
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
from .recording import ALIGNMENT, Launch

BOTTLENECK, GROWTH = 128, 32
STORE, POOL, GRADIENT, FROM_IMAGE = range(4)


def is_norm_relu(activation: Activation) -> bool:
    return activation.affine is not None and activation.relu


def is_plain(filter: Filter, size: int, outputs: int) -> bool:
    return (filter.size, filter.weight.shape[0], filter.bias is None) == (
        size,
        outputs,
        True,
    ) and not filter.reads_image


def with_pitch(x: Tensor | None) -> tuple[Tensor | None, int]:
    return x, 0 if x is None else x.stride(3)


@dataclass
class Hopper(WithCudnn):
    _last_grown: tuple[int, Tensor] | None = None  # the last fused layer's place in the work, and its input

    def _takes(self, *tensors: Tensor | None) -> bool:
        """Whether the copy engine can move these images and tables: it needs rows of 16 bytes."""

        def fits(x: Tensor) -> bool:
            if x.dim() == 4 and (x.dtype != self.dtype or x.stride(3) % 8 or x.shape[1] % 8):
                return False
            return int(x.storage_offset()) * x.itemsize % ALIGNMENT == 0

        return self.chip.hopper_kernels and self.dtype.itemsize == 2 and all(x is None or fits(x) for x in tensors)

    def _native(self, name: str, *values: Any) -> None:
        arguments = self.recording.refer((int(self.dtype == torch.bfloat16), *values))
        self.recording.work.append(Launch(f"hopper_{name}", arguments, label=self.label))

    def _turn(self) -> int:
        self._backwards = not self._backwards
        return int(self._backwards)

    def _forward_filter(self, filter: Filter) -> Tensor:
        return self._packed(
            filter.weight, (jobs.image_layout if filter.reads_image else jobs.forward_layout)(filter.weight)
        )

    def _bias(self, filter: Filter) -> Tensor | None:
        if filter.bias is None or filter.bias.dtype == self.dtype:
            return filter.bias
        column = filter.bias.view(-1, 1, 1, 1)
        return self._packed(column, jobs.forward_layout(column))

    def _partials(self, out: Sink, rows: int) -> tuple[Partials | None, tuple[Tensor | None, ...]]:
        partials = self._new_partials(out, rows)
        return partials, (partials.table, partials.counts) if partials else (None, None)

    # Dense layers

    def _grows(self, x: Tensor, before: Activation, filter: Filter, out: Sink) -> bool:
        bare = is_norm_relu(before) and out.after.identity and not out.dropout
        return (
            bare
            and is_plain(filter, 3, GROWTH)
            and filter.weight.shape[1] == BOTTLENECK
            and self._takes(x, before.affine, out.tensor)
        )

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
            rules.chunks_ahead(channels, self.chip) if narrowing else 0,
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

    def _is_dense_backward(self, gradient: Tensor, filter: Filter, into: GradientSink) -> bool:
        fits = is_plain(filter, 1, BOTTLENECK) or (is_plain(filter, 3, GROWTH) and not into.accumulate)
        return (
            fits
            and is_norm_relu(into.activation)
            and into.tensor is not None
            and self._takes(gradient, into.tensor, into.x)
        )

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

    # The stem

    def _is_stem(self, filter: Filter, out: Sink) -> bool:
        outputs, inputs = filter.weight.shape[:2]
        fits = (filter.size, outputs) == (7, 64) and inputs <= jobs.PACKED_PIXEL and filter.bias is None
        return fits and out.after.identity and self._takes(out.tensor)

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

    # VGG's first stages

    def _is_halo(self, shape: tuple[int, ...], inputs: int, outputs: int, filter: Filter) -> bool:
        fits = filter.size == 3 and inputs in (64, 128) and outputs % 64 == 0 and outputs <= 256
        return fits and rules.prefers_halo(shape, inputs, outputs, self.chip)

    def _halo_splits(self, shape: tuple[int, ...], outputs: int) -> int:
        tiles = shape[0] * ceil_div(shape[2], 16) * ceil_div(shape[3], 8)
        return rules.splits(ceil_div(tiles, 2), outputs // 64, self.chip)

    def _halo_forward(
        self, x: Tensor, first: tuple[Filter, Activation] | None, filter: Filter, pool: Pool | None, out: Sink
    ) -> Partials | None:
        (outputs, inputs), shape = filter.weight.shape[:2], x.shape
        splits = self._halo_splits(shape, outputs)
        partials, tables = self._partials(out, 2 * splits)
        mode, source, made = POOL if pool else STORE, with_pitch(x), (None, None, None)
        if first:
            image = self._pack_image(x, IDENTITY, first[0])
            mode, source = FROM_IMAGE, (image, image.shape[3])
            made = (self._forward_filter(first[0]), self._bias(first[0]), first[1].affine)  # type: ignore[assignment]
        self._native(
            "halo_conv", mode, *source, inputs, self._forward_filter(filter), outputs, self._bias(filter),
            out.after.affine, int(out.after.relu), *with_pitch(out.tensor), pool and pool.winners, None, 0, *tables,
            *made, shape[0], *shape[2:], splits, self._turn(),
        )  # fmt: skip
        return partials

    def _input_gradient(self, gradient: Tensor, filter: Filter, into: GradientSink) -> Any:
        inputs, outputs = gradient.shape[1], into.shape[1]
        stores = into.tensor is not None and not into.accumulate and self._takes(gradient, into.tensor, into.x)
        if not (stores and self._is_halo(into.shape, inputs, outputs, filter)):
            return super()._input_gradient(gradient, filter, into)
        splits, activation = self._halo_splits(into.shape, outputs), into.activation
        sums = self.table(2 * splits, outputs, 2) if into.sums else None
        weight = self._packed(filter.weight, jobs.backward_layout(filter.weight))
        self._native(
            "halo_conv", GRADIENT, *with_pitch(gradient), inputs, weight,
            outputs, None, activation.affine, int(activation.relu), *with_pitch(into.tensor), None,
            *with_pitch(None if activation.identity else into.x), sums, None,
            None, None, None, into.shape[0], *into.shape[2:], splits, self._turn(),
        )  # fmt: skip
        return sums

    # The primitives

    def conv(self, x: Tensor, before: Activation, filter: Filter, out: Sink) -> Partials | None:
        bare = is_norm_relu(before) and out.after.identity and not out.dropout
        if self._grows(x, before, filter, out):
            return self._dense_layer(x, before, None, filter, out)
        if bare and is_plain(filter, 1, BOTTLENECK) and self._takes(x, before.affine, out.tensor):
            return self._bottleneck(x, before, filter, out)
        if self._is_stem(filter, out):
            return self._stem(x, before, filter, None, out)
        if (
            self._is_halo(x.shape, x.shape[1], out.tensor.shape[1], filter)
            and self._takes(x, out.tensor)
            and not out.dropout
        ):
            return self._halo_forward(self._activated(x, before), None, filter, None, out)
        return super().conv(x, before, filter, out)

    def conv_stack(
        self, x: Tensor, before: Activation, convs: Sequence[tuple[Filter, Activation]], pool: Pool | None, out: Sink
    ) -> Partials | None:
        (first, between), (last, after) = convs[0], convs[-1]
        pair, outputs = len(convs) == 2 and is_norm_relu(between), out.tensor.shape[1]
        if out.measure:
            return super().conv_stack(x, before, convs, pool, out)
        if (
            pair
            and not pool
            and is_plain(first, 1, BOTTLENECK)
            and self._grows(x, before, last, replace(out, after=after))
        ):
            return self._dense_layer(x, before, convs[0], last, out)
        if (
            pool
            and pool.size == 3
            and pool.winners is None
            and len(convs) == 1
            and is_norm_relu(after)
            and self._is_stem(last, out)
        ):
            return self._stem(x, before, last, after, out)
        if (
            pool
            and pool.size == 2
            and self._takes(out.tensor)
            and self._is_halo(x.shape, last.weight.shape[1], outputs, last)
        ):
            if len(convs) == 1 and self._takes(x):
                return self._halo_forward(self._activated(x, before), None, last, pool, replace(out, after=after))
            from_image = first.weight.shape[0] == 64 and first.size == 3 and x.shape[1] <= jobs.PACKED_PIXEL
            if len(convs) == 2 and from_image and before.identity and between.relu and pool.winners is None:
                return self._halo_forward(x, convs[0], last, pool, replace(out, after=after))
        return super().conv_stack(x, before, convs, pool, out)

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
