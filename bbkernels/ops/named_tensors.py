"""An op's tensors, as the primitives take them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..kernels.operands import Activation, Dropout, Filter, NormParameters, Synchronized
from .outline import Outline
from .steps import Conv, Layer, Norm, Unit


class Operands:
    """An op's tensors by name, as the primitives take them."""

    def __init__(self, outline: Outline, tensors: Mapping[Any, Tensor], affines: Tensor) -> None:
        self._outline = outline
        self._tensors = tensors
        self._affines = affines

    def optional(self, slot: int | None) -> Tensor | None:
        return None if slot is None else self._tensors[slot]

    def filter(self, conv: Conv) -> Filter:
        return Filter(self._tensors[conv.weight], self.optional(conv.bias), conv.geometry)

    def saved_filter(self, conv: Conv) -> Filter:
        """As the backward pass has it."""
        if conv.weight in self._outline.weight_copies:
            return Filter(self._outline.weight_copy(self._tensors["weight copies"], conv.weight), None, conv.geometry)
        return Filter(self._tensors[conv.weight], None, conv.geometry)

    def parameters(self, norm: Norm) -> NormParameters:
        return NormParameters(self.optional(norm.weight), self.optional(norm.bias), norm.eps)

    def activation(self, unit: Unit) -> Activation:
        return Activation(self._outline.affine(self._affines, unit.norm) if unit.norm else None, unit.relu)

    def synchronization(self, norm: Norm) -> Synchronized:
        return self._outline.synchronization(self._affines, norm)

    def dropout(self, layer: Layer) -> Dropout | None:
        if not layer.dropout:
            return None
        return Dropout(self._tensors[layer], 0.0 if layer.dropout == 1 else 1 / (1 - layer.dropout))
