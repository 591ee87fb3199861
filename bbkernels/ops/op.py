"""One node of the autograd graph. It is functional: its caller updates running statistics."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial, reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import private
from ..kernels.backend import Backend, Executable, Precision
from ..kernels.primitives import Primitives
from ..kernels.reference import ShapesOnly
from ..kernels.runtime.recording import ALIGNMENT, Layout
from . import plain
from .backward import Backward
from .demand import EVERYTHING, Demand, unasked_inputs
from .forward import Forward
from .outline import Outline
from .saving import LaterOutputs, Reserve, unwatched


def conform(tensor: Tensor, layout: Layout) -> Tensor:
    """An image or weight as a plan expects it. Offloading, for one, returns them with other strides."""
    if tensor.stride() == layout.strides and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return layout.empty(tensor.device).copy_(tensor)


class PreparedBackward(NamedTuple):
    executable: Executable
    images: list[tuple[int, Layout]]  # among its inputs, by position


class Op:
    """Its inputs are x, the tensors in `outline.slots`, and the dropout masks.

    Its results are the images in `outline.outputs`, the affines, and then what else the backward pass needs.
    """

    def __init__(self, outline: Outline, x: Layout, backend: Backend) -> None:
        self.outline, self.backend, self.device_type = outline, backend, backend.device.type
        self.input_names = ("x", *outline.slots, *outline.masks)
        self.input_layouts = [x, *(outline.layouts[slot] for slot in outline.slots), *outline.masks.values()]
        self._weights = [i for i, layout in enumerate(self.input_layouts) if i and len(layout.shape) > 2]
        reread = {outline.name(i) for i in range(len(outline.steps)) if outline.rereads(i)}
        self.output_count = len(outline.outputs)
        self._saved_outputs = [i for i, name in enumerate(outline.outputs.values()) if name in reread]
        #: The positions of the results that have no gradient, up to the affines.
        self.constants = [i for i, number in enumerate(outline.outputs) if not outline.requires_grad(number)]
        self.constants.append(self.output_count)
        #: The position of each saved output after the first, by its number.
        self.later_outputs = {number: i for i, number in enumerate(outline.outputs) if i and i in self._saved_outputs}
        read = {*reread, *outline.reread_weights, *outline.masks}
        if not outline.stock_copies_input:
            # Where stock saves x too, that is the cheapest way to keep it for a gradient of a gradient.
            read.add("x")
        self._saved = [i for i, name in enumerate(self.input_names) if name in read]
        self._reserved = [i for i, name in enumerate(self.input_names) if i and name not in read]
        # A copy of x can stand in for its values, but not for its place in the graph.
        self.reserves_x = "x" not in read and (outline.flows[0] or not outline.copies_input)
        self._backwards: dict[tuple[Precision, Demand], PreparedBackward] = {}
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
        """The backward schedule's inputs: what is saved, and then each output's gradient."""
        inputs = list(zip(self.input_names, self.input_layouts, strict=True))
        saved = self.to_save(inputs, list(self.output_layouts.items()))
        gradients = [(("gradient", i), self.outline.values[i].layout) for i in self.outline.outputs]
        return dict([*saved, *gradients])

    def _backward_layouts(self, demand: Demand) -> dict[Any, Layout]:
        absent = [("gradient", i) for i in demand.unused]
        return {name: layout for name, layout in self.saved_layouts.items() if name not in absent}

    def backward_schedule(
        self, primitives: Primitives, inputs: Sequence[Tensor], demand: Demand = EVERYTHING
    ) -> dict[Any, Tensor]:
        tensors = dict(zip(self._backward_layouts(demand), inputs, strict=True))
        return Backward(primitives, self.outline.narrowed(demand), tensors).run()

    @cached_property
    def prepared_forward(self) -> Executable:
        executable = self.backend.prepare_or_substitute(self.forward_schedule, self.input_layouts, "a forward pass")
        self.failure = self.failure or executable.failure
        return executable

    def _prepared_backward(self, demand: Demand) -> PreparedBackward:
        """Like stock's, it obeys the TF32 setting of the moment at which it runs."""
        precision = self.backend.precision
        if precision.dtype == torch.float32:
            precision = Precision.now(precision.dtype, precision.autocast)
        if (prepared := self._backwards.get((precision, demand))) is None:
            backend = replace(self.backend, precision=precision)
            layouts = list(self._backward_layouts(demand).values())
            schedule = partial(self.backward_schedule, demand=demand)
            executable = backend.prepare_or_substitute(schedule, layouts, "a backward pass")
            images = [(i, layout) for i, layout in enumerate(layouts) if len(layout.shape) > 2]
            prepared = self._backwards[precision, demand] = PreparedBackward(executable, images)
            self.failure = self.failure or executable.failure
        return prepared

    def draw_masks(self) -> list[Tensor]:
        masks = []
        for layer, layout in self.outline.masks.items():
            mask = layout.empty(self.backend.device)
            if layer.drops_channels:
                channels = mask.new_empty(*layout.shape[:2], *[1] * (mask.dim() - 2))
                masks.append(mask.copy_(channels.bernoulli_(1 - layer.dropout)))
            else:
                masks.append(mask.bernoulli_(1 - layer.dropout))
        return masks

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        tensors = [conform(inputs[0], self.input_layouts[0]), *inputs[1:]]
        # Kernels read some weights in place, and those can start anywhere in a flat buffer.
        if reduce(or_, map(Tensor.data_ptr, map(tensors.__getitem__, self._weights)), 0) % ALIGNMENT:
            for i in self._weights:
                tensors[i] = conform(tensors[i], self.input_layouts[i])
        return self.prepared_forward(tensors)

    def to_save(self, inputs: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        """What the backward schedule reads."""
        outputs = map(results.__getitem__, self._saved_outputs) if self._saved_outputs else ()
        return [*map(inputs.__getitem__, self._saved), *outputs, *results[self.output_count :]]

    def unused(self, gradients: Sequence[Tensor | None]) -> tuple[int, ...]:
        """The outputs whose gradient is None."""
        return tuple([i for i, gradient in zip(self.outline.outputs, gradients, strict=True) if gradient is None])

    def backward(self, saved: Sequence[Tensor], given: Sequence[Tensor], demand: Demand) -> dict[Any, Tensor]:
        """`given` has the gradients of the outputs that are used."""
        executable, images = self._prepared_backward(demand)
        tensors = [*saved, *given]
        for i, layout in images:
            tensors[i] = conform(tensors[i], layout)
        results = executable(tensors)
        return dict(zip(executable.names, results, strict=True))

    def backward_plainly(
        self, saved: Sequence[Tensor], reserve: Reserve, gradients: Sequence[Tensor | None], demand: Demand
    ) -> dict[Any, Tensor]:
        """The same gradients from PyTorch's operators, which autograd and vmap can see through."""
        reserve.check()
        tensors = dict(zip(list(self.saved_layouts)[: -self.output_count], saved, strict=False))
        tensors |= zip(map(self.input_names.__getitem__, self._reserved), reserve.weights, strict=True)
        if "x" not in tensors:
            tensors["x"] = saved[-1] if self.reserves_x else self.outline.copied_input(tensors["x copy"])
        return plain.gradients(self.outline.narrowed(demand), tensors, gradients, self.backend.precision.dtype)

    def __call__(self, x: Tensor, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """The outputs and the affines, given all of the chain's tensors."""
        outline = self.outline
        inputs = [x, *map(tensors.__getitem__, outline.slots)]
        if outline.masks:
            inputs += self.draw_masks()
        if not outline.saving:
            return self.forward(inputs)[: self.output_count + 1]
        reserve = Reserve(x if self.reserves_x else None, list(map(inputs.__getitem__, self._reserved)))
        outputs: Sequence[Tensor] = Differentiable.apply(self, reserve, *inputs)
        return outputs


def send_back(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    op: Op = ctx.op
    if torch.is_autocast_enabled(op.device_type):
        with torch.autocast(op.device_type, enabled=False):
            return send_back(ctx, gradients)
    given = [gradient for gradient in gradients if gradient is not None]
    if not given:
        return (None,) * len(op.input_names)
    unused = op.unused(gradients) if len(given) < len(gradients) else ()
    unasked = () if op.outline.synchronized else unasked_inputs(ctx, op.input_names)  # other ranks need it all
    demand = Demand(unused, unasked) if unused or unasked else EVERYTHING
    if ctx.later_outputs is not None:
        ctx.later_outputs.check(op.outline.last_used(demand))
    saved = ctx.saved_tensors
    if torch.is_grad_enabled() or private.is_transforming() or any(map(private.is_legacy_batched, given)):
        results = op.backward_plainly(saved, ctx.reserve, gradients, demand)
    else:
        results = op.backward(saved[:-1] if op.reserves_x else saved, given, demand)
    return tuple(map(results.get, op.input_names))


class Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Op, reserve: Reserve, *inputs: Tensor) -> tuple[Tensor, ...]:
        results = op.forward(inputs)
        returned = tuple(results[: op.output_count + 1])
        ctx.op, ctx.reserve, ctx.later_outputs = op, reserve, None
        # Autograd checks all that is saved for changes, needed or not, unless hooks have taken it away.
        if op.later_outputs and not private.has_saved_tensors_hooks():
            ctx.later_outputs = LaterOutputs({number: results[i] for number, i in op.later_outputs.items()})
            for i in op.later_outputs.values():
                results[i] = unwatched(results[i])
        ctx.save_for_backward(*op.to_save(inputs, results), *reserve.take_image())
        ctx.mark_non_differentiable(*map(returned.__getitem__, op.constants))
        ctx.set_materialize_grads(False)
        return returned

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        # Compiled autograd cannot trace a plan.
        function = torch.compiler.disable(send_back) if torch.compiler.is_dynamo_compiling() else send_back
        return None, None, *function(ctx, gradients[:-1])
