"""A clock made from counts, for testing `tune`. It knows no occupancy, latency or cache, and predicts no time."""

from collections.abc import Iterable

from .counted import Counted

LAUNCH_SECONDS = 2e-6
#: What one processor does in a second, in the proportions of a recent GPU.
RATES = {"dram_bytes": 2e10, "l2_bytes": 5e10, "shared_bytes": 2e11, "instructions": 7e9, "flops": 5e12}


def seconds_of(work: Iterable[Counted], processors: int) -> float:
    def seconds(item: Counted) -> float:
        return LAUNCH_SECONDS + max(count / RATES[name] for name, count in item.counts.items()) / processors

    return sum(map(seconds, work))
