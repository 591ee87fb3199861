"""What the simulator reports of each piece of work."""

from dataclasses import dataclass
from typing import NamedTuple

#: machine/counters.h says what each of these counts.
COUNTERS = ("dram_bytes", "l2_bytes", "shared_bytes", "instructions", "flops")


class Resources(NamedTuple):
    """What ptxas gave each thread of a kernel."""

    registers: int
    spill_bytes: int  # the stack frame, which our kernels use for nothing else


@dataclass(frozen=True)
class Counted:
    """One launch, or one call of PyTorch, which has no resources and only some of the counts."""

    name: str
    counts: dict[str, int]
    resources: Resources | None
