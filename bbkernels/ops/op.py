"""One node of the autograd graph. It is functional: its caller updates running statistics."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor

from .. import private
from ..kernels.backend import Backend, Executable, Precision
from ..kernels.primitives import Primitives
from ..kernels.reference import ShapesOnly
from ..kernels.runtime.recording import ALIGNMENT, Layout
from . import plain
from .backward import Backward
from .forward import Forward
from .outline import Outline
from .saving import Reserve


def conform(tensor: Tensor, layout: Layout) -> Tensor:
    """An image or weight as a plan expects it. Offloading, for one, returns them with other strides."""
    if tensor.stride() == layout.strides and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return layout.empty(tensor.device).copy_(tensor)


class Op:
    """Its inputs are x, the tensors in `outline.slots`, and the dropout masks."""

    def __init__(self, outline: Outline, x: Layout, backend: Backend) -> None:
        self.outline, self.backend, self.device_type = outline, backend, backend.device.type
        self.input_names = ("x", *outline.slots, *outline.masks)
        self.input_layouts = [x, *(outline.layouts[slot] for slot in outline.slots), *outline.masks.values()]
        self._weights = [i for i, layout in enumerate(self.input_layouts) if i and len(layout.shape) == 4]
        reread = {outline.name(i) for i in range(len(outline.steps)) if outline.rereads(i)}
        self.saves_output = "out" in reread
        read = {*reread, *outline.reread_weights, *outline.masks}
        if not outline.stock_copies_input:
            # Where stock saves x too, that is the cheapest way to keep it for a gradient of a gradient.
            read.add("x")
        self._saved = [i for i, name in enumerate(self.input_names) if name in read]
        self._reserved = [i for i, name in enumerate(self.input_names) if i and name not in read]
        # A copy of x can stand in for its values, but not for its place in the graph.
        self.reserves_x = "x" not in read and (outline.flows[0] or not outline.copies_input)
        self._backwards: dict[Precision, Executable] = {}
        #: Why kernels cannot serve one of its passes, once that has been tried.
        self.failure: str | None = None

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
        inputs = list(zip(self.input_names, self.input_layouts, strict=True))
        saved = self.to_save(inputs, list(self.output_layouts.items()))
        return dict([*saved, ("gradient", self.outline.values[-1].layout)])

    def backward_schedule(self, primitives: Primitives, inputs: Sequence[Tensor]) -> dict[Any, Tensor]:
        return Backward(primitives, self.outline, dict(zip(self.saved_layouts, inputs, strict=True))).run()

    @cached_property
    def prepared_forward(self) -> Executable:
        executable = self.backend.prepare_or_substitute(self.forward_schedule, self.input_layouts, "a forward pass")
        self.failure = self.failure or executable.failure
        return executable

    def _prepared_backward(self) -> Executable:
        """Like stock's, it obeys the TF32 setting of the moment at which it runs."""
        precision = self.backend.precision
        if precision.dtype == torch.float32:
            precision = Precision.now(precision.dtype, precision.autocast)
        if (executable := self._backwards.get(precision)) is None:
            backend, layouts = replace(self.backend, precision=precision), list(self.saved_layouts.values())
            executable = backend.prepare_or_substitute(self.backward_schedule, layouts, "a backward pass")
            self._backwards[precision], self.failure = executable, self.failure or executable.failure
        return executable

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
        return self.prepared_forward(tensors)

    def to_save(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """What the backward schedule reads."""
        return [*map(inputs.__getitem__, self._saved), *outputs[0 if self.saves_output else 1 :]]

    def backward(self, saved: Sequence[Tensor], gradient: Tensor) -> dict[Any, Tensor]:
        tensors = [*saved, gradient]
        for i, layout in self._saved_images:
            tensors[i] = conform(tensors[i], layout)
        executable = self._prepared_backward()
        results = executable(tensors)
        return dict(zip(executable.names, results, strict=True))

    def backward_plainly(self, saved: Sequence[Tensor], reserve: Reserve, gradient: Tensor) -> dict[Any, Tensor]:
        """The same gradients from PyTorch's operators, which autograd and vmap can see through."""
        reserve.check()
        tensors = dict(zip(list(self.saved_layouts)[:-1], saved, strict=False))
        tensors |= zip(map(self.input_names.__getitem__, self._reserved), reserve.weights, strict=True)
        if "x" not in tensors:
            tensors["x"] = saved[-1] if self.reserves_x else self.outline.copied_input(tensors["x copy"])
        return plain.gradients(self.outline, tensors, gradient, self.backend.precision.dtype)

    def __call__(self, x: Tensor, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """The output and the affines, given all of the chain's tensors."""
        outline = self.outline
        inputs = [x, *map(tensors.__getitem__, outline.slots)]
        if outline.masks:
            inputs += self.draw_masks()
        if not outline.saving:
            return self.forward(inputs)
        reserve = Reserve(x if self.reserves_x else None, list(map(inputs.__getitem__, self._reserved)))
        outputs: Sequence[Tensor] = Differentiable.apply(self, reserve, *inputs)
        return outputs


def send_back(op: Op, saved: Sequence[Tensor], reserve: Reserve, gradient: Tensor) -> tuple[Tensor | None, ...]:
    if torch.is_autocast_enabled(op.device_type):
        with torch.autocast(op.device_type, enabled=False):
            return send_back(op, saved, reserve, gradient)
    if torch.is_grad_enabled() or private.is_transforming() or private.is_legacy_batched(gradient):
        results = op.backward_plainly(saved, reserve, gradient)
    else:
        results = op.backward(saved[:-1] if op.reserves_x else saved, gradient)
    return tuple(map(results.get, op.input_names))


class Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Op, reserve: Reserve, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        outputs = op.forward(inputs)
        ctx.op, ctx.reserve = op, reserve
        ctx.save_for_backward(*op.to_save(inputs, outputs), *reserve.take_image())
        ctx.mark_non_differentiable(outputs[1])
        ctx.set_materialize_grads(False)
        return outputs[0], outputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * (2 + len(ctx.op.input_names))
        # Compiled autograd cannot trace a plan.
        function = torch.compiler.disable(send_back) if torch.compiler.is_dynamo_compiling() else send_back
        return None, None, *function(ctx.op, ctx.saved_tensors, ctx.reserve, gradient)
