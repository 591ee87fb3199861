"""A convolution's border, as `pad` and `unpad` take it. As in sliding.py, every image has three axes."""

from typing import Any, NamedTuple

from triton.language import constexpr

from ..geometry import Border


class Edge(NamedTuple):
    extent: Any = None
    padded: Any = None
    before: Any = None
    COPIES: Any = None  # the most places at which one pixel appears


class Edges(NamedTuple):
    depth: Edge
    rows: Edge
    columns: Edge


def edges(border: Border, extents: tuple[int, ...]) -> Edges:
    found = [Edge()] * (3 - len(extents))
    for before, extent, after in zip(border.before, extents, border.after, strict=True):
        copies = {"constant": 1, "replicate": 1 + before + after}.get(border.mode, 3 if before + after else 1)
        found.append(Edge(extent, before + extent + after, before, constexpr(copies)))
    return Edges(*found)
