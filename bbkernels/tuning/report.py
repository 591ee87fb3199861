"""What `tune` found."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Change(NamedTuple):
    """A candidate that beat the rule's choice."""

    problem_class: str
    default: str
    winner: str
    milliseconds_saved: float  # in the op where it was timed


class Skipped(NamedTuple):
    problem_class: str
    candidate: str
    reason: str


@dataclass(frozen=True)
class TuningReport:
    """What `tune` found. It prints as text.

    Args:
        gpu: the GPU's name.
        path: the file that holds the choices.
        before_ms: the time of a call before tuning, with its backward pass if it has one.
        after_ms: the same after tuning.
        eager_ms: the same in eager PyTorch, or None if that ran out of memory.
        changes: each class of problem whose winner is not the rule's choice, with both.
        skipped: each candidate that failed or disagreed, with the reason.
        tuned: how many of the model's classes of problem are now tuned.
        left: how many the time did not reach. Another call goes on with those.
    """

    gpu: str
    path: Path
    before_ms: float
    after_ms: float
    eager_ms: float | None
    changes: tuple[Change, ...]
    skipped: tuple[Skipped, ...]
    tuned: int
    left: int

    def __repr__(self) -> str:
        lines = []
        for change in self.changes:
            lines += [change.problem_class, f"    {change.winner} saves {change.milliseconds_saved:.3g} ms"]
        for skipped in self.skipped:
            lines += [skipped.problem_class, f"    skipped {skipped.candidate}: {skipped.reason}"]
        eager = "runs out of memory" if self.eager_ms is None else f"{self.eager_ms:.3g} ms"
        lines.append(
            f"On {self.gpu}: before {self.before_ms:.3g} ms, after {self.after_ms:.3g} ms, eager PyTorch {eager}."
        )
        lines.append(f"{self.tuned} classes of problem are tuned, in {self.path}.")
        if self.left:
            lines.append(f"The time did not reach {self.left} more. Tune again to go on with them.")
        return "\n".join(lines)
