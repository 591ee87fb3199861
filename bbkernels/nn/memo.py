"""What a container made of its children, kept for as long as nothing about them changes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .chain import Chain
from .reader import Children, Reader, Watcher
from .runs import Run


def segments_of(runs: list[Run], reader: Reader) -> list[Chain | Run]:
    """Fusable runs that follow one another become a chain; the others stay as they are."""
    segments: list[Chain | Run] = []
    fusable: list[Run] = []
    for run in [*runs, None]:
        if run is not None and run.recognised and run.reason is None:
            fusable.append(run)
            continue
        segments += [Chain(fusable, reader)] if fusable else []
        segments += [] if run is None else [run]
        fusable = []
    return segments


class Memo:
    """It lives in the container's `__dict__`, and a copy or a pickle starts with an empty one."""

    def __init__(self) -> None:
        self.entries: dict[str, tuple[Children, Watcher, list[Chain | Run]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()


def remembered(
    container: nn.Module, name: str, children: Children, find: Callable[[Reader], list[Run]]
) -> list[Chain | Run]:
    if torch.compiler.is_compiling():
        return segments_of(find(Reader()), Reader())
    memo = container.__dict__.get("_memo") or container.__dict__.setdefault("_memo", Memo())
    entry = memo.entries.get(name)
    if entry is None or entry[0] != children or not entry[1].unchanged() or not all(map(intact, entry[2])):
        watcher = Watcher()
        entry = memo.entries[name] = children, watcher, segments_of(find(watcher), watcher)
    segments: list[Chain | Run] = entry[2]
    return segments


def intact(segment: Chain | Run) -> bool:
    """Whether every tensor is still there: setting a bias to None changes the steps."""
    return isinstance(segment, Run) or type(None) not in map(type, segment.tensors())
