"""Chains as `torch.library` operators, which is how `torch.compile` keeps our kernels.

An operator takes its steps as text, so that a cached graph means the same in another process.
The text holds our version too, so that no other release reuses the graph.
"""

import ast
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.backend import Backend, Precision
from ..kernels.gpu import chip_of
from ..kernels.recording import Layout
from ..version import VERSION
from .program import MOST_PROGRAMS, Program, Signature, Signer, cut, program_for
from .shapes import Described, stock_format
from .steps import Average, Conv, Step, decode, encode, running_slots, slots


class Request(NamedTuple):
    steps: tuple[Step, ...]
    dtype: torch.dtype
    autocast: bool
    wanted: tuple[bool, ...]  # the gradient of x, and then of each tensor
    signer: Signer


@functools.lru_cache(MOST_PROGRAMS)
def parse(text: str) -> Request:
    _, encoded, dtype, autocast, wanted = ast.literal_eval(text)
    steps = tuple(map(decode, encoded))
    signer = Signer(steps, [*slots(*steps), *running_slots(*steps)], wanted[1:])
    return Request(steps, getattr(torch, dtype.removeprefix("torch.")), autocast, wanted, signer)


def program_of(text: str, x: Tensor, tensors: Sequence[Tensor], fake: bool = False) -> Program:
    request = parse(text)
    described = Described.of(x)._replace(requires_grad=request.wanted[0])
    # Dynamo has no guard on cuDNN's TF32 setting, so it is read on every call, as cuDNN reads it.
    precision = Precision.now(request.dtype, request.autocast)
    if fake:  # sizes may be symbolic, and so cannot be looked up
        signature = Signature(request.steps, request.signer.describe(tensors))
        return Program(signature, described, Backend(x.device, precision, None), grad=True)
    backend = Backend(x.device, precision, chip_of(x.device), separate_outputs=True)
    return program_for(request.signer.remembered(tensors) or request.signer.sign(tensors), described, backend, True)


@torch.library.custom_op("bbkernels::chain", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def chain(x: Tensor, tensors: list[Tensor], text: str, draw: Tensor | None) -> list[Tensor]:
    """The op's outputs and then its dropout masks. `draw` is random, so that no two calls with dropout are merged."""
    (op,) = program_of(text, x, tensors).ops
    with op.backend.current():
        masks = op.draw_masks()
        return [*op.forward([x, *tensors, *masks]), *masks]


@chain.register_fake
def _(x: Tensor, tensors: list[Tensor], text: str, draw: Tensor | None) -> list[Tensor]:
    (op,) = program_of(text, x, tensors, fake=True).ops
    return [layout.empty(x.device) for layout in (*op.output_layouts.values(), *op.outline.masks.values())]


@torch.library.custom_op("bbkernels::chain_backward", mutates_args=())
def chain_backward(
    gradient: Tensor, x: Tensor, tensors: list[Tensor], out: Tensor | None, rest: list[Tensor], text: str
) -> list[Tensor]:
    """The wanted gradients. `out` and `rest` are what `chain` returned."""
    (op,) = program_of(text, x, tensors).ops
    count = len(op.output_layouts) - 1
    with op.backend.current():
        results = op.backward(op.to_save([x, *tensors, *rest[count:]], [out, *rest[:count]]), gradient)
    return [results[name] for name in op.input_names if name in results]


@chain_backward.register_fake
def _(
    gradient: Tensor, x: Tensor, tensors: list[Tensor], out: Tensor | None, rest: list[Tensor], text: str
) -> list[Tensor]:
    (op,) = program_of(text, x, tensors, fake=True).ops
    layouts = [op.outline.values[0].layout, *(Layout.of(tensor).dense for tensor in tensors)]
    return [layout.empty(x.device) for layout, wanted in zip(layouts, parse(text).wanted, strict=True) if wanted]


def save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, tensors, ctx.text, _ = inputs
    last = parse(ctx.text).steps[-1]
    # As in stock, only a ReLU at the end keeps the output, so others may be changed in place.
    rectified = isinstance(last, Average) and last.relu and not last.norm
    ctx.save_for_backward(x, *tensors, output[0] if rectified else None, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    wanted, saved = parse(ctx.text).wanted, list(ctx.saved_tensors)
    out, *rest = saved[len(wanted) :]
    found = iter(chain_backward(gradients[0], saved[0], saved[1 : len(wanted)], out, rest, ctx.text))
    x, *tensors = (next(found) if flag else None for flag in wanted)
    return x, tensors, None, None


chain.register_autograd(differentiate, setup_context=save)


@torch.library.custom_op("bbkernels::update_running", mutates_args=("running",))
def update_running(affines: Tensor, running: list[Tensor], x: Tensor, tensors: list[Tensor], text: str) -> None:
    """Only the sizes of `x` and `tensors` matter."""
    program = program_of(text, x, [*tensors, *running])
    with program.backend.current():
        program.update([affines], running)


def run_chain(steps: Sequence[Step], x: Tensor, tensors: list[Tensor], precision: Precision) -> Tensor:
    """What `Program` does in eager mode, in a form that Dynamo can trace."""
    weights = {step.weight: Layout.of(tensors[step.weight]) for step in steps if isinstance(step, Conv)}
    grad, memory_format = torch.is_grad_enabled(), stock_format(steps, Layout.of(x), weights)
    trains = grad and any([tensor.requires_grad for tensor in [x, *tensors]])  # noqa: C419 - for Dynamo
    for piece in cut(steps) if trains else [list(steps)]:
        used = [tensors[slot] for slot in slots(*piece)]
        wanted = tuple([grad and tensor.requires_grad for tensor in [x, *used]])
        text = repr(
            (VERSION, tuple([encode(step) for step in piece]), str(precision.dtype), precision.autocast, wanted)
        )
        drops = any([layer.dropout for step in piece for layer in getattr(step, "layers", ())])  # noqa: C419
        outputs = chain(x, used, text, torch.rand((), device=x.device) if drops else None)
        if running := [tensors[slot] for slot in running_slots(*piece)]:
            with torch.no_grad():
                update_running(outputs[1], running, x, used, text)
        x = outputs[0]
    return x.contiguous(memory_format=memory_format)
