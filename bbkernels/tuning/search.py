"""Takes a model's classes of problem, the costliest first, and races each one's candidates inside a whole op."""

import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import tuning_file
from ..kernels.choice import Candidate, Chooser, Decision, candidates
from ..kernels.runtime.compiler import compile_ahead
from ..kernels.runtime.gpu import Gpu
from ..kernels.runtime.plan import Plan
from ..kernels.runtime.recording import Recording
from ..kernels.specs import Problem, specs_in
from ..ops.op import Op
from .passes import Check, Pass
from .report import Change, Skipped

#: What makes launches and arithmetic comparable with bytes, roughly. It decides only the order of the classes.
LAUNCH_BYTES, FLOPS_PER_BYTE = 2_000_000, 200
SAMPLE_SECONDS = 0.005
#: A challenger must win each heat: by so many standard errors over the rounds, and by this share of the op's time.
HEATS, ROUNDS, STANDARD_ERRORS, LEAST_GAIN = 2, 5, 3, 0.001


class OutOfTime(Exception):
    pass


class Contest(NamedTuple):
    """A class of problem, and the pass in which it costs the most."""

    problem_class: str
    bench: Pass
    decisions: list[Decision]


def cost_of(decisions: Iterable[Decision]) -> float:
    def cost(problem: Problem) -> float:
        return LAUNCH_BYTES + sum(spec.bytes for spec in specs_in(problem)) + problem.flops() / FLOPS_PER_BYTE

    return sum(cost(decision.problem) for decision in decisions)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def seconds_saved(challenger: Callable[[], float], holder: Callable[[], float]) -> float:
    """Zero unless it is more than the noise. Each argument takes one timing. They take turns, so that drift cancels."""
    for _ in range(HEATS):
        gains: list[float] = []
        for turn in range(ROUNDS):
            if turn % 2:
                ours, theirs = challenger(), holder()
            else:
                theirs, ours = holder(), challenger()
            gains.append(theirs - ours)
            if len(gains) > 1 and max(gains) <= 0:
                return 0.0
        noise = STANDARD_ERRORS * statistics.stdev(gains) / math.sqrt(ROUNDS)
        if statistics.mean(gains) <= max(noise, LEAST_GAIN * theirs):
            return 0.0
    return statistics.mean(gains)


class Search:
    """Each winner is saved at once. `done` names the classes that need no contest."""

    def __init__(self, gpu: Gpu, ops: Mapping[Op, Sequence[Tensor]], done: Iterable[str]) -> None:
        self.gpu = gpu
        self.done = set(done)
        self.changes: list[Change] = []
        self.skipped: list[Skipped] = []
        self._tuned = dict(tuning_file.choices_for(gpu.name))
        self._deadline = math.inf
        passes = [Pass(op, weights, backward=False) for op, weights in ops.items()]
        passes += [Pass(op, weights, backward=True) for op, weights in ops.items() if op.outline.saving]
        self._classes = {bench: self._classes_of(bench) for bench in passes}

    def contests(self) -> list[Contest]:
        """Of all classes that have a choice, done or not, the costliest first. A winner may bring new ones."""
        found: dict[str, list[Contest]] = defaultdict(list)
        for bench, classes in self._classes.items():
            for name, decisions in classes.items():
                found[name].append(Contest(name, bench, decisions))
        ranked = sorted(found.values(), key=lambda group: -sum(cost_of(contest.decisions) for contest in group))
        return [max(group, key=lambda contest: cost_of(contest.decisions)) for group in ranked]

    def run(self, deadline: float, on_progress: Callable[[str], None]) -> None:
        """`deadline` is a time of `time.monotonic`."""
        self._deadline = deadline
        while contest := next((one for one in self.contests() if one.problem_class not in self.done), None):
            on_progress(contest.problem_class)
            backend = contest.bench.backend
            try:
                with backend.current(), torch.no_grad(), torch.autocast(backend.device.type, enabled=False):
                    winner = self._winner(contest)
            except OutOfTime:
                return
            self._adopt(contest, winner)

    def _classes_of(self, bench: Pass) -> dict[str, list[Decision]]:
        classes = defaultdict(list)
        for decision in self._record(bench).decisions:
            classes[decision.problem_class].append(decision)
        return {name: decisions for name, decisions in classes.items() if len(self._candidates(decisions)) > 1}

    def _candidates(self, decisions: Sequence[Decision]) -> list[Candidate]:
        """Those of the class's costliest problem, the rule's first."""
        costliest = max(decisions, key=lambda decision: cost_of([decision]))
        return list(dict.fromkeys([costliest.default, *candidates(costliest.problem, self.gpu.chip)]))

    def _record(self, bench: Pass, chooser: Chooser | None = None) -> Recording:
        return bench.backend.record(bench.schedule, bench.layouts, chooser or Chooser(self.gpu.chip, self._tuned))

    def _check_time(self) -> None:
        if time.monotonic() >= self._deadline:
            raise OutOfTime

    def _timer(self, plan: Plan, inputs: Sequence[Any]) -> Callable[[], float]:
        def timer() -> float:
            self._check_time()
            return self.gpu.seconds(partial(plan, inputs), SAMPLE_SECONDS)

        return timer

    def _winner(self, contest: Contest) -> str:
        self._check_time()
        name, bench = contest.problem_class, contest.bench
        default, *challengers = self._candidates(contest.decisions)
        by_rule = Chooser(self.gpu.chip, {key: value for key, value in self._tuned.items() if key != name})
        holder = bench.backend.fitting_plan(bench.schedule, bench.layouts, by_rule)

        # Other problems keep the smaller tiles that they needed. A challenger that is too large fails.
        ours = {decision.problem for decision in contest.decisions}
        too_large = Counter({problem: count for problem, count in by_rule.too_large.items() if problem not in ours})
        recordings = {}
        for challenger in challengers:
            self._check_time()
            chooser = Chooser(self.gpu.chip, {**self._tuned, name: challenger.name}, too_large)
            recordings[challenger.name] = self._record(bench, chooser)
        compile_ahead(list(recordings.values()), self.gpu.chip, self._deadline)

        self._check_time()
        inputs = bench.make_inputs()
        check = Check(bench, holder, inputs)
        winner, saved = default.name, 0.0
        for candidate, recording in recordings.items():
            self._check_time()
            try:
                plan = bench.backend.plan(recording)
                reason = check.disagreement(plan)
            except Exception as error:  # if it has broken the GPU's context, the next timing raises
                reason = f"{type(error).__name__}: {first_line(error)}"
            if reason:
                self.skipped.append(Skipped(name, candidate, reason))
            elif gain := seconds_saved(self._timer(plan, inputs), self._timer(holder, inputs)):
                winner, holder, saved = candidate, plan, saved + gain
        if saved:
            self.changes.append(Change(name, default.name, winner, 1e3 * saved))
        return winner

    def _adopt(self, contest: Contest, winner: str) -> None:
        name = contest.problem_class
        tuning_file.save(self.gpu.name, {name: winner})
        self._tuned[name] = winner
        self.done.add(name)
        for bench, classes in self._classes.items():
            if any(decision.candidate.name != winner for decision in classes.get(name, ())):
                self._classes[bench] = self._classes_of(bench)
