"""What kernels do to their inputs: wait for them, load them, activate them and multiply them."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs(order):
    """Every kernel calls this before it touches memory."""
    if order.OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def in_order(order, index, count):
    return tl.where(order.backwards != 0, count - 1 - index, index)


@triton.jit
def claim_tile(order, channels, PIXELS: tl.constexpr, CHANNELS: tl.constexpr):
    """This program's row of tiles, its pixels as a column, and its channels."""
    await_inputs(order)
    program = in_order(order, tl.program_id(0), tl.num_programs(0))
    across = ((channels + CHANNELS - 1) // CHANNELS).to(tl.int32)
    tile = program // across
    pixel = tile * PIXELS + tl.arange(0, PIXELS)
    channel = program % across * CHANNELS + tl.arange(0, CHANNELS)
    return tile, pixel[:, None], channel


@triton.jit
def pick(values, index):
    """`values[index]` for a tuple of arguments and an index known only at run time."""
    value = values[0]
    for position in tl.static_range(1, len(values)):
        value = tl.where(index == position, values[position], value)
    return value


@triton.jit
def divide(index, size):
    """Unsigned division takes half the instructions."""
    return (tl.cast(index, tl.uint32) // tl.cast(size, tl.uint32)).to(tl.int32)


@triton.jit
def place(pixel, height, width):
    """The image, row and column of a pixel."""
    line = divide(pixel, width)
    image = divide(line, height)
    return image, line - image * height, pixel - line * width


@triton.jit
def within(index, size):
    return index.to(tl.uint32) < size.to(tl.uint32)


@triton.jit
def load_rows(x, pixel, channel, inside):
    return tl.load(x.data + (pixel * x.pitch + channel), inside & (channel < x.channels), 0.0)


@triton.jit
def load_window(x, pixel, tap, channel, inside):
    """What `tap` sees from each output pixel, and where that is image rather than padding."""
    down = tap // x.TAP_COLUMNS - x.PAD_ROWS
    right = tap % x.TAP_COLUMNS - x.PAD_COLUMNS
    if x.image_step is not None:
        image, row, column = place(pixel, x.height, x.width)
        corner = image * x.image_step + row * x.row_step + column * x.rows.pitch
    else:
        corner = pixel * x.rows.pitch
        if x.TAP_ROWS > 1:
            _, row, column = place(pixel, x.height, x.width)
            inside = inside & within(row + down, x.height)
            if x.TAP_COLUMNS > 1:
                inside = inside & within(column + right, x.width)
    offset = down * x.line + right * x.rows.pitch + channel
    tile = tl.load(x.rows.data + (corner + offset), inside & (channel < x.rows.channels), 0.0)
    return tile, inside


@triton.jit
def coefficient(activation, ROW: tl.constexpr, channel, AXIS: tl.constexpr = 0):
    """Row 0 is the scale, 1 the shift and 2 the mean, spread along the tile's pixel AXIS.

    It is loaded as a vector, which Triton can do in any layout. Without a norm it goes unused.
    """
    if activation.affine is not None:
        at = activation.affine + ROW * activation.pitch + channel
        value = tl.load(at, channel < activation.channels, 0.0)
    else:
        value = tl.zeros(channel.shape, tl.float32)
    return tl.expand_dims(value, AXIS)


@triton.jit
def normalize(tile, activation, scale, shift):
    if activation.affine is not None:
        tile = tile.to(tl.float32) * scale + shift
    return tile


@triton.jit
def rectify(tile, activation):
    if activation.RELU:
        tile = tl.maximum(tile.to(tl.float32), 0.0, propagate_nan=tl.PropagateNan.ALL)
    return tile


@triton.jit
def activate(tile, activation, channel):
    if activation.affine is not None:
        scale, shift = coefficient(activation, 0, channel), coefficient(activation, 1, channel)
        tile = normalize(tile, activation, scale, shift)
    return rectify(tile, activation)


@triton.jit
def load_activated(x, before, pixel, tap, channel, inside, MATH: tl.constexpr):
    """One tap of `before(x)`, ready to be multiplied."""
    tile, inside = load_window(x, pixel, tap, channel[None, :], inside)
    tile = operand(activate(tile, before, channel), MATH)
    if x.used is not None:
        # The filter is zero there, but a NaN in what lies beside must not reach the output.
        tile = tl.where(channel[None, :] < x.used, tile, 0.0)
    if before.affine is not None and x.TAP_ROWS > 1:
        # Padding is zero after the activation, so mask here rather than at the load.
        tile = tl.where(inside, tile, 0.0)
    return tile


@triton.jit
def operand(tile, MATH: tl.constexpr):
    if MATH == "bf16":
        tile = tile.to(tl.bfloat16)
    elif MATH == "fp16":
        tile = tile.to(tl.float16)
    elif MATH == "tf32":
        # Tensor cores truncate, a bias that would add up over the layers.
        tile = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [tile], tl.float32, is_pure=True, pack=1)
    return tile


@triton.jit
def multiply(left, right, total, MATH: tl.constexpr):
    return tl.dot(
        left, right, total, input_precision="ieee" if MATH == "fp32" else MATH if MATH == "tf32x3" else "tf32"
    )


@triton.jit
def as_accumulator(tile):
    """The same values, laid out among the threads as a product's result is.

    For a tile that is both an operand and part of an epilogue. Triton would otherwise bring it through shared memory
    once for each use, unswizzled. Adding it to a product of zeros makes Triton convert it once, for one MMA step.
    """
    left, right = tl.zeros((tile.shape[0], 16), tl.float16), tl.zeros((16, tile.shape[1]), tl.float16)
    return tl.dot(left, right, tile.to(tl.float32)).to(tile.dtype)
