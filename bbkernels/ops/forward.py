"""The forward schedule."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..kernels.geometry import ONE_PIXEL
from ..kernels.operands import IDENTITY, Activation, Dropout, Filter, Partials, Pool, Sink, packed_shape, pixels
from ..kernels.primitives import Primitives
from .named_tensors import Operands
from .outline import Outline, packs
from .steps import Average, Block, Conv, Layer, MaxPool, Norm, Unit


@dataclass
class Features:
    """An image that is written a range of channels at a time, and its batch statistics so far.

    A channel's statistics are the same for every layer that reads it, so its writer takes them.
    """

    tensor: Tensor
    moments: Tensor | None
    width: int = 0
    fresh: Partials | None = None  # of the last range, not yet merged into `moments`

    @property
    def written(self) -> Tensor:
        return self.tensor[:, : self.width]


class Forward:
    def __init__(self, primitives: Primitives, outline: Outline, tensors: Mapping[Any, Tensor]) -> None:
        self.k, self.outline, self.tensors = primitives, outline, tensors
        self.results: dict[Any, Tensor] = {"affines": primitives.table(max(1, outline.affines_size))}
        self.operands = Operands(outline, tensors, self.results["affines"])
        self._given_memory: dict[Any, Tensor] = {}  # for an image, by its name
        self._folded: set[Norm] = set()

    def run(self) -> dict[Any, Tensor]:
        """The outputs, the norms' affines, and whatever else the backward pass reads."""
        outline = self.outline
        self._copy_weights()
        x = self._features(self._input(), outline.measured(0))
        x.width, x.fresh = x.tensor.shape[1], self.k.measure(x.tensor) if outline.measured(0) else None
        batch = x.tensor.shape[0]
        maps: dict[Any, Tensor] = {}
        for stage in outline.stages:
            self._given_memory = {outline.outputs[i]: self._whole_batch(i) for i in outline.taps if i in stage}
            maps |= self._given_memory
            together = self.k.images_at_a_time(x.tensor, outline.bytes_per_image(stage)) if outline.separable else batch
            x = self._stage(stage, x) if together == batch else self._in_chunks(stage, x.tensor, together)
        return maps | {"out": x.tensor} | self.results

    def _stage(self, stage: range, x: Features) -> Features:
        outline, done = self.outline, stage.start
        for i in stage:
            step = outline.steps[i]
            self.k.label = step.run
            if outline.rereads(i) and outline.name(i) not in ("x", "x copy", "out"):
                self.results[outline.name(i)] = x.tensor
            if isinstance(step, Block):
                for layer in step.layers:
                    self._layer(layer, x, keep=outline.flows[i + 1] and not layer.recompute)
            elif i >= done and not outline.in_place(i):
                x, done = self._step(i, step, x)
        return x

    def _in_chunks(self, stage: range, x: Tensor, together: int) -> Features:
        """A few images at a time, so that what lies between the stage's input and its output can stay in L2."""
        out = self._whole_batch(stage.stop)
        whole = self._given_memory | {self.outline.name(stage.stop): out}
        for start in range(0, x.shape[0], together):
            images = slice(start, start + together)
            self._given_memory = {name: tensor[images] for name, tensor in whole.items()}
            self._stage(stage, Features(x[images], None, width=x.shape[1]))
        return Features(out, None, width=out.shape[1])

    def _whole_batch(self, i: int) -> Tensor:
        value = self.outline.values[i]
        return self.k.image(value.shape, value.dtype)

    def _memory(self, i: int, batch: int) -> Tensor:
        if self.outline.name(i) in self._given_memory:
            return self._given_memory[self.outline.name(i)]
        whole = self.outline.memory_for(self.outline.owner(i))
        return self.k.image((batch, *whole.shape[1:]), whole.dtype)

    def _copy_weights(self) -> None:
        outline = self.outline
        if outline.weight_copies:
            copies = self.results["weight copies"] = self.k.table(outline.weight_copies_size, dtype=self.k.dtype)
            for slot in outline.weight_copies:
                self.k.cast_filter(self.tensors[slot], outline.weight_copy(copies, slot))

    def _input(self) -> Tensor:
        """What the first step reads. An image's copy is left for that step to fill, as it packs the image."""
        x, first = self.tensors["x"], self.outline.steps[0]
        if not self.outline.copies_input:
            return x
        assert isinstance(first, Conv)
        if packs(first, self.outline.layouts):
            filter = self.operands.filter(first)
            self.results["x copy"] = self.k.image(packed_shape(x.shape, filter.size, filter.stride))
            return x
        copy = self.results["x copy"] = self.k.image(x.shape)
        self.k.average(x, IDENTITY, ONE_PIXEL, Sink(copy))
        return copy

    def _step(self, i: int, step: Conv | MaxPool | Average, x: Features) -> tuple[Features, int]:
        """Run step i, and any after it that fuse with it. Returns the result and its number."""
        k, outline = self.k, self.outline
        source, before = x.written, IDENTITY if outline.hoisted(i) else self._activation(step, x)
        if step.tapped and not outline.hoisted(i):
            activated = self._given_memory[outline.outputs[i]]
            k.average(source, before, ONE_PIXEL, Sink(activated))
            source, before = activated, IDENTITY
        convs, pool, end = self._stack(i) if isinstance(step, Conv) else ([], None, i + 1)
        out = self._features(self._memory(end, source.shape[0]), outline.measured(end))
        sink = self._next(out, outline.values[end].shape[1])
        if isinstance(step, Conv):
            out.fresh = k.conv_stack(source, before, convs, pool, sink)
        elif isinstance(step, MaxPool):
            out.fresh = k.max_pool(source, before, step.window, sink, self._winners(i))
        else:
            out.fresh = k.average(source, before, step.window, sink)
        return out, end

    def _stack(self, i: int) -> tuple[list[tuple[Filter, Activation]], Pool | None, int]:
        """The convolutions from step i on, and their pool, between which no image has to be kept."""
        outline, convs = self.outline, []
        while isinstance(conv := outline.steps[i], Conv):
            packed = self.results.get("x copy") if i == 0 and packs(conv, outline.layouts) else None
            i += 1
            following = outline.steps[i] if outline.hoisted(i) else None
            after = self._activation(following) if isinstance(following, Unit) else IDENTITY
            convs.append((replace(self.operands.filter(conv), packed=packed), after))
            if i in outline.taps:
                break
            if isinstance(following, MaxPool):
                return convs, Pool(following.window, self._winners(i)), i + 1
            if not isinstance(following, Conv) or outline.rereads(i):
                break
        return convs, None, i

    def _layer(self, layer: Layer, features: Features, keep: bool) -> None:
        """Add a dense layer's channels to the block's buffer, so that no concatenation is copied."""
        k, first, last = self.k, layer.convs[0], layer.convs[-1]
        x, before = features.written, self._activation(first, features)
        out = self._next(features, self.outline.growth(layer), dropout=self.operands.dropout(layer))
        narrowing, growing = self.operands.filter(first), self.operands.filter(last)
        if first is last:
            features.fresh = k.conv(x, before, growing, out)
        elif self.outline.applies_early(last):
            features.fresh = k.conv_stack(
                x, before, [(narrowing, self._activation(last)), (growing, IDENTITY)], None, out
            )
        else:
            shape = narrowing.output_shape(x.shape)
            bottleneck = self._features(k.image(shape), measured=bool(last.norm and last.norm.batch))
            bottleneck.fresh = k.conv(x, before, narrowing, self._next(bottleneck, shape[1]))
            features.fresh = k.conv(bottleneck.tensor, self._activation(last, bottleneck), growing, out)
            if keep:
                self.results["bottleneck", layer] = bottleneck.tensor

    def _features(self, tensor: Tensor, measured: bool) -> Features:
        return Features(tensor, self.k.table(tensor.shape[1], 2) if measured else None)

    def _next(self, out: Features, channels: int, dropout: Dropout | None = None) -> Sink:
        if out.moments is not None and out.fresh:
            self.k.fold_batch(out.moments[: out.width], out.fresh, None, None)
        out.width += channels
        return Sink(out.tensor[:, out.width - channels : out.width], IDENTITY, dropout, out.moments is not None)

    def _activation(self, unit: Unit, x: Features | None = None) -> Activation:
        activation, norm = self.operands.activation(unit), unit.norm
        if norm and activation.affine is not None:
            if norm.batch:
                assert x is not None and x.moments is not None
                self._fold_batch(norm, x.moments[: x.width], x, activation.affine)
            elif norm not in self._folded:
                self._folded.add(norm)
                parameters = self.operands.parameters(norm)
                self.k.fold_running(parameters, self.tensors[norm.mean], self.tensors[norm.variance], activation.affine)
        return activation

    def _fold_batch(self, norm: Norm, moments: Tensor, x: Features, affine: Tensor) -> None:
        parameters = self.operands.parameters(norm)
        if norm.ranks is None:
            self.k.fold_batch(moments, x.fresh, parameters, affine)
        else:
            if x.fresh:
                self.k.fold_batch(moments, x.fresh, None, None)
            self.k.fold_ranks(moments, pixels(x.tensor.shape), parameters, affine, self.operands.synchronization(norm))
        x.fresh = None

    def _winners(self, i: int) -> Tensor | None:
        if self.outline.flows[i + 1]:
            self.results["winners", i] = self.k.image(self.outline.values[i + 1].shape, torch.uint8)
        return self.results.get(("winners", i))
