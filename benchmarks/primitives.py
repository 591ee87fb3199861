"""Jobs that time each primitive against its roofline, on layers of DenseNet-121 at batch 256 and VGG-16 at 128."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bbkernels.kernels.backend import Backend, Precision
from bbkernels.kernels.geometry import HALVING, STEM_POOL
from bbkernels.kernels.operands import (
    IDENTITY,
    Activation,
    ConvBackward,
    Correction,
    GradientSink,
    Pool,
    Sink,
    square_filter,
)
from bbkernels.kernels.primitives import Primitives
from bbkernels.kernels.runtime.gpu import chip_of, default_device
from bbkernels.kernels.runtime.recording import Layout
from bbkernels.timing import captured, milliseconds

from .jobs import Figures, Job, await_turn
from .rehearsal import duration, rehearsing

DEVICE = default_device()
DTYPE, BATCH, VGG_BATCH = (torch.float16, 1, 1) if rehearsing() else (torch.bfloat16, 256, 128)
WIDE, BOTTLENECK, THIN, POOLED = (
    (BATCH, channels, size, size) for channels, size in ((320, 28), (128, 28), (32, 28), (320, 14))
)
STEM, STEM_POOLED = (BATCH, 64, 112, 112), (BATCH, 64, 56, 56)
NARROWING, GROWING = (128, 320, 1, 1), (32, 128, 3, 3)
#: A name, the shapes of the operands, the product's FLOPs, and a function that returns what it writes.
PRIMITIVES: dict[str, tuple[list[tuple[int, ...]], float, Callable[..., list[Tensor]]]] = {}


def flops(out: tuple[int, ...], *weights: tuple[int, ...]) -> float:
    return 2.0 * out[0] * out[2] * out[3] * sum(a * b * c * d for a, b, c, d in weights)


def primitive(name: str, *shapes: tuple[int, ...], work: float = 0.0) -> Callable[[Any], None]:
    return lambda function: PRIMITIVES.update({name: (list(shapes), work, function)})


def norm(affine: Tensor) -> Activation:
    return Activation(affine, True)


@primitive("dense layer, inference", WIDE, (4, 320), NARROWING, (4, 128), GROWING, work=flops(WIDE, NARROWING, GROWING))
def _(k: Primitives, x: Tensor, before: Tensor, first: Tensor, between: Tensor, second: Tensor) -> list[Tensor]:
    k.conv_stack(
        x,
        norm(before),
        [(square_filter(first), norm(between)), (square_filter(second), IDENTITY)],
        None,
        Sink(out := k.image(THIN)),
    )
    return [out]


def conv(k: Primitives, x: Tensor, before: Tensor, weight: Tensor) -> list[Tensor]:
    k.conv(
        x,
        norm(before),
        square_filter(weight),
        Sink(out := k.image(square_filter(weight).output_shape(x.shape)), measure=True),
    )
    return [out]


def conv_backward(
    k: Primitives, gradient: Tensor, x: Tensor, before: Tensor, weight: Tensor, *so_far: Tensor
) -> list[Tensor]:
    out, weight_gradient = so_far[0] if so_far else k.image(x.shape), k.image(weight.shape, torch.float32)
    into = GradientSink(x.shape, out, x, norm(before), accumulate=bool(so_far), sums=True)
    k.conv_backward(ConvBackward(gradient, square_filter(weight), into, weight_gradient))
    return [out, weight_gradient]


primitive("1x1 with statistics", WIDE, (4, 320), NARROWING, work=flops(WIDE, NARROWING))(conv)
primitive("3x3 with statistics", BOTTLENECK, (4, 128), GROWING, work=flops(THIN, GROWING))(conv)
primitive("1x1 backward", BOTTLENECK, WIDE, (4, 320), NARROWING, WIDE, work=2 * flops(WIDE, NARROWING))(conv_backward)
primitive("3x3 backward", THIN, BOTTLENECK, (4, 128), GROWING, work=2 * flops(THIN, GROWING))(conv_backward)


@primitive("stem and pool", (BATCH, 3, 224, 224), (64, 3, 7, 7), (4, 64), work=flops(STEM, (64, 3, 7, 7)))
def _(k: Primitives, x: Tensor, weight: Tensor, after: Tensor) -> list[Tensor]:
    k.conv_stack(
        x,
        IDENTITY,
        [(square_filter(weight, None, 2), norm(after))],
        Pool(STEM_POOL, None),
        Sink(out := k.image(STEM_POOLED)),
    )
    return [out]


@primitive(
    "VGG's first stage",
    (VGG_BATCH, 3, 224, 224),
    (64, 3, 3, 3),
    (64, 64, 3, 3),
    work=flops((VGG_BATCH, 0, 224, 224), (64, 67, 3, 3)),
)
def _(k: Primitives, x: Tensor, *weights: Tensor) -> list[Tensor]:
    convs = [(square_filter(weight), Activation(relu=True)) for weight in weights]
    k.conv_stack(x, IDENTITY, convs, Pool(HALVING, None), Sink(out := k.image((VGG_BATCH, 64, 112, 112))))
    return [out]


@primitive("max pool with statistics", STEM, (4, 64))
def _(k: Primitives, x: Tensor, before: Tensor) -> list[Tensor]:
    out, winners = k.image(STEM_POOLED), k.image(STEM_POOLED, torch.uint8)
    k.max_pool(x, norm(before), STEM_POOL, Sink(out, measure=True), winners)
    return [out, winners]


@primitive("average", WIDE, (4, 320))
def _(k: Primitives, x: Tensor, before: Tensor) -> list[Tensor]:
    k.average(x, norm(before), HALVING, Sink(out := k.image(POOLED)))
    return [out]


@primitive("average backward", POOLED, WIDE, (4, 320))
def _(k: Primitives, gradient: Tensor, x: Tensor, before: Tensor) -> list[Tensor]:
    k.average_backward(gradient, HALVING, GradientSink(WIDE, out := k.image(WIDE), x, norm(before), sums=True))
    return [out]


@primitive("correction", STEM, STEM, (64, 2))
def _(k: Primitives, gradient: Tensor, x: Tensor, terms: Tensor) -> list[Tensor]:
    k.correct(gradient, Correction(x, terms, 0), None, out := k.image(STEM))
    return [out]


def ceilings() -> tuple[float, float]:
    """Bytes and FLOPs in a millisecond, measured on a large copy and a large product."""
    side = 64 if rehearsing() else 8192
    source = torch.randn(8 * side, side, device=DEVICE, dtype=DTYPE)
    square = source[:side]
    copying, multiplying = milliseconds(source.clone, duration(0.3)), milliseconds(lambda: square @ square, duration(1))
    return 2 * source.nbytes / copying, 2 * side**3 / multiplying


def operand(shape: tuple[int, ...]) -> Tensor:
    values = torch.randn(shape, device=DEVICE)
    return values.to(dtype=DTYPE, memory_format=torch.channels_last) if len(shape) == 4 else values


def time_primitive(name: str) -> Figures:
    shapes, work, function = PRIMITIVES[name]
    inputs = [operand(shape) for shape in shapes]
    backend = Backend(DEVICE, Precision(DTYPE), chip_of(DEVICE))
    plan = backend.prepare(lambda k, tensors: dict(enumerate(function(k, *tensors))), [Layout.of(x) for x in inputs])
    moved = sum(tensor.nbytes for tensor in [*inputs, *plan(inputs)])
    await_turn()
    taken = milliseconds(captured(lambda: plan(inputs)), duration(0.2))
    byte_rate, flop_rate = ceilings()
    yield "bbkernels", {"milliseconds": taken, "floor": max(moved / byte_rate, work / flop_rate)}


def job(name: str) -> Job:
    return Job("primitives", name, ("bbkernels",), partial(time_primitive, name))
