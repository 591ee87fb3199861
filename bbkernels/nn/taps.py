"""Runs whose output the caller keeps as a feature map, and where a chain can go on through one."""

from collections.abc import Mapping
from dataclasses import dataclass

from .known import AVERAGE_POOL, CONV, GLOBAL_POOL, MAX_POOL, PADDING, RELU
from .reader import Children, Reader
from .runs import Run, find_runs


@dataclass(frozen=True)
class TappedRun(Run):
    map_name: str = ""


def is_within(path: str, outer: str) -> bool:
    return path == outer or path.startswith(f"{outer}.")


def find_tapped_runs(taps: Mapping[str, str], children: Children, reader: Reader) -> list[Run]:
    """`taps` has the name of each map, by the path of the child that gives it. No run goes past such a child."""
    runs: list[Run] = []
    for path, name in taps.items():
        inside = [index for index, (child_path, _) in enumerate(children) if is_within(child_path, path)]
        if inside:
            runs += find_runs(children[: inside[-1] + 1], False, reader)
            last = runs.pop()
            runs.append(TappedRun(last.parts, last.reason, last.layers, name))
            children = children[inside[-1] + 1 :]
    return runs + find_runs(children, False, reader)


def ends_chain(run: Run, following: Run) -> bool:
    """A chain goes on through a map only if that is the activated input of its next step."""
    if not isinstance(run, TappedRun):
        return False
    return run.parts[-1].role != RELU or following.parts[0].role not in (
        PADDING,
        CONV,
        MAX_POOL,
        AVERAGE_POOL,
        GLOBAL_POOL,
    )
