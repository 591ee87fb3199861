"""The backward schedule of a dense block.

Each layer's 1x1 convolution reads a prefix of the buffer, and adds into the same prefix of its gradient. In a group of
layers, each sends back at once only the channels written inside the group, which the layer before it needs. One pass
then serves the prefix that they share:

    channels    0 ............................... | layer 1's | layer 2's | layer 3's
    layer 3     <------------ together -----------><------ at once ------>
    layer 2     <------------ together -----------><- at once ->
    layer 1     <------------ together ----------->
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..kernels.operands import ConvBackward, Correction, Grouping, Sink
from .gradients import Gradient, Gradients, Sending, columns
from .steps import Block, Conv, Layer

LARGEST_GROUP = 4


class BlockBackward:
    def __init__(self, gradients: Gradients, tensors: Mapping[Any, Tensor], features: Gradient) -> None:
        self.gradients = gradients
        self.k, self.outline, self.operands = gradients.k, gradients.outline, gradients.operands
        self.tensors = tensors
        self.features = features

    def run(self, block: Block) -> None:
        waiting = block.layers[::-1]
        while waiting:
            grouping = self._grouping(waiting)
            self._group(waiting[: grouping.layers], grouping.correct_early)
            waiting = waiting[grouping.layers :]

    def _group(self, layers: Sequence[Layer], correct_early: bool) -> None:
        """`layers` go from the last to the first."""
        shared = self._inputs(layers[-1])
        together = []
        for layer in layers:
            gradient, correction = self._to_first_conv(layer, correct_early)
            self._serve_recomputing_ranks(layer)
            if self._inputs(layer) > shared:
                own = slice(shared, self._inputs(layer))
                self._send([self._backward_of(layer.convs[0], gradient, correction, self.features, own)])
            together.append((layer.convs[0], gradient, correction))
        self._send([self._backward_of(*member, self.features, slice(0, shared)) for member in together])

    def _to_first_conv(self, layer: Layer, correct_early: bool) -> tuple[Tensor, Correction | None]:
        """The gradient of the result of a layer's first convolution, and the correction that it still lacks."""
        gradient = self.gradients.take(self.features, self.outline.growth(layer), self.operands.dropout(layer))
        if len(layer.convs) == 1:
            return gradient, None
        x = self._bottleneck(layer)
        tensor, width = self.k.image(x.shape), x.shape[1]
        bottleneck = Gradient(x.shape, tensor, x)
        self._send([self._backward_of(layer.convs[1], gradient, None, bottleneck, slice(0, width))])
        if correct_early:
            return self.gradients.take(bottleneck, width), None
        return tensor, self.gradients.split_off(bottleneck, width)[1]

    def _serve_recomputing_ranks(self, layer: Layer) -> None:
        """A rank on stock layers runs a checkpointed layer's first norm again at this point, and gathers for it."""
        norm = layer.convs[0].norm
        if layer.recompute and norm and norm in self.outline.communicating:
            self.k.repeat_gather(self.operands.synchronization(norm))

    def _bottleneck(self, layer: Layer) -> Tensor:
        if not layer.recompute:
            return self.tensors["bottleneck", layer]
        assert self.features.x is not None
        first = layer.convs[0]
        x, filter = self.features.x[:, : self.features.width], self.operands.saved_filter(first)
        bottleneck = self.k.image(filter.output_shape(x.shape))
        self.k.conv(x, self.operands.activation(first), filter, Sink(bottleneck))
        return bottleneck

    def _backward_of(
        self, conv: Conv, gradient: Tensor, correction: Correction | None, into: Gradient, channels: slice
    ) -> tuple[ConvBackward, Sending]:
        """For a range of the convolution's input channels."""
        filter = self.operands.saved_filter(conv)
        filter = replace(filter, weight=filter.weight[:, channels])
        weight_gradient = columns(self.gradients.of_slot(conv.weight), channels)
        sending = self.gradients.send(conv, into, channels)
        return ConvBackward(gradient, filter, sending.sink, weight_gradient, correction), sending

    def _send(self, members: Sequence[tuple[ConvBackward, Sending]]) -> None:
        convs = [conv for conv, _ in members]
        all_sums = self.k.group_backward(convs) if len(convs) > 1 else [self.k.conv_backward(convs[0])]
        for (_, sending), sums in zip(members, all_sums, strict=True):
            sending.finish(self.k, sums)

    def _inputs(self, layer: Layer) -> int:
        first = layer.convs[0]
        return self.outline.layouts[first.weight].shape[1] * first.geometry.groups

    def _kind(self, layer: Layer) -> Any:
        """What the layers of a group have in common."""
        first = layer.convs[0]
        norms = [(conv.relu, conv.norm and conv.norm.batch) for conv in layer.convs]
        return self.outline.layouts[first.weight].shape[0], first.geometry, norms, first.weight in self.outline.wanted

    def _grouping(self, waiting: Sequence[Layer]) -> Grouping:
        last = waiting[0]
        if len(last.convs) == 1 or not last.convs[0].geometry.is_pointwise:
            return Grouping(layers=1, correct_early=True)
        most = 1 if self.outline.synchronized else LARGEST_GROUP  # a group would change the order of the collectives
        alike = itertools.takewhile(lambda layer: self._kind(layer) == self._kind(last), waiting[:most])
        weights = [self.operands.saved_filter(layer.convs[0]).weight for layer in alike]
        assert self.features.x is not None
        norm = last.convs[1].norm
        x = self.features.x[:, : self._inputs(last)]
        return self.k.grouping(x, weights, corrected=bool(norm and norm.batch), recomputed=last.recompute)
