"""The backward schedule."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..kernels.geometry import ONE_PIXEL
from ..kernels.operands import ConvBackward, Filter, GradientSink, Unpooled
from ..kernels.primitives import Primitives
from .block_backward import BlockBackward
from .gradients import Gradient, Gradients
from .named_tensors import Operands
from .outline import Outline, packs
from .steps import Average, Block, Conv, MaxPool, Unit, copy_step


class Backward:
    """`tensors` has what was saved, and as ("gradient", i) the gradient of each output i that has one."""

    def __init__(self, primitives: Primitives, outline: Outline, tensors: Mapping[Any, Tensor]) -> None:
        self.k = primitives
        self.outline = outline
        self.tensors = tensors
        self.operands = Operands(outline, tensors, tensors["affines"])
        self.gradients = Gradients(primitives, outline, self.operands)

    def run(self) -> dict[Any, Tensor]:
        """The gradients of the input, as "x", and of the wanted slots."""
        outline, results = self.outline, self.gradients.results
        start = max(i for i in outline.outputs if ("gradient", i) in self.tensors)
        gradient = self._first_gradient(start)
        for i, step in reversed(list(enumerate(outline.steps[:start]))):
            if not outline.flows[i + 1]:
                return results
            self.k.label = step.run
            if isinstance(step, Block):
                gradient.x = self._value(i + 1)
                BlockBackward(self.gradients, self.tensors, gradient).run(step)
            elif i == 1 and isinstance(step, MaxPool) and not step.tapped and self._stops_at_the_image():
                self._pooled_stem(step, self.gradients.take(gradient, gradient.width))
                return results
            elif isinstance(step, Conv):
                gradient = self._conv(i, step, gradient)
            elif i > 0 or step != copy_step(step.run):
                gradient = self._pool(i, step, self.gradients.take(gradient, gradient.width))
        if outline.flows[0]:
            results["x"] = self.gradients.take(gradient, gradient.width, whole=True)
        return results

    def _first_gradient(self, i: int) -> Gradient:
        """Of value i, when no later output has a gradient."""
        given = self.tensors["gradient", i]
        if i == len(self.outline.steps):
            return Gradient(self.outline.values[i].shape, given)
        step = self.outline.steps[i]
        assert not isinstance(step, Block)
        self.k.label = step.run
        return self._pool(i, Average(step.run, step.norm, step.relu, tapped=False, window=ONE_PIXEL), given)

    def _with_map_gradient(self, i: int, unit: Unit, sink: GradientSink) -> GradientSink:
        goes_on = sink.tensor is not None or sink.sums
        return replace(sink, addend=self.tensors.get(("gradient", i))) if unit.tapped and goes_on else sink

    def _value(self, i: int) -> Tensor:
        if self.outline.name(i) == "x copy":
            return self.outline.copied_input(self.tensors["x copy"])
        return self.tensors[self.outline.name(i)][:, : self.outline.values[i].shape[1]]

    def _gradient_of(self, i: int, written: bool = True) -> Gradient:
        outline, value = self.outline, self.outline.values[i]
        tensor = self.k.image(outline.memory_for(i).shape, value.dtype) if written and outline.flows[i] else None
        return Gradient(value.shape, tensor, self._value(i) if outline.rereads(i) else None)

    def _bias_before(self, i: int) -> int | None:
        producer = self.outline.steps[i - 1] if i else None
        return producer.bias if isinstance(producer, Conv) else None

    def _filter(self, i: int, conv: Conv) -> Filter:
        filter = self.operands.saved_filter(conv)
        kept_packed = i == 0 and self.outline.copies_input and packs(conv, self.outline.layouts)
        return replace(filter, packed=self.tensors["x copy"]) if kept_packed else filter

    def _stops_at_the_image(self) -> bool:
        """Whether the first step convolves an image, and only its weight needs the gradient of the result."""
        outline, first = self.outline, self.outline.steps[0]
        return packs(first, outline.layouts) and not outline.flows[0] and outline.rereads(0)

    def _conv(self, i: int, conv: Conv, after: Gradient) -> Gradient:
        if i == 0 and self._stops_at_the_image():  # it is read once, so it may as well be corrected on the way in
            gradient, correction = self.gradients.split_off(after, after.width)
            assert gradient is not None
        else:
            gradient, correction = self.gradients.take(after, after.width), None
        into = self._gradient_of(i)
        sending = self.gradients.send(conv, into, conv_bias=self._bias_before(i))
        sink = replace(self._with_map_gradient(i, conv, sending.sink), rectified=self.outline.hoisted(i))
        operands = ConvBackward(gradient, self._filter(i, conv), sink, self.gradients.of_slot(conv.weight), correction)
        sending.finish(self.k, self.k.conv_backward(operands))
        return into

    def _pool(self, i: int, pool: MaxPool | Average, gradient: Tensor, written: bool = True) -> Gradient:
        into = self._gradient_of(i, written)
        masked_by_winners = isinstance(pool, MaxPool) and not pool.tapped
        unit = replace(pool, relu=False) if masked_by_winners else pool
        sending = self.gradients.send(unit, into, conv_bias=self._bias_before(i), flows=self.outline.flows[i])
        sink = self._with_map_gradient(i, pool, sending.sink)
        if sink.tensor is None and not sink.sums:
            return into
        if isinstance(pool, MaxPool):
            sums = self.k.max_pool_backward(gradient, self.tensors["winners", i], pool.window, sink)
        else:
            sums = self.k.average_backward(gradient, pool.window, sink)
        sending.finish(self.k, sums)
        return into

    def _pooled_stem(self, pool: MaxPool, gradient: Tensor) -> None:
        """The first two steps. The gradient between them is the network's largest image, and is never written: one
        pass takes the norm's sums, and the weight gradient unpools it again."""
        conv = self.outline.steps[0]
        assert isinstance(conv, Conv)
        between = self._pool(1, pool, gradient, written=False)
        _, correction = self.gradients.split_off(between, between.width)
        unpooled = Unpooled(gradient, self.tensors["winners", 1], pool.window, self.operands.activation(pool).affine)
        weight_gradient = self.gradients.of_slot(conv.weight)
        assert weight_gradient is not None
        self.k.pooled_weight_gradient(unpooled, correction, self._filter(0, conv), self._value(0), weight_gradient)
