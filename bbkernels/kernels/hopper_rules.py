"""How the Hopper kernels divide their work, as pure functions of the problem and the chip."""

import functools
from dataclasses import dataclass

from .chip import Chip

ROUND_PIXELS = 112
WIDEST_STRIP = 56
STEM_BLOCKS_PER_PROCESSOR = 3
STEM_ROWS = 15
WIDE_EPILOGUE_CYCLES = 2500
# Measured on an H100.
CYCLES_PER_MICROSECOND, BYTES_PER_MICROSECOND, CUDNN_FLOPS_PER_MICROSECOND = 1650, 2.8e6, 820e6


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


@dataclass(frozen=True)
class Walk:
    """A dense layer's blocks each take `span` lines of one strip, `rows` by `strip` pixels a round."""

    strip: int
    rows: int
    strips: int
    span: int
    blocks: int


@functools.lru_cache(256)
def walk(lines: int, width: int, chip: Chip) -> Walk:
    """The fewest rounds, and then the fewest pixels loaded."""
    options = []
    for strip in range(min(width, 3), min(width, WIDEST_STRIP) + 1):
        strips = 1 if strip == width else ceil_div(width - 2, strip - 2)
        for waves in (1, 2, 3) if strips > chip.processors // 8 else (1,):
            span = ceil_div(lines, max(1, waves * chip.processors // strips))
            rounds = ceil_div(span + 2, ROUND_PIXELS // strip)
            rows, blocks = ceil_div(span + 2, rounds), strips * ceil_div(lines, span)
            cost = ceil_div(blocks, chip.processors) * (rounds + 1), blocks * rounds * rows * strip
            options.append((cost, Walk(strip, rows, strips, span, blocks)))
    return min(options, key=lambda option: option[0])[1]


def chunks_ahead(channels: int, chip: Chip) -> int:
    """How far a dense layer prefetches into L2 beyond its three stages of shared memory."""
    return 4


def splits(tiles: int, across: int, chip: Chip) -> int:
    """How many blocks share the tiles, where `across` blocks work on each."""
    return max(1, min(tiles, chip.processors // across))


def stem_band(batch: int, rows: int, columns: int, pools: bool, chip: Chip) -> tuple[int, int]:
    """The output rows of one item, and the number of blocks."""
    slots, strips = STEM_BLOCKS_PER_PROCESSOR * chip.processors, ceil_div(columns, 31 if pools else 64)
    band = min(STEM_ROWS // 2 if pools else STEM_ROWS, ceil_div(batch * strips * rows, slots))
    band = ceil_div(rows, ceil_div(rows, band))
    return band, min(slots, batch * strips * ceil_div(rows, band))


@dataclass(frozen=True)
class Halo:
    """A halo-tile kernel, its tiles' rows, its blocks for each group of filters, and its rows of partial sums."""

    kernel: str
    rows: int
    splits: int
    workers: int
    microseconds: float


def halo_options(shape: tuple[int, ...], inputs: int, outputs: int, chip: Chip) -> list[Halo]:
    """The kernels that take the problem, each with its time as the tensor cores' cycles predict it."""
    options, slabs = [], inputs // 64
    for kernel, rows, filters in (("halo_conv", 16, 64), ("wide_conv", 16, 128), ("wide_conv", 14, 128)):
        resident = kernel == "halo_conv"
        if inputs % 64 or outputs % filters or (resident and slabs > 2):
            continue
        pairs = ceil_div(shape[0] * ceil_div(shape[2], rows) * ceil_div(shape[3], 8), 2)
        blocks = splits(pairs, outputs // filters, chip)
        cycles = 1.12 * slabs * 9 * 512 if resident else slabs * 9 * 64 * rows + WIDE_EPILOGUE_CYCLES
        rounds = ceil_div(pairs, blocks) * ceil_div(blocks * outputs // filters, chip.processors)
        options.append(
            Halo(kernel, rows, blocks, blocks * (1 + resident), 4 + rounds * cycles / CYCLES_PER_MICROSECOND)
        )
    return options


def halo(shape: tuple[int, ...], inputs: int, outputs: int, passes: float, chip: Chip) -> Halo | None:
    """None where cuDNN is faster, though it needs `passes` more over the output to do what our epilogue does."""
    values = shape[0] * shape[2] * shape[3] * outputs
    rate = CUDNN_FLOPS_PER_MICROSECOND * (0.55 if outputs == 64 else 0.8 if inputs == 64 else 1)
    cudnn = 14 + 18 * inputs * values / rate + passes * (2 + 2 * values / BYTES_PER_MICROSECOND)
    best = min(halo_options(shape, inputs, outputs, chip), key=lambda option: option.microseconds, default=None)
    return best if best and best.microseconds < cudnn else None
