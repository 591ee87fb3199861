"""Tile sizes, as pure functions of the problem and the chip. `benchmarks/sweep.py` tunes them."""

from dataclasses import dataclass, replace

from .chip import Chip

HALF, FULL = ("bf16", "fp16"), ("fp32", "tf32x3")
INTERPRETER_ELEMENTS = 1 << 19  # a program costs the interpreter milliseconds, so it gets few


@dataclass(frozen=True)
class Tiles:
    pixels: int
    channels: int
    depth: int = 0
    warps: int = 4
    stages: int = 1
    waves: int = 1  # programs per processor, in kernels that loop over pixels
    prefetch: bool = False


@dataclass(frozen=True)
class Problem:
    """A convolution as a matrix product: `pixels` by `taps * inputs` by `outputs`."""

    pixels: int
    inputs: int
    outputs: int
    taps: int
    math: str  # "bf16", "fp16", "tf32", "tf32x3" or "fp32"
    activated: bool = False
    rereads: bool = False  # the epilogue loads a tile of the layer's input, as most gradients' do
    # Of the images that a kernel loads. Under autocast they can be float32 though the products are not.
    input_itemsize: int = 2
    output_itemsize: int = 2

    @property
    def itemsize(self) -> int:
        """Of the products' operands, and so of the packed filter."""
        return 2 if self.math in HALF else 4

    def reading(self, input_itemsize: int, output_itemsize: int = 2) -> "Problem":
        return replace(self, input_itemsize=input_itemsize, output_itemsize=output_itemsize)


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def power_of_two(size: int, most: int, least: int = 16) -> int:
    return max(least, min(1 << most.bit_length() - 1, 1 << (size - 1).bit_length()))


def programs(problem: Problem, tiles: Tiles) -> int:
    return ceil_div(problem.pixels, tiles.pixels) * ceil_div(problem.outputs, tiles.channels)


