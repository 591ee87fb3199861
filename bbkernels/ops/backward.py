"""The backward schedule.

Under batch statistics a norm's input gradient is `scale * g + slope * x + offset`. Every reader of an
image adds its first term into one tensor and the other two into per-channel vectors. Those are
applied once, when the step that wrote the channels needs their gradient.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from ..kernels.operands import Correction, Dropout, GradientSink, NormGradients, Sink
from ..kernels.primitives import Primitives
from .outline import Operands, Outline
from .steps import Average, Block, Conv, Layer, MaxPool, Unit

SALT_STEP = 40_503_001


@dataclass
class Gradient:
    """The gradient of image `x`, of which the first `width` channels are still to be sent back."""

    shape: tuple[int, ...]
    tensor: Tensor | None
    x: Tensor | None = None
    correction: Tensor | None = None
    started: bool = False

    def __post_init__(self) -> None:
        self.width = self.shape[1]


def prefix(tensor: Tensor | None, width: int) -> Tensor | None:
    return None if tensor is None else tensor[:, :width]


class Backward:
    def __init__(self, primitives: Primitives, outline: Outline, tensors: Mapping[Any, Tensor]) -> None:
        self.k, self.outline, self.tensors = primitives, outline, tensors
        self.operands = Operands(outline, tensors, tensors["affines"])
        self.results: dict[Any, Tensor] = {}
        self._salt = 0

    def run(self) -> dict[Any, Tensor]:
        """The gradients of the input, as "x", and of the wanted slots."""
        outline = self.outline
        gradient = Gradient(outline.values[-1].shape, self.tensors["gradient"])
        for i, step in reversed(list(enumerate(outline.steps))):
            if not outline.flows[i + 1]:
                return self.results
            self.k.label = step.run
            if isinstance(step, Block):
                gradient.x = self._value(i + 1)
                for layer in reversed(step.layers):
                    self._layer(layer, gradient)
            elif i > 0 or step != Average(step.run, None, False, 1):
                gradient = self._step(i, step, self._take(gradient, gradient.width))
        if outline.flows[0]:
            self.results["x"] = self._take(gradient, gradient.width, whole=True)
        return self.results

    def _value(self, i: int) -> Tensor:
        if self.outline.name(i) == "x copy":
            return self.outline.copied_input(self.tensors["x copy"])
        return self.tensors[self.outline.name(i)][:, : self.outline.values[i].shape[1]]

    def _step(self, i: int, step: Conv | MaxPool | Average, gradient: Tensor) -> Gradient:
        k, outline, value = self.k, self.outline, self.outline.values[i]
        tensor = k.image(outline.memory_for(i).shape, value.dtype) if outline.flows[i] else None
        into = Gradient(value.shape, tensor, self._value(i) if outline.rereads(i) else None)
        producer = outline.steps[i - 1] if i else None
        bias = producer.bias if isinstance(producer, Conv) else None
        if isinstance(step, Conv):
            self._send(step, into, self._conv_backward(step, gradient), bias, outline.hoisted(i))
        elif isinstance(step, Average):
            self._send(step, into, partial(k.average_backward, gradient, step.size), bias)
        else:
            unpool = partial(k.max_pool_backward, gradient, self.tensors["winners", i], step.size)
            self._send(replace(step, relu=False), into, unpool, bias)  # the winners hold the ReLU's mask
        return into

    def _layer(self, layer: Layer, features: Gradient) -> None:
        first, last = layer.convs[0], layer.convs[-1]
        gradient = self._take(features, self.outline.growth(layer), self.operands.dropout(layer))
        correction = None
        if first is not last:
            x = self._bottleneck(layer, features)
            bottleneck = Gradient(x.shape, self.k.image(x.shape), x)
            self._send(last, bottleneck, self._conv_backward(last, gradient))
            gradient, correction = self._split_off(bottleneck, bottleneck.width)
        self._send(first, features, self._conv_backward(first, gradient, correction))

    def _bottleneck(self, layer: Layer, features: Gradient) -> Tensor:
        if not layer.recompute:
            return self.tensors["bottleneck", layer]
        assert features.x is not None
        x, filter = features.x[:, : features.width], self.operands.saved_filter(layer.convs[0])
        bottleneck = self.k.image(filter.output_shape(x.shape))
        self.k.conv(x, self.operands.activation(layer.convs[0]), filter, Sink(bottleneck))
        return bottleneck

    def _conv_backward(
        self, conv: Conv, gradient: Tensor, correction: Correction | None = None
    ) -> Callable[[GradientSink], Tensor | None]:
        filter, weight_gradient = self.operands.saved_filter(conv), self._result(conv.weight)
        return lambda into: self.k.conv_backward(gradient, filter, into, weight_gradient, correction)

    def _send(
        self,
        unit: Unit,
        into: Gradient,
        primitive: Callable[[GradientSink], Tensor | None],
        conv_bias: int | None = None,
        rectified: bool = False,
    ) -> None:
        """Run a backward primitive through the activation of `unit`, and finish that norm.

        `conv_bias` belongs to the convolution that wrote the image: its gradient is among the sums.
        """
        norm, width, activation = unit.norm, into.width, self.operands.activation(unit)
        out = NormGradients(conv_bias=self._result(conv_bias))
        if norm:
            out = replace(out, weight=self._result(norm.weight), bias=self._result(norm.bias))
            if norm.batch and into.tensor is not None:
                accumulate = into.correction is not None
                into.correction = self.k.table(width, 2) if into.correction is None else into.correction
                out = replace(out, correction=into.correction[:width], accumulate=accumulate)
        wants_sums = any(t is not None for t in (out.weight, out.bias, out.conv_bias, out.correction))
        shape = (into.shape[0], width, *into.shape[2:])
        tensor, x = prefix(into.tensor, width), prefix(into.x, width)
        sums = primitive(GradientSink(shape, tensor, x, activation, into.started, wants_sums, rectified))
        into.started = True
        if sums is not None:
            count = shape[0] * shape[2] * shape[3] if norm and norm.batch else None
            self.k.finish_norm(sums, activation.affine, norm.eps if norm else 0.0, count, out)

    def _take(self, gradient: Gradient, channels: int, dropout: Dropout | None = None, whole: bool = False) -> Tensor:
        """The finished gradient of the last `channels` channels; with `whole`, in a tensor of its own."""
        part, correction = self._split_off(gradient, channels)
        everything = channels == gradient.shape[1]
        if not correction and not dropout and (everything or not whole):
            return part
        out = part if everything else self.k.image(part.shape, part.dtype)
        self.k.correct(part, correction, dropout, out)
        return out

    def _split_off(self, gradient: Gradient, channels: int) -> tuple[Tensor, Correction | None]:
        assert gradient.tensor is not None
        gradient.width -= channels
        taken = slice(gradient.width, gradient.width + channels)
        if gradient.correction is None or gradient.x is None:
            return gradient.tensor[:, taken], None
        self._salt = (self._salt + SALT_STEP) % 2**30
        return gradient.tensor[:, taken], Correction(gradient.x[:, taken], gradient.correction[taken], self._salt)

    def _result(self, slot: int | None) -> Tensor | None:
        if slot in self.outline.wanted:
            like = self.outline.layouts[slot].dense
            self.results[slot] = self.k.allocate(like.shape, like.strides, like.dtype)
        return self.results.get(slot)
