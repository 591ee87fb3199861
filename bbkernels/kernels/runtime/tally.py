"""Tells which kernels have run."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence

_tallies: dict[int, Counter[str]] = {}


@contextlib.contextmanager
def kernels_run() -> Iterator[Counter[str]]:
    """Counts, by name, the launches and PyTorch calls of every plan that runs meanwhile, on any thread."""
    tally: Counter[str] = Counter()
    _tallies[id(tally)] = tally
    try:
        yield tally
    finally:
        del _tallies[id(tally)]


def note(kernels: Sequence[str]) -> None:
    if _tallies:
        for tally in list(_tallies.values()):
            tally.update(kernels)
