"""What the Hopper kernels' launches share."""

from typing import Any

import torch
from torch import Tensor

from .. import filters
from ..builder import Builder
from ..chip import Chip
from ..operands import Filter, Partials, Sink
from ..specs import MATH, Spec, operand_type

#: The widths of the dense layers that the kernels are written for.
BOTTLENECK, GROWTH = 128, 32


def takes(chip: Chip, math: str, *images: Spec | None) -> bool:
    """Whether the kernels are at hand, and TMA can move these images: it needs 16-bit pixels in whole 16 bytes."""
    if not chip.hopper_kernels or math not in ("bf16", "fp16"):
        return False
    dtype = operand_type(math)
    return all(image.dtype == dtype and image.aligned and image.channels % 8 == 0 for image in images if image)


def is_plain(filter: Filter[Spec], size: int, outputs: int) -> bool:
    return (filter.size, filter.outputs) == (size, outputs) and filter.bias is None and not filter.reads_image


def is_bare(out: Sink[Spec]) -> bool:
    return out.after.identity and not out.dropout


def split_count(tiles: int, across: int, chip: Chip) -> int:
    """How many blocks share the tiles, where `across` blocks work on each."""
    return max(1, min(tiles, chip.processors // across))


def forward_filter(builder: Builder, filter: Filter) -> Tensor:
    layout = filters.image_layout(filter.weight) if filter.reads_image else filters.forward_layout(filter.weight)
    return builder.packed(filter.weight, layout, MATH[builder.dtype])


def images(**tensors: Tensor | None) -> dict[str, Any]:
    """Each image as two arguments: itself, and under NAME_pitch the elements from one pixel to the next."""
    pitches = {f"{name}_pitch": 0 if image is None else image.stride(-1) for name, image in tensors.items()}
    return tensors | pitches


def statistics(partials: Partials | None) -> dict[str, Tensor | None]:
    return {"partials": partials.table if partials else None, "counts": partials.counts if partials else None}


def launch(builder: Builder, kernel: str, **arguments: Any) -> None:
    """The keywords are the fields of the kernel's `Arguments`. A plan checks them against the extension's list."""
    builder.launch(kernel, {"bfloat16": builder.dtype == torch.bfloat16, **arguments})
