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

from .. import private
from ..kernels.backend import Backend, Precision
from ..kernels.runtime.gpu import chip_of
from ..kernels.runtime.recording import Layout
from ..version import VERSION
from .cache import ProgramCache
from .demand import Demand
from .op import Op
from .program import Program, Signature, SignatureCache, as_numbers, signature_of
from .shapes import Described, stock_dtypes, stock_formats
from .steps import Conv, Step, cut, decode, encode, is_tapped, running_slots, slots

MOST_OPERATORS = 4096  # in all the graphs that are in use


class Request(NamedTuple):
    steps: tuple[Step, ...]
    dtype: torch.dtype
    autocast: bool
    wanted: tuple[bool, ...]  # the gradient of x, and then of each tensor
    signature_cache: SignatureCache
    programs: ProgramCache


def dtype_named(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name.removeprefix("torch."))
    return dtype


@functools.lru_cache(MOST_OPERATORS)
def parse(text: str) -> Request:
    _, encoded, dtype, autocast, wanted = ast.literal_eval(text)
    steps = tuple(map(decode, encoded))
    signature_cache = SignatureCache(steps, [*slots(*steps), *running_slots(*steps)], wanted[1:])
    return Request(steps, dtype_named(dtype), autocast, wanted, signature_cache, ProgramCache())


def find_program(request: Request, signature: Signature, x: Layout, device: torch.device, fake: bool) -> Program:
    # Dynamo has no guard on cuDNN's TF32 setting, so it is read on every call, as cuDNN reads it.
    precision = Precision.now(request.dtype, request.autocast)
    if fake:  # sizes may be symbolic, and so cannot be looked up
        return Program(signature, Described(x, device, request.wanted[0]), Backend(device, precision, None), grad=True)
    facts = x.shape, x.strides, x.dtype, device, request.wanted[0]
    chip = chip_of(device) if x.shape[0] else None
    return request.programs.find(signature, facts, precision, chip, grad=True, separate_outputs=True)


def program_of(text: str, x: Tensor, tensors: Sequence[Tensor], fake: bool = False) -> Program:
    request = parse(text)
    if fake:
        signature = Signature(request.steps, request.signature_cache.describe(tensors))
    else:
        signature = request.signature_cache.remembered(tensors) or request.signature_cache.compute(tensors)
    return find_program(request, signature, Layout.of(x), x.device, fake)


def describe_inputs(x: Tensor, tensors: Sequence[Tensor]) -> str:
    """For the backward operator, which is given only the tensors that it reads."""
    layouts = [(tuple(map(int, t.shape)), tuple(map(int, t.stride())), str(t.dtype)) for t in tensors]
    return repr((str(x.dtype), layouts))


@functools.lru_cache(MOST_OPERATORS)
def parse_inputs(text: str, inputs: str, device: torch.device) -> tuple[torch.dtype, Signature]:
    request = parse(text)
    (x_dtype, layouts) = ast.literal_eval(inputs)
    tensors = [
        Described(Layout(shape, strides, dtype_named(dtype)), device, wanted)
        for (shape, strides, dtype), wanted in zip(layouts, request.wanted[1:], strict=True)
    ]
    return dtype_named(x_dtype), signature_of(request.steps, tuple(zip(slots(*request.steps), tensors, strict=True)))


def backward_op(text: str, inputs: str, shape: list[int], strides: list[int], device: torch.device, fake: bool) -> Op:
    x_dtype, signature = parse_inputs(text, inputs, device)
    (op,) = find_program(parse(text), signature, Layout(tuple(shape), tuple(strides), x_dtype), device, fake).ops
    return op


@torch.library.custom_op("bbkernels::chain", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def chain(x: Tensor, tensors: list[Tensor], text: str, draw: Tensor | None) -> list[Tensor]:
    """The op's results and then its dropout masks. `draw` is random, so that no two calls with dropout are merged."""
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
    given: list[Tensor],
    unused: list[int],
    saved: list[Tensor],
    text: str,
    inputs: str,
    shape: list[int],
    strides: list[int],
) -> list[Tensor]:
    """The wanted gradients, from those of the outputs that are not `unused`. `shape` and `strides` are those of x."""
    op = backward_op(text, inputs, shape, strides, given[0].device, fake=False)
    with op.backend.current():
        results = op.backward(saved, given, Demand(tuple(unused)))
    return [results[name] for name in op.input_names if name in results]


