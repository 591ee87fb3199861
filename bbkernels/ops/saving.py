"""Keeps within reach the inputs that our backward kernels do not read.

Only a gradient of a gradient needs them, since it computes the forward pass again. So a change in place must be no
error until then.
"""

from collections.abc import Sequence

from torch import Tensor

from ..private import version_of


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """How often each has been changed in place. Inference tensors keep no count."""
    try:
        return list(map(version_of, tensors))
    except RuntimeError:
        return [0 if tensor.is_inference() else version_of(tensor) for tensor in tensors]


class Reserve:
    """`image` is for `save_for_backward`, so that checkpointing and offloading see it. `weights` are simply held."""

    def __init__(self, x: Tensor | None, weights: list[Tensor]) -> None:
        self.weights = weights
        self.image = None
        self._watched = weights
        if x is not None and x.is_inference():
            self.image = x.clone()  # autograd cannot save the original
        elif x is not None:
            # The same memory and history under another version counter, so that unpacking it never raises.
            (self.image,) = x.unsafe_chunk(1)
            # And the same counter without the memory.
            counter = x.detach()
            counter.data = counter.new_empty(0)
            self._watched = [*weights, counter]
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
