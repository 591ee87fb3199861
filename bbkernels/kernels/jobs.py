"""Small per-layer tasks, gathered so that one launch serves many layers."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from .primitives import packed_channels
from .triton.arguments import FilterLayout

JOBS_PER_LAUNCH = 32


class Jobs:
    def __init__(self) -> None:
        self._groups: dict[tuple[Any, ...], list[tuple[Any, ...]]] = defaultdict(list)

    def add(self, *fields: Any) -> None:
        kind = tuple(field.dtype if isinstance(field, Tensor) else field is None for field in fields)
        self._groups[kind].append(fields)

    def batches(self) -> Iterator[tuple[int, list[Any]]]:
        """How many jobs each launch has, and a tuple for each field, or None where it is absent.

        Tuples are padded to one length, so that a kernel compiles once.
        """
        for group in self._groups.values():
            for start in range(0, len(group), JOBS_PER_LAUNCH):
                jobs = group[start : start + JOBS_PER_LAUNCH]
                padded = jobs + jobs[-1:] * (JOBS_PER_LAUNCH - len(jobs))
                yield len(jobs), [None if column[0] is None else column for column in zip(*padded, strict=True)]


def _layout(weight: Tensor, axes: tuple[int, int], flipped: bool, columns: int, inner: int) -> FilterLayout:
    (outer_axis, inner_axis), size = axes, weight.shape[2]
    sign, (down, right) = -1 if flipped else 1, weight.stride()[2:]
    return FilterLayout(
        lines=weight.shape[outer_axis] * size * columns,
        rows=size,
        columns=columns,
        inner=int(inner),
        used_columns=size,
        used_inner=weight.shape[inner_axis],
        origin=flipped * (size - 1) * (down + right),
        outer_stride=weight.stride(outer_axis),
        row_stride=sign * down,
        column_stride=sign * right,
        inner_stride=weight.stride(inner_axis),
    )


def size_of(order: FilterLayout) -> int:
    return int(order.lines * order.inner)


def is_packed(order: FilterLayout) -> bool:
    """Whether the weight already lies as `order` would put it."""
    dense = order.inner == order.used_inner and order.columns == order.used_columns
    taps = order.rows == 1 or (order.row_stride, order.column_stride) == (order.columns * order.inner, order.inner)
    return bool(
        dense and taps and order.inner_stride == 1 and order.outer_stride == order.rows * order.columns * order.inner
    )


def forward_layout(weight: Tensor, inputs: int | None = None) -> FilterLayout:
    """[outputs, rows, columns, inputs], perhaps padded to more inputs."""
    return _layout(weight, (0, 1), False, weight.shape[3], inputs or weight.shape[1])


def backward_layout(weight: Tensor) -> FilterLayout:
    """[inputs, rows, columns, outputs] with the taps reversed: the transposed convolution's filter."""
    return _layout(weight, (1, 0), True, weight.shape[3], weight.shape[0])


def image_layout(weight: Tensor) -> FilterLayout:
    """The forward layout, padded so that each filter row is an aligned run of a packed image."""
    return _layout(weight, (0, 1), False, weight.shape[3] + 1, packed_channels(weight.shape[1]))