def gradient_layouts(op: Op, unused: Sequence[int]) -> dict[Any, Layout]:
    """Of what `chain_backward` returns, by the input's name."""
    outline = op.outline.narrowed(Demand(tuple(unused)))
    of_x = {"x": outline.values[0].layout} if outline.flows[0] else {}
    return of_x | {slot: outline.layouts[slot].dense for slot in outline.slots if slot in outline.wanted}


@chain_backward.register_fake
def _(
    given: list[Tensor],
    unused: list[int],
    saved: list[Tensor],
    text: str,
    inputs: str,
    shape: list[int],
    strides: list[int],
) -> list[Tensor]:
    op = backward_op(text, inputs, shape, strides, given[0].device, fake=True)
    return [layout.empty(given[0].device) for layout in gradient_layouts(op, unused).values()]


def save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, tensors, text, _ = inputs
    arguments = (text, describe_inputs(x, tensors), list(x.shape), list(x.stride()))
    ctx.arguments = arguments
    op = ctx.op = backward_op(*arguments, x.device, fake=type(x) is not Tensor)
    count = len(op.output_layouts)
    ctx.save_for_backward(*op.to_save([x, *tensors, *output[count:]], output[:count]))
    ctx.mark_non_differentiable(*map(output.__getitem__, op.constants), *output[op.output_count + 1 :])
    ctx.set_materialize_grads(False)


def differentiate(ctx: Any, gradients: list[Tensor | None]) -> tuple[Any, ...]:
    if private.is_transforming():
        raise NotImplementedError("A compiled bbkernels operator takes no dual or batched gradient; call it uncompiled")
    op: Op = ctx.op
    given = [gradient for gradient in gradients[: op.output_count] if gradient is not None]
    found = {}
    if given:
        unused = list(op.unused(gradients[: op.output_count]))
        results = chain_backward(given, unused, list(ctx.saved_tensors), *ctx.arguments)
        found = dict(zip(gradient_layouts(op, unused), results, strict=True))
    x, *tensors = map(found.get, ("x", *op.outline.slots))
    return x, tensors, None, None


chain.register_autograd(differentiate, setup_context=save)


@torch.library.custom_op("bbkernels::update_running", mutates_args=("running",))
def update_running(
    affines: Tensor, running: list[Tensor], momenta: list[float], x: Tensor, tensors: list[Tensor], text: str
) -> None:
    """Only the sizes of `x` and `tensors` matter."""
    program = program_of(text, x, [*tensors, *running])
    with program.backend.current():
        program.update([affines], running, momenta)


def run_chain(
    steps: Sequence[Step], x: Tensor, tensors: list[Tensor], momenta: list[Any], precision: Precision
) -> list[Tensor]:
    """What `Program` does in eager mode, in a form that Dynamo can trace."""
    weights = {step.weight: Layout.of(tensors[step.weight]) for step in steps if isinstance(step, Conv)}
    formats = stock_formats(steps, Layout.of(x), weights)
    autocast = precision.dtype if precision.autocast else None
    dtypes = stock_dtypes(steps, x.dtype, dict(enumerate([tensor.dtype for tensor in tensors])), autocast)
    outputs = zip(run_ops(steps, x, tensors, momenta, precision), dtypes, formats, strict=True)
    return [image.to(dtype).contiguous(memory_format=format) for image, dtype, format in outputs]


def run_ops(
    steps: Sequence[Step], x: Tensor, tensors: list[Tensor], momenta: list[Any], precision: Precision
) -> list[Tensor]:
    """A chain's outputs, channels-last."""
    grad = torch.is_grad_enabled()
    trains = grad and any([tensor.requires_grad for tensor in [x, *tensors]])  # noqa: C419 - for Dynamo
    numbers = encode(tuple(as_numbers(momenta)))
    pieces = cut(steps) if trains else [list(steps)]
    maps: list[Tensor] = []
    for piece in pieces:
        used = [tensors[slot] for slot in slots(*piece)]
        wanted = tuple([grad and tensor.requires_grad for tensor in [x, *used]])
        encoded = tuple([encode(step) for step in piece])
        text = repr((VERSION, encoded, str(precision.dtype), precision.autocast, wanted))
        drops = any([layer.dropout for step in piece for layer in getattr(step, "layers", ())])  # noqa: C419
        results = chain(x, used, text, torch.rand((), device=x.device) if drops else None)
        taps = len([step for step in piece if is_tapped(step)])
        *tapped, out, affines = results[: taps + 2]
        running = [tensors[slot] for slot in running_slots(*piece)]
        if running:
            norms = len(running) // 3
            with torch.no_grad():
                update_running(affines, running, numbers[:norms], x, used, text)
            numbers = numbers[norms:]
        maps += tapped
        x = out
    return [*maps, x]
