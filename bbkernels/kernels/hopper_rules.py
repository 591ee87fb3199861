"""How the Hopper kernels divide their work, as pure functions of the problem and the chip."""

import functools
from dataclasses import dataclass

from .chip import Chip
from .tiles import ceil_div

ROUND_PIXELS = 112
WIDEST_STRIP = 56
CHUNKS_AHEAD = 4  # that a dense layer prefetches into L2, beyond its three stages of shared memory
STEM_BLOCKS_PER_PROCESSOR = 3
STEM_ROWS = 15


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


def splits(tiles: int, across: int, chip: Chip) -> int:
    """How many blocks share the tiles, where `across` blocks work on each."""
    return max(1, min(tiles, chip.processors // across))


def stem_band(batch: int, rows: int, columns: int, pools: bool, chip: Chip) -> tuple[int, int]:
    """The output rows of one item, and the number of blocks."""
    slots, strips = STEM_BLOCKS_PER_PROCESSOR * chip.processors, ceil_div(columns, 31 if pools else 64)
    band = min(STEM_ROWS // 2 if pools else STEM_ROWS, ceil_div(batch * strips * rows, slots))
    band = ceil_div(rows, ceil_div(rows, band))
    return band, min(slots, batch * strips * ceil_div(rows, band))


def prefers_halo(shape: tuple[int, ...], inputs: int, outputs: int) -> bool:
    """Its 16x8 tiles must be nearly full, or cuDNN is faster."""
    height, width = shape[2:]
    covered = ceil_div(height, 16) * 16 * ceil_div(width, 8) * 8
    return height * width >= (0.6 if inputs == outputs == 64 else 0.9) * covered


def halo_splits(shape: tuple[int, ...], outputs: int, chip: Chip) -> int:
    tiles = shape[0] * ceil_div(shape[2], 16) * ceil_div(shape[3], 8)
    return splits(ceil_div(tiles, 2), outputs // 64, chip)
