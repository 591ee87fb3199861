"""How an image of ours differs from the program's: in memory format, and in the order of its channels.

A block's buffer has the new features last. Where the program puts them first, we leave the image in our order and
reorder the weights that read it, which are far smaller.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.runtime.recording import Layout
from ..ops.shapes import channels_last_format

#: For each channel of one tensor, the channel of another that it is.
Order = tuple[int, ...]


def memory_format_of(image: Tensor) -> torch.memory_format | None:
    """None if it is dense in neither format. Where it is in both, the one that later operators would take it for."""
    channels_last = channels_last_format(image.shape)
    is_channels_last = channels_last is not None and image.is_contiguous(memory_format=channels_last)
    if is_channels_last and (not image.is_contiguous() or Layout.of(image).suggests_channels_last):
        return channels_last
    return torch.contiguous_format if image.is_contiguous() else None


def with_channels_last(image: Tensor) -> Tensor:
    memory_format = channels_last_format(image.shape)
    if memory_format is None:
        return image.transpose(1, 2).contiguous().transpose(1, 2)
    return image.contiguous(memory_format=memory_format)


def is_consecutive(order: Sequence[int]) -> bool:
    return list(order) == list(range(order[0], order[0] + len(order)))


def inverse(order: Order) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def select(tensor: Tensor, order: Order) -> Tensor:
    """Those channels of an image, of a convolution's weight, or of a BN's vector."""
    axis = min(tensor.dim() - 1, 1)
    if is_consecutive(order):
        return tensor.narrow(axis, order[0], len(order))
    return tensor.index_select(axis, torch.tensor(order, device=tensor.device))