def _interpreted(problem: Problem) -> Tiles:
    channels, depth = power_of_two(problem.outputs, 512), power_of_two(problem.inputs, 512)
    return Tiles(power_of_two(problem.pixels + 2, INTERPRETER_ELEMENTS // max(channels, depth)), channels, depth)


def _fitted(tiles: Tiles, stage_bytes: int, chip: Chip, fixed_bytes: int = 0) -> Tiles:
    """Drop pipeline stages until they fit the chip."""
    room = chip.shared_memory - fixed_bytes - 4096
    return replace(tiles, stages=max(1, min(tiles.stages, room // stage_bytes)))


def smaller(tiles: Tiles) -> Tiles:
    """The next tiles to try where a compiled kernel needs more than the chip has. At the end, the same ones."""
    if tiles.stages > 2:
        return replace(tiles, stages=tiles.stages - 1)
    if tiles.depth > 32:
        return replace(tiles, depth=tiles.depth // 2)
    if tiles.pixels > 16:
        return replace(tiles, pixels=tiles.pixels // 2)
    return replace(tiles, stages=1)


def conv(problem: Problem, chip: Chip) -> Tiles:
    if chip.interpreted:
        return _interpreted(problem)
    channels = power_of_two(problem.outputs, 128)
    if problem.math == "fp32":
        return Tiles(64, min(channels, 64), 16, 4, 2)
    if problem.math == "tf32x3":
        return Tiles(64, min(channels, 64), power_of_two(problem.inputs, 32), 4, 3)
    depth = power_of_two(problem.inputs, 128 // problem.itemsize)
    tiles = Tiles(128, channels, depth, 4, 3)
    if programs(problem, tiles) < 4 * chip.processors:
        tiles = replace(tiles, pixels=64)
    elif problem.rereads and problem.math == "tf32" and channels == 128:
        tiles = replace(tiles, warps=8)  # four would spill registers
    if programs(problem, tiles) < chip.processors // 2:
        depth = power_of_two(problem.inputs, 256 // problem.itemsize)
        tiles = Tiles(32, min(channels, 32), depth, 4, 3)
    stage = (tiles.pixels * problem.input_itemsize + tiles.channels * problem.itemsize) * tiles.depth
    return _fitted(tiles, stage, chip)


def thin_conv(problem: Problem, chip: Chip) -> Tiles | None:
    """None where the general convolution serves better."""
    if problem.taps != 9 or problem.outputs > 64 or problem.inputs < 2 * problem.outputs:
        return None
    if chip.interpreted:
        return _interpreted(problem)
    if problem.math in FULL or problem.pixels < 32 * chip.processors:
        return None
    channels = power_of_two(problem.outputs, 64)
    if problem.activated:
        tiles = Tiles(64, channels, power_of_two(problem.inputs, 256 // problem.itemsize), 4, 2)
    else:
        tiles = Tiles(128, channels, power_of_two(problem.inputs, 64), 8, 6 // problem.itemsize)
    stage = (tiles.pixels * problem.input_itemsize + 3 * channels * problem.itemsize) * tiles.depth
    return _fitted(tiles, stage, chip)


def split_columns(columns: int) -> tuple[int, int]:
    """Two powers of two, the second perhaps zero, that cover `columns` with little to spare."""
    head = max(16, 1 << columns.bit_length() - 1)
    tail = power_of_two(columns - head, head) if columns > head else 0
    return (2 * head, 0) if tail == head else (head, tail)


def conv_backward(problem: Problem, chip: Chip) -> Tiles | None:
    """None where a program cannot keep its share of the filter, and two kernels must serve."""
    columns = sum(split_columns(problem.taps * problem.outputs))
    if problem.math in FULL or columns * problem.itemsize > 576:
        return None
    if chip.interpreted:
        channels = power_of_two(problem.inputs, 512)
        return Tiles(power_of_two(problem.pixels, INTERPRETER_ELEMENTS // max(channels, columns)), channels)
    if problem.math == "tf32":
        tiles = Tiles(32, 128 if problem.inputs > 64 else 64, 0, 8, 3)
    elif columns > 192:
        tiles = Tiles(64, 128, 0, 8, 2, prefetch=True)
    else:
        tiles = Tiles(64, 64, 0, 4, 2, waves=2, prefetch=True)
    if chip.shared_memory < 200_000:
        tiles = replace(tiles, pixels=32, channels=64)
    stage = tiles.pixels * (columns * problem.output_itemsize + tiles.channels * problem.input_itemsize)
    return _fitted(tiles, stage, chip, tiles.channels * (columns + 2 * tiles.pixels) * problem.itemsize)


def weight_gradient(problem: Problem, chip: Chip) -> Tiles:
    """`inputs` are the channels read in place; `taps * outputs` the columns of the shifted side."""
    columns = problem.taps * problem.outputs
    if chip.interpreted:
        return _interpreted(replace(problem, inputs=columns, outputs=problem.inputs))
    if problem.math in FULL:
        return Tiles(
            16 if problem.math == "fp32" else 32,
            power_of_two(problem.inputs, 64),
            power_of_two(columns, 64),
            4,
            2,
            waves=4,
        )
    channels = power_of_two(problem.inputs, 128, least=64)
    depth = power_of_two(columns, 256 if channels == 64 and problem.math in HALF else 128)
    tiles = Tiles(128 // problem.itemsize, channels, depth, 4, 3, waves=2)
    stage = tiles.pixels * (channels * problem.input_itemsize + depth * problem.output_itemsize)
    return _fitted(tiles, stage, chip, tiles.pixels * (channels + depth) * problem.itemsize)


def pointwise(kernel: str, pixels: int, channels: int, reduces: bool, chip: Chip) -> Tiles:
    """For pooling, packing an image and the correction pass."""
    if chip.interpreted:
        width = power_of_two(channels, 1024, least=1)
        return Tiles(power_of_two(pixels, INTERPRETER_ELEMENTS // width, least=1), width)
    width = power_of_two(channels, 64 if reduces else 128, least=8)
    if pixels * channels < 4096 * chip.processors:
        return Tiles(1024 // width, width)
    return Tiles((4096 if reduces and kernel == "average" else 2048) // width, width)


def unpool(pixels: int, channels: int, chip: Chip) -> Tiles:
    """For the gradient of either pool."""
    if chip.interpreted:
        return pointwise("unpool", pixels, channels, True, chip)
    width = power_of_two(channels, 128, least=8)
    return Tiles(1024 // width, width, waves=6)


def merge(rows: int, channels: int, chip: Chip) -> Tiles:
    """For a table of per-tile statistics. `pixels` counts its rows."""
    if chip.interpreted:
        return Tiles(power_of_two(rows, 64, least=1), power_of_two(channels, 4096, least=1))
    return Tiles(4096, 2, warps=16) if rows > 2048 else Tiles(2048 if rows > 1024 else 1024, 2, warps=8)


def merge_sums(rows: int, channels: int, chip: Chip) -> Tiles:
    """Likewise for sums. They share a launch with `unpack`, and its warps."""
    if chip.interpreted:
        return merge(rows, channels, chip)
    return Tiles(1024, 2) if rows > 256 else Tiles(256, 4)


def unpack(rows: int, size: int, chip: Chip) -> Tiles:
    """For the sum of partial weight gradients. `pixels` counts partial sums, `channels` elements."""
    if chip.interpreted:
        return Tiles(1, power_of_two(size, INTERPRETER_ELEMENTS))
    return Tiles(16, 64, warps=8) if rows > 32 else Tiles(4, 256, warps=8)


def pack(lines: int, inner: int, chip: Chip) -> Tiles:
    """For packing filters. `pixels` counts lines, `channels` the elements of a line."""
    if chip.interpreted:
        return Tiles(power_of_two(lines, 1024), power_of_two(inner, 256))
    return Tiles(64, 32, waves=4)


def tf32_math(problem: Problem) -> str:
    """cuDNN keeps full precision in narrow or small convolutions even where TF32 is allowed. Three
    TF32 products match that, and such convolutions are not bound by arithmetic."""
    wide = min(problem.inputs, problem.outputs) >= 32 and (problem.inputs | problem.outputs) % 8 == 0
    return "tf32" if wide and problem.pixels * problem.inputs * problem.outputs * problem.taps > 2**25 else "tf32x3"


def prefers_cudnn(problem: Problem, chip: Chip) -> bool:
    """cuDNN runs wide 3x3 convolutions near the tensor cores' rate, which Triton does not reach."""
    return not chip.interpreted and problem.taps == 9 and min(problem.inputs, problem.outputs) >= 64
