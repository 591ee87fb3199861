"""The state of a backward pass: each image's gradient so far, and the parameters'.

Under batch statistics a norm's input gradient is `scale * g + slope * x + offset`. Every reader of an
image adds its first term into one tensor and the other two into per-channel vectors. Those are
applied once, when the step that wrote the channels needs their gradient.
"""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ..kernels.operands import Activation, Correction, Dropout, GradientSink, NormGradients, Synchronized, pixels
from ..kernels.primitives import Primitives
from .named_tensors import Operands
from .outline import Outline
from .steps import Unit

SALT_STEP = 40_503_001


@dataclass
class Gradient:
    """The gradient of image `x`, of which the first `width` channels are still to be sent back."""

    shape: tuple[int, ...]
    tensor: Tensor | None
    x: Tensor | None = None
    started: bool = False
    terms: Tensor | None = None  # of its correction

    def __post_init__(self) -> None:
        self.width = self.shape[1]
        self.terms_from = self.width  # the channels before this one have no terms yet


def columns(tensor: Tensor | None, channels: slice) -> Tensor | None:
    return None if tensor is None else tensor[:, channels]


def entries(vector: Tensor | None, channels: slice) -> Tensor | None:
    return None if vector is None else vector[channels]


@dataclass(frozen=True)
class Sending:
    """A gradient on its way through a unit's activation: a primitive fills `sink`, and then its norm is finished."""

    sink: GradientSink
    unit: Unit
    out: NormGradients
    sync: Synchronized | None  # if other ranks wait for the norm's sums

    def finish(self, primitives: Primitives, sums: Tensor | None) -> None:
        if sums is None:
            return
        norm, affine = self.unit.norm, self.sink.activation.affine
        eps = norm.eps if norm else 0.0
        if self.sync is None:
            primitives.finish_norm(
                sums, affine, eps, pixels(self.sink.shape) if norm and norm.batch else None, self.out
            )
        else:
            assert affine is not None
            primitives.finish_norm(sums, affine, eps, None, replace(self.out, correction=None, accumulate=False))
            primitives.finish_ranks(sums, affine, eps, self.sync, self.out)


class Gradients:
    def __init__(self, primitives: Primitives, outline: Outline, operands: Operands) -> None:
        self.k = primitives
        self.outline = outline
        self.operands = operands
        #: Of the input, as "x", and of the wanted slots.
        self.results: dict[Any, Tensor] = {}
        self._salt = 0

    def of_slot(self, slot: int | None) -> Tensor | None:
        if slot in self.outline.wanted and slot not in self.results:
            like = self.outline.layouts[slot].dense
            self.results[slot] = self.k.allocate(like.shape, like.strides, like.dtype)
        return self.results.get(slot)

    def send(
        self,
        unit: Unit,
        into: Gradient,
        channels: slice | None = None,
        conv_bias: int | None = None,
        flows: bool = False,
    ) -> Sending:
        """Through the activation of `unit`, into some `channels` or all that are left.

        `conv_bias` belongs to the convolution that wrote the image: its gradient is among the sums. With `flows` the
        correction is wanted though the gradient has no tensor.
        """
        channels = channels or slice(0, into.width)
        norm = unit.norm
        out = NormGradients(conv_bias=self.of_slot(conv_bias))
        if norm:
            weight, bias = (entries(self.of_slot(slot), channels) for slot in (norm.weight, norm.bias))
            out = replace(out, weight=weight, bias=bias)
        if norm and norm.batch and (flows or into.tensor is not None):
            if into.terms is None:
                into.terms = self.k.table(into.width, 2)
            out = replace(out, correction=into.terms[channels], accumulate=into.terms_from <= channels.start)
            into.terms_from = min(into.terms_from, channels.start)
        sink = GradientSink(
            shape=(into.shape[0], channels.stop - channels.start, *into.shape[2:]),
            tensor=columns(into.tensor, channels),
            x=columns(into.x, channels),
            activation=Activation(columns(self.operands.activation(unit).affine, channels), unit.relu),
            accumulate=into.started,
            sums=any(wanted is not None for wanted in (out.weight, out.bias, out.conv_bias, out.correction)),
        )
        into.started = True
        sync = self.operands.synchronization(norm) if norm and norm in self.outline.communicating else None
        return Sending(sink, unit, out, sync)

    def split_off(self, gradient: Gradient, channels: int) -> tuple[Tensor | None, Correction | None]:
        """The last `channels` channels, and the correction that they still lack."""
        gradient.width -= channels
        taken = slice(gradient.width, gradient.width + channels)
        if gradient.terms is None or gradient.x is None:
            return columns(gradient.tensor, taken), None
        self._salt = (self._salt + SALT_STEP) % 2**30
        return columns(gradient.tensor, taken), Correction(gradient.x[:, taken], gradient.terms[taken], self._salt)

    def take(self, gradient: Gradient, channels: int, dropout: Dropout | None = None, whole: bool = False) -> Tensor:
        """The finished gradient of the last `channels` channels; with `whole`, in a tensor of its own."""
        part, correction = self.split_off(gradient, channels)
        assert part is not None
        everything = channels == gradient.shape[1]
        if not correction and not dropout and (everything or not whole):
            return part
        out = part if everything else self.k.image(part.shape, part.dtype)
        self.k.correct(part, correction, dropout, out)
        return out
