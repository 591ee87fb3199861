"""Casts and reorders many weights in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from .. import filters
from ..builder import Builder
from ..filters import FilterLayout
from ..jobs import Jobs
from ..sizes import ceil_div, power_of_two
from .launch import launch
from .prologues import await_inputs, operand, pick, place


@triton.jit
def locate(layout, line, inner):
    """Where an element of a packed filter lies in the weight, and whether it is there at all."""
    outer, row, column = place(line, layout.rows, layout.columns)
    at = layout.origin + outer * layout.outer_stride + row * layout.row_stride + column * layout.column_stride
    exists = (line < layout.lines) & (column < layout.used_columns)
    return at + inner * layout.inner_stride, exists & (inner < layout.used_inner)


@triton.jit
def pack_filters(order, weight, out, layouts, LINES: tl.constexpr, INNER: tl.constexpr, MATH: tl.constexpr):
    """Cast and reorder many weights. Program (i, j) takes every i-th tile of weight j."""
    await_inputs(order)
    job = tl.program_id(1)
    layout = FilterLayout(*[pick(field, job) for field in layouts])
    source, target = pick(weight, job), pick(out, job)
    across = (layout.inner + INNER - 1) // INNER
    for tile in range(tl.program_id(0), (layout.lines + LINES - 1) // LINES * across, tl.num_programs(0)):
        line = (tile // across * LINES + tl.arange(0, LINES))[:, None]
        inner = (tile % across * INNER + tl.arange(0, INNER))[None, :]
        at, exists = locate(layout, line, inner)
        value = operand(tl.load(source + at, exists, 0.0).to(tl.float32), MATH)
        tl.store(target + (line * layout.inner + inner), value, (line < layout.lines) & (inner < layout.inner))


WAVES = 4  # programs per processor


def record(builder: Builder, jobs: Jobs, math: str) -> None:
    for count, fields in jobs.batches():
        layouts = FilterLayout(*(fields[name] for name in FilterLayout._fields))
        lines, inner = 64, 32
        if builder.chip.interpreted:
            lines, inner = power_of_two(max(layouts.lines), 1024), power_of_two(max(layouts.inner), 256)
        sizes = zip(layouts.lines, layouts.inner, strict=True)
        most_tiles = max(ceil_div(height, lines) * ceil_div(width, inner) for height, width in sizes)
        programs = 1 if builder.chip.interpreted else min(most_tiles, ceil_div(WAVES * builder.chip.processors, count))
        launch(
            builder,
            pack_filters,
            (programs, count),
            weight=fields["weight"],
            out=fields["out"],
            layouts=layouts,
            LINES=lines,
            INNER=inner,
            MATH=math,
        )


def packed_now(builder: Builder, weight: Tensor, layout: FilterLayout, math: str) -> Tensor:
    """Like `Builder.packed`, for a weight that the recording itself has just made."""
    out, jobs = builder.table(filters.size_of(layout), dtype=builder.dtype), Jobs()
    jobs.add(weight=weight, out=out, **layout._asdict())
    record(builder, jobs, math)
    return out
