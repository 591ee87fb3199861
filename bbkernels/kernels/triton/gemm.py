"""A convolution, or the gradient of its input, as the matrix product that `conv` and `thin_conv` compute."""

from typing import Any, NamedTuple

from torch import Tensor

from .. import filters
from ..builder import Builder
from ..operands import (
    IDENTITY,
    Activation,
    GradientSink,
    Sink,
    packed_channels,
    pixels,
)
from ..problems import ConvProblem, InputGradientProblem
from ..runtime.recording import Aligned
from ..sizes import ceil_div
from ..specs import Spec, operand_type
from .arguments import Windows, affine_relu, aligned_windows, epilogue, gradient_epilogue, image_windows, reach, windows
from .launch import launch_pass
from .pack_image import packed_image
from .tiles import Tiles


class Gemm(NamedTuple):
    """`pixels` by `taps * inputs` by `outputs`."""

    pixels: int
    inputs: int
    outputs: int
    taps: int
    math: str
    input_itemsize: int  # under autocast an image can be float32 though the products are not
    activated: bool = False
    rereads: bool = False  # the epilogue loads a tile of the layer's input, as most gradients' do

    @property
    def itemsize(self) -> int:
        """Of the products' operands, and so of the packed filter."""
        return operand_type(self.math).itemsize


def gemm_of(problem: ConvProblem[Spec] | InputGradientProblem[Spec]) -> Gemm:
    filter, math = problem.filter, problem.math
    if isinstance(problem, InputGradientProblem):
        gradient, rereads = problem.gradient, problem.into.x is not None
        shape = gradient.pixels, filter.outputs, filter.inputs, filter.size**2
        return Gemm(*shape, math, gradient.dtype.itemsize, rereads=rereads)
    x, count = problem.x, problem.out.tensor.pixels
    if filter.reads_image:  # each tap is a whole row of the filter
        row = (filter.size + 1) * packed_channels(filter.inputs)
        return Gemm(count, row, filter.outputs, filter.size, math, operand_type(math).itemsize)
    return Gemm(count, reach(x), filter.outputs, filter.size**2, math, x.dtype.itemsize, not problem.before.identity)


class GemmOperands(NamedTuple):
    x: Windows
    before: Activation
    weight: Tensor  # packed
    bias: Tensor | None
    out: Sink | GradientSink
    math: str

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the result."""
        return self.out.tensor.shape if isinstance(self.out, Sink) else self.out.shape


def prepare(builder: Builder, conv: ConvProblem | InputGradientProblem) -> GemmOperands:
    """Pack the filter, and an image."""
    filter, math = conv.filter, conv.math
    if isinstance(conv, InputGradientProblem):
        weight = builder.packed(filter.weight, filters.backward_layout(filter.weight), math)
        return GemmOperands(windows(conv.gradient, filter.size), IDENTITY, weight, None, conv.into, math)
    if filter.reads_image:
        x = image_windows(packed_image(builder, conv.x, conv.before, filter), filter, conv.out.tensor.shape)
        before, layout = IDENTITY, filters.image_layout(filter.weight)
    else:
        x = aligned_windows(conv.x, filter.size)
        before, layout = conv.before, filters.forward_layout(filter.weight, x.rows.channels)
    return GemmOperands(x, before, builder.packed(filter.weight, layout, math), filter.bias, conv.out, math)


def launch_gemm(builder: Builder, kernel: Any, operands: GemmOperands, tiles: Tiles, owned_pixels: int) -> Any:
    """Each program finishes `owned_pixels`. Returns the statistics or sums that the sink asks for."""
    count, outputs, out = pixels(operands.shape), operands.shape[1], operands.out
    rows_of_tiles = ceil_div(count, owned_pixels)
    measured: Any
    sink: Any
    if isinstance(out, Sink):
        measured = builder.partials(out, rows_of_tiles)
        sink = epilogue(out, measured, operands.bias)
    else:
        measured = builder.sums(out, rows_of_tiles)
        sink = gradient_epilogue(out, measured)
    launch_pass(
        builder,
        kernel,
        (rows_of_tiles * ceil_div(outputs, tiles.channels), 1),
        tiles,
        x=operands.x,
        before=affine_relu(operands.before),
        weight=operands.weight,
        sink=sink,
        pixels=count,
        outputs=Aligned(outputs),
        DEPTH=tiles.depth,
        MATH=operands.math,
    )
    return measured
