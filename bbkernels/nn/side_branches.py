"""Refuses to give the gradient of a feature map that later layers did not read.

Where the next layer reads an op's own copy of a map, the map is a side branch of autograd's graph. Every gradient of an
input or a weight is right, but the map's own would lack what later maps send back.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from .. import private


class SideBranch:
    def __init__(self, name: str, image: Tensor) -> None:
        self.name = name
        self._image = weakref.ref(image)
        with image.register_hook(lambda _: None) as handle:  # the hooks can outlive the tensor
            self._hooks = handle.hooks_dict_ref()

    def is_observed(self, node: Any) -> bool:
        """During a backward pass. `node` made the map."""
        image = self._image()
        if self._hooks or (image is not None and image.retains_grad):
            return True
        if private.backward_reaches_every_leaf() or not private.engine_needs(node):
            return False
        return not any(private.engine_needs(earlier) for earlier, _ in node.next_functions if earlier is not None)


class Guard(torch.autograd.Function):
    """Puts the branches behind a later map in the graph, and sends them nothing."""

    @staticmethod
    def forward(ctx: Any, branches: list[SideBranch], later: Tensor, *earlier: Tensor) -> Tensor:
        ctx.branches = branches
        ctx.set_materialize_grads(False)
        return later.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        for branch, (node, _) in zip(ctx.branches, ctx.next_functions[1:], strict=True):
            if gradients[0] is not None and branch.is_observed(node):
                raise RuntimeError(
                    f"FeatureExtractor cannot give the gradient of a later map with respect to {branch.name}, since it "
                    "fuses the layers between them. Run those layers on the map yourself, or use fusion('off')"
                )
        return None, gradients[0], *[None] * len(ctx.branches)


class SideBranches:
    """Those of one call."""

    def __init__(self) -> None:
        self._branches: list[SideBranch] = []
        self._images: list[Tensor] = []

    def add(self, name: str, image: Tensor) -> None:
        # The outputs of a compiled graph are side branches in any model.
        if image.requires_grad and type(image) is Tensor and not torch.compiler.is_dynamo_compiling():
            self._branches.append(SideBranch(name, image))
            self._images.append(image)

    def guarded(self, later: Tensor) -> Tensor:
        if not self._branches or type(later) is not Tensor:
            return later
        out: Tensor = Guard.apply(list(self._branches), later, *self._images)
        return out
