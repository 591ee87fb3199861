"""The configuration of a kernel that passes over an image, and the arithmetic that such kernels' rules share."""

import math
from typing import NamedTuple

from ..chip import Chip
from ..sizes import ceil_div, power_of_two

#: The kinds of math that keep all of float32's digits, at many times the cost.
FULL_PRECISION = ("fp32", "tf32x3")
INTERPRETER_ELEMENTS = 1 << 19  # a program costs the interpreter milliseconds, so it gets few
#: One processor's time for a pixel, over the chip's for a partial gradient: for each weight, 4 FLOPs at 2 TFLOP/s
#: against 8 bytes at 2.5 TB/s.
PIXEL_COST = 0.625
SPARE_SHARED_BYTES = 4096  # for what an estimate leaves out, such as barriers and reductions


class Tiles(NamedTuple):
    pixels: int
    channels: int
    depth: int = 0  # of one step of a product
    warps: int = 4
    stages: int = 1
    waves: int = 1  # programs per processor, in kernels that loop over pixels

    def within(self, chip: Chip, stage_bytes: int, fixed_bytes: int = 0) -> "Tiles":
        """With no more pipeline stages than fit the chip."""
        room = chip.shared_memory - fixed_bytes - SPARE_SHARED_BYTES
        return self._replace(stages=max(1, min(self.stages, room // stage_bytes)))

    def smaller(self) -> "Tiles":
        """The next to try where a compiled kernel needs more than the chip has. At the end, the same ones."""
        if self.stages > 2:
            return self._replace(stages=self.stages - 1)
        if self.depth > 32:
            return self._replace(depth=self.depth // 2)
        if self.pixels > 16:
            return self._replace(pixels=self.pixels // 2)
        if self.channels > 64:  # a thin convolution's tile has all of its channels, and those are no more
            return self._replace(channels=self.channels // 2)
        return self._replace(stages=1)

    def covering(self, pixels: int, channels: int) -> int:
        """How many tiles cover an image."""
        return ceil_div(pixels, self.pixels) * ceil_div(channels, self.channels)

    def splits(self, pixels: int, across: int, chip: Chip) -> int:
        """How many looping programs share the pixels, given `across` programs for each pixel."""
        return max(1, min(self.waves * chip.processors // across, ceil_div(pixels, 2 * self.pixels)))

    def weight_splits(self, pixels: int, across: int, chip: Chip) -> int:
        """The same where each split leaves a partial weight gradient, to be written and read again.

        A program's time falls with `pixels / splits`, and that of the partial gradients grows with `across * splits`.
        Both are proportional to the program's share of the weight, so their sum is least at a square root.
        """
        worthwhile = round(math.sqrt(PIXEL_COST * pixels / across))
        return max(1, min(self.splits(pixels, across, chip), worthwhile))


def interpreter_tiles(pixels: int, channels: int, depth: int) -> Tiles:
    """For a product. There are two pixels to spare, for `thin_conv`'s border."""
    channels, depth = power_of_two(channels, 512), power_of_two(depth, 512)
    return Tiles(power_of_two(pixels + 2, INTERPRETER_ELEMENTS // max(channels, depth)), channels, depth)


def elementwise_tiles(pixels: int, channels: int, chip: Chip, widest: int = 128, elements: int = 2048) -> list[Tiles]:
    """For a kernel without products. The first has so many `elements`, unless the image is too small for the chip."""
    if chip.interpreted:
        width = power_of_two(channels, 1024, least=1)
        return [Tiles(power_of_two(pixels, INTERPRETER_ELEMENTS // width, least=1), width)]
    if pixels * channels < 4096 * chip.processors:
        elements = 1024
    width = power_of_two(channels, widest, least=8)
    sizes = [(elements, 4), (1024, 4), (2048, 4), (4096, 4), (4096, 8), (8192, 8)]
    return [Tiles(size // width, width, warps=warps) for size, warps in sizes]
