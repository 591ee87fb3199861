"""The suite's jobs, the most valuable first, and how the time is shared among them."""

from collections.abc import Sequence
from dataclasses import dataclass

from bbkernels.kernels.runtime.gpu import default_device, gpu_of

from . import cases, checks, lpips_loss, models, peers, primitives, sanitize, training, tuning
from .jobs import Job, Runner

#: On an H100 a compiled DenseNet takes four minutes to build. With a minute for the race, that leaves four of nine
#: minutes for building the extension, the correctness pass and the headline cases.
PEER_BUILD_SECONDS, RACE_SECONDS = 240, 60
LEAST_HEADLINE_SECONDS = 120


@dataclass(frozen=True)
class Suite:
    correctness: Job
    headline: list[Job]
    gpu_tests: Job
    peers: list[Job]
    rest: list[list[Job]]  # groups, each of which ends before the next begins

    @staticmethod
    def of(most_cases: int | None = None) -> "Suite":
        """With no more than `most_cases` of each kind."""

        def some(jobs: Sequence[Job]) -> list[Job]:
            return list(jobs[:most_cases])

        beside = ("eager", "bbkernels-graph")
        rest = [
            [checks.sanitizer()] if sanitize.has_hopper_kernels() else [],
            [models.race("wide", case, "eager", seconds=0.2) for case in cases.wide()],
            training.fashion_mnist(),
            [models.race("scaling", case, seconds=0.3) for pair in cases.SCALING for case in pair],
            [models.first_call(task) for task in ("inference", "training")],
            [tuning.job(case) for case in cases.HEADLINE + cases.MORE_TUNED] if gpu_of(default_device()) else [],
            [models.race("models", case, *beside) for case in cases.MORE_TUNED + cases.UNTUNED + cases.UNRACED],
            [peers.peer(case) for case in cases.MORE_TUNED + cases.UNTUNED],
            [models.race("models", case, *beside) for case in cases.OTHER_NETWORKS],
            [peers.peer(case) for case in cases.OTHER_NETWORKS],
            [job for case in cases.CHARTED for job in models.ways_in(case)] + lpips_loss.jobs(),
            [primitives.job(name) for name in primitives.PRIMITIVES],
            [checks.tests("the other tests", "not core and not gpu and not compiled", processes=8)],
        ]
        return Suite(
            checks.tests("correctness pass", "core", processes=12),
            some([models.race("models", case, *beside, "timeline") for case in cases.HEADLINE]),
            checks.tests("GPU tests", "(gpu or compiled) and not core", processes=2),
            some([peers.peer(case) for case in cases.HEADLINE if not case.memory_efficient]),
            [some(group) for group in rest],
        )

    @property
    def jobs(self) -> list[Job]:
        later = [job for group in self.rest for job in group]
        return [self.correctness, *self.headline, self.gpu_tests, *self.peers, *later]

    def run(self, runner: Runner) -> None:
        # Where the time can reach the race, the headline cases must leave enough for it.
        for_race = PEER_BUILD_SECONDS + RACE_SECONDS
        reaches_race = runner.pending(self.peers) and runner.seconds_left() > for_race + LEAST_HEADLINE_SECONDS
        spare = for_race if reaches_race else 0
        runner.run_batch([self.correctness, *runner.pending(self.headline)[: runner.width]], spare, spare)
        runner.run(self.headline, spare)

        first_peers = runner.pending(self.peers)[: runner.width]
        runner.run_batch([self.gpu_tests, *first_peers], spare_after_preparing=RACE_SECONDS if first_peers else 0)

        for group in [[self.correctness, self.gpu_tests], self.headline, self.peers, *self.rest]:
            runner.run(group)  # the first three only if they ran out of time above
