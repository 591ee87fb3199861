"""One node of the autograd graph. It is functional: its caller updates running statistics."""

from collections.abc import Sequence
from functools import cached_property, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor

from ..kernels.backend import Backend, Executable
from ..kernels.primitives import Primitives
from ..kernels.recording import ALIGNMENT, Layout
from ..kernels.reference import ShapesOnly
from . import plain
from .backward import Backward
from .forward import Forward
from .outline import Outline


def conform(tensor: Tensor, layout: Layout) -> Tensor:
    """An image or weight as a plan expects it. Offloading, for one, returns them with other strides."""
    if tensor.stride() == layout.strides and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return layout.empty(tensor.device).copy_(tensor)


class Op:
    """Its inputs are x, the tensors in `outline.slots`, and the dropout masks."""

    def __init__(self, outline: Outline, x: Layout, backend: Backend) -> None:
        self.outline, self.backend = outline, backend
        self.input_names = ("x", *outline.slots, *outline.masks)
        self.input_layouts = [x, *(outline.layouts[slot] for slot in outline.slots), *outline.masks.values()]
        self.saves_output = any(outline.rereads(i) and outline.name(i) == "out" for i in range(len(outline.steps)))
        self._weights = [i for i, layout in enumerate(self.input_layouts) if i and len(layout.shape) == 4]

    def forward_schedule(self, primitives: Primitives, inputs: Sequence[Tensor]) -> dict[Any, Tensor]:
        return Forward(primitives, self.outline, dict(zip(self.input_names, inputs, strict=True))).run()

    @cached_property
    def output_layouts(self) -> dict[Any, Layout]:
        primitives = ShapesOnly(self.backend.precision.dtype, torch.device("meta"))
        results = self.forward_schedule(primitives, [layout.empty("meta") for layout in self.input_layouts])
        return {name: Layout.of(tensor) for name, tensor in results.items()}

    @cached_property
    def saved_layouts(self) -> dict[Any, Layout]:
        """The backward schedule's inputs."""
        outputs = list(self.output_layouts.items())[0 if self.saves_output else 1 :]
        inputs = zip(self.input_names, self.input_layouts, strict=True)
        return dict([*inputs, *outputs, ("gradient", self.outline.values[-1].layout)])

    def backward_schedule(self, primitives: Primitives, inputs: Sequence[Tensor]) -> dict[Any, Tensor]:
        return Backward(primitives, self.outline, dict(zip(self.saved_layouts, inputs, strict=True))).run()

    @cached_property
    def _forward(self) -> Executable:
        return self.backend.prepare(self.forward_schedule, self.input_layouts)

    @cached_property
    def _backward(self) -> Executable:
        return self.backend.prepare(self.backward_schedule, list(self.saved_layouts.values()))

    @cached_property
    def _saved_images(self) -> list[tuple[int, Layout]]:
        return [(i, layout) for i, layout in enumerate(self.saved_layouts.values()) if len(layout.shape) == 4]

    def draw_masks(self) -> list[Tensor]:
        masks = []
        for layer, layout in self.outline.masks.items():
            mask = layout.empty(self.backend.device)
            if layer.drops_channels:
                masks.append(mask.copy_(mask.new_empty(*layout.shape[:2], 1, 1).bernoulli_(1 - layer.dropout)))
            else:
                masks.append(mask.bernoulli_(1 - layer.dropout))
        return masks

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The output, the affines, and then what else the backward pass needs."""
        tensors = [conform(inputs[0], self.input_layouts[0]), *inputs[1:]]
        # Kernels read some weights in place, and those can start anywhere in a flat buffer.
        if reduce(or_, map(Tensor.data_ptr, map(tensors.__getitem__, self._weights)), 0) % ALIGNMENT:
            for i in self._weights:
                tensors[i] = conform(tensors[i], self.input_layouts[i])
        return self._forward(tensors)

    def to_save(self, inputs: Sequence[Tensor], outputs: Sequence[Any]) -> list[Tensor]:
        return [*inputs, *outputs[0 if self.saves_output else 1 :]]

    def backward(self, saved: Sequence[Tensor], gradient: Tensor) -> dict[Any, Tensor]:
        tensors = [*saved, gradient]
        for i, layout in self._saved_images:
            tensors[i] = conform(tensors[i], layout)
        results = self._backward(tensors)
        return dict(zip(self._backward.names, results, strict=True))

    def backward_plainly(self, saved: Sequence[Tensor], gradient: Tensor) -> dict[Any, Tensor]:
        """The same gradients from PyTorch's operators, which autograd and vmap can see through."""
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views, so that a weight used twice gets each use's share once.
            tensors = {name: t.view_as(t) for name, t in zip(self.saved_layouts, saved, strict=False)}
        names = [*self.outline.wanted, *["x"] * self.outline.flows[0]]
        out = plain.compute(self.outline, tensors, self.backend.precision.dtype)
        results = torch.autograd.grad(out, [tensors[name] for name in names], gradient, create_graph=create_graph)
        return dict(zip(names, results, strict=True))

    def __call__(self, x: Tensor, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """The output and the affines, given all of the chain's tensors."""
        inputs = [x, *map(tensors.__getitem__, self.outline.slots), *self.draw_masks()]
        outputs: Sequence[Tensor] = Differentiable.apply(self, *inputs) if self.outline.saving else self.forward(inputs)
        return outputs


class Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Op, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        outputs = op.forward(inputs)
        ctx.op = op
        ctx.save_for_backward(*op.to_save(inputs, outputs))
        ctx.mark_non_differentiable(outputs[1])
        ctx.set_materialize_grads(False)
        return outputs[0], outputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        op, results = ctx.op, {}
        if gradient is not None:
            batched = torch._C._are_functorch_transforms_active() or torch._C._functorch.is_legacy_batchedtensor(
                gradient
            )
            backward = op.backward_plainly if torch.is_grad_enabled() or batched else op.backward
            with torch.autocast(gradient.device.type, enabled=False):
                results = backward(ctx.saved_tensors, gradient)
        return None, *map(results.get, op.input_names)
