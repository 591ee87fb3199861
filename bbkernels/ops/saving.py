"""Keeps tensors that a backward pass may never read, so that a change in place is no error until it does."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from ..private import version_of


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """How often each has been changed in place. Inference tensors keep no count."""
    try:
        return list(map(version_of, tensors))
    except RuntimeError:
        return [0 if tensor.is_inference() else version_of(tensor) for tensor in tensors]


def unwatched(x: Tensor) -> Tensor:
    """The same memory and history under another version counter, so that unpacking it never raises."""
    return x.unsafe_chunk(1)[0]


def counter_of(x: Tensor) -> Tensor:
    """The same version counter without the memory."""
    counter = x.detach()
    counter.data = counter.new_empty(0)
    return counter


class Reserve:
    """The inputs that only a gradient of a gradient reads, since it computes the forward pass again.

    `image` is for `save_for_backward`, so that checkpointing and offloading see it. `weights` are simply held.
    """

    def __init__(self, x: Tensor | None, weights: list[Tensor]) -> None:
        self.weights = weights
        self.image = None
        self._watched = weights
        if x is not None and x.is_inference():
            self.image = x.clone()  # autograd cannot save the original
        elif x is not None:
            self.image = unwatched(x)
            self._watched = [*weights, counter_of(x)]
        self._versions = versions(self._watched)

    def take_image(self) -> list[Tensor]:
        """Once, so that only autograd holds it from then on."""
        image = self.image
        self.image = None
        return [] if image is None else [image]

    def check(self) -> None:
        if versions(self._watched) != self._versions:
            raise RuntimeError(
                "A gradient of a gradient needs the inputs and weights of fused layers, but one of them has been "
                "modified by an inplace operation since the forward pass. Change a copy, or use fusion('off')"
            )


class LaterOutputs:
    """The saved outputs after an op's first map, by their numbers. A loss on an earlier map does not read them."""

    def __init__(self, outputs: Mapping[int, Tensor]) -> None:
        self._watched = [(number, counter_of(out), version_of(out)) for number, out in outputs.items()]

    def check(self, last_used: int) -> None:
        if any(number <= last_used and version_of(counter) != version for number, counter, version in self._watched):
            raise RuntimeError(
                "A feature map that is needed for gradient computation has been modified by an inplace operation "
                "since the forward pass. Change a copy"
            )
