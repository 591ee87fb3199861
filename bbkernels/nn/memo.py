"""What a container made of its children, kept for as long as nothing about them changes."""

from collections import defaultdict
from collections.abc import Callable
from operator import is_, itemgetter
from typing import Any

import torch
from torch import nn

from .. import private
from ..ops.cache import ProgramCache
from .chain import Chain
from .lockstep import has_sync_norms
from .reader import Children, Reader
from .runs import Run, worth_fusing
from .taps import ends_chain
from .watcher import Snapshot, Watcher

Segment = Chain | Run
#: Finds the runs among some children.
Finder = Callable[[Children, Reader], list[Run]]
MODULE = itemgetter(1)


def chained(runs: list[Run], reader: Reader) -> list[Segment]:
    return [Chain(runs, reader)] if worth_fusing(runs) else list(runs)


def segments_of(runs: list[Run], reader: Reader) -> list[Segment]:
    """Fusable runs that follow one another become a chain; the others stay as they are."""
    segments: list[Segment] = []
    fusable: list[Run] = []
    for run in runs:
        fuses = run.recognised and run.reason is None
        if fusable and (not fuses or ends_chain(fusable[-1], run)):
            segments += chained(fusable, reader)
            fusable = []
        if fuses:
            fusable.append(run)
        else:
            segments.append(run)
    if fusable:
        segments += chained(fusable, reader)
    return segments


def runs_user_code(segment: Segment) -> bool:
    """Whether it may call a hook or a forward that is not PyTorch's, which could change the layers after it."""
    if isinstance(segment, Chain):
        return False
    module = segment.parts[0].module
    if segment.reason or not type(module).__module__.startswith("torch.nn."):
        return True
    return bool(private.children_of(module) or Reader().hooked(module) or Reader().overridden(module))


def module_ids(segment: Segment) -> set[int]:
    runs = segment.runs if isinstance(segment, Chain) else [segment]
    return {
        id(inner) for run in runs for part in run.parts if part.module is not None for inner in part.module.modules()
    }


class Reading:
    """The segments that were made of some children. Those from `first_late` on come after user code."""

    synchronizes = False  # some of the children are SyncBatchNorms

    def __init__(self, segments: list[Segment]) -> None:
        self.segments = segments
        self.first_late = len(segments)
        for index, segment in enumerate(segments[:-1]):
            if runs_user_code(segment):
                self.first_late = index + 1
                break

    def holds_at(self, index: int, children: Callable[[], Children]) -> bool:
        """Whether a late segment is still right, now that its turn has come."""
        # Unwatched there is no telling, so a chain is read again. A run calls its own modules anyway.
        return isinstance(self.segments[index], Run)


class WatchedReading(Reading):
    """A late chain is checked in its turn instead of at the start, so that no module is checked twice."""

    def __init__(self, children: Children, remaining: Children, find: Finder) -> None:
        """`remaining` is what is left of `children` to run."""
        watcher = Watcher()
        super().__init__(segments_of(find(remaining, watcher), watcher))
        self.synchronizes = has_sync_norms(children)
        self._children = children
        self._child_modules = list(map(MODULE, children))
        ids = list(map(module_ids, self.segments)) if self.first_late < len(self.segments) else []
        everything = {module for found in ids for module in found}
        early = [found for i, found in enumerate(ids) if i < self.first_late or isinstance(self.segments[i], Run)]
        self._at_start = watcher.snapshot(left_out=everything.difference(*early))
        self._late: dict[int, Snapshot] = {
            index: watcher.snapshot(left_out=everything - ids[index]) for index in range(self.first_late, len(ids))
        }

    def _has_children(self, children: Children) -> bool:
        # Identity first, so that comparing the pairs never reaches a module's own ==.
        return all(map(is_, map(MODULE, children), self._child_modules)) and children == self._children

    def holds(self, children: Children) -> bool:
        return self._has_children(children) and self._at_start.unchanged()

    def holds_at(self, index: int, children: Callable[[], Children]) -> bool:
        return self._has_children(children()) and self._late[index].unchanged()


class Memo:
    """It lives in the container's `__dict__`, and a copy or a pickle starts with an empty one."""

    def __init__(self) -> None:
        self.readings: dict[str, WatchedReading] = {}
        # These outlive the readings, so that switching between train() and eval() records nothing.
        self.programs: dict[str, ProgramCache] = defaultdict(ProgramCache)

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()

    def read(self, children: Children, remaining: Children, find: Finder) -> WatchedReading:
        reading = WatchedReading(children, remaining, find)
        for segment in reading.segments:
            if isinstance(segment, Chain):
                segment.programs = self.programs[segment.runs[0].parts[0].name]
        return reading


def memo_of(container: nn.Module) -> Memo:
    memo: Memo | None = container.__dict__.get("_memo")
    if memo is None:
        memo = container.__dict__.setdefault("_memo", Memo())  # another thread may have made one meanwhile
    return memo


def after(children: Children, name: str) -> Children:
    """What a sequence has yet to run when the child `name` is done. That may lie inside one of `children`."""
    for index, (key, child) in enumerate(children):
        if key == name:
            return children[index + 1 :]
        if name.startswith(f"{key}."):
            inner = [(f"{key}.{inner_key}", module) for inner_key, module in private.children_of(child)]
            return after(inner, name) + children[index + 1 :]
    raise RuntimeError(f"{name} was removed from its container during the forward pass")


class Stage:
    """Children that are run in turn. `home` keeps their reading under `name`, and `children` lists them afresh."""

    def __init__(self, home: nn.Module, name: str, children: Callable[[], Children], find: Finder) -> None:
        self.home = home
        self.name = name
        self.children = children
        self.find = find

    def reading(self, children: Children) -> Reading:
        if torch.compiler.is_dynamo_compiling():
            return Reading(segments_of(self.find(children, Reader()), Reader()))
        memo = memo_of(self.home)
        reading = memo.readings.get(self.name)
        if reading is None or not reading.holds(children):
            if reading is not None:
                memo.readings.clear()  # the others may hold modules that the container no longer does
            reading = memo.read(children, children, self.find)
            memo.readings[self.name] = reading
        return reading

    def reread(self, last_done: Segment | None) -> Reading:
        """Of what has yet to run, once the reading has proved to be out of date."""
        children = self.children()
        remaining = children
        if last_done is not None:
            last = last_done.runs[-1] if isinstance(last_done, Chain) else last_done
            called = [part.name for part in last.parts if not part.inner]
            remaining = after(children, called[-1])
        if torch.compiler.is_dynamo_compiling():
            return self.reading(remaining)
        memo = memo_of(self.home)
        memo.readings.pop(self.name, None)
        return memo.read(children, remaining, self.find)
