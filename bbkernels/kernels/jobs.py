"""Small per-layer tasks, gathered so that one launch serves many layers."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor

JOBS_PER_LAUNCH = 64  # with 60 bytes for each, within the 4 KB that a kernel's arguments may have


class Jobs:
    """Those share a launch whose tensors have the same types, and that lack the same fields."""

    def __init__(self) -> None:
        self._groups: dict[tuple[Any, ...], list[dict[str, Any]]] = defaultdict(list)

    def add(self, **fields: Any) -> None:
        kind = tuple(field.dtype if isinstance(field, Tensor) else field is None for field in fields.values())
        self._groups[kind].append(fields)

    def batches(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """How many jobs each launch has, and a tuple for each field, or None where it is absent.

        Tuples are padded to one length, so that a kernel compiles once.
        """
        for group in self._groups.values():
            for start in range(0, len(group), JOBS_PER_LAUNCH):
                jobs = group[start : start + JOBS_PER_LAUNCH]
                padded = jobs + jobs[-1:] * (JOBS_PER_LAUNCH - len(jobs))
                present = [name for name, field in jobs[0].items() if field is not None]
                columns = {name: tuple([job[name] for job in padded]) for name in present}
                yield len(jobs), dict.fromkeys(jobs[0]) | columns
