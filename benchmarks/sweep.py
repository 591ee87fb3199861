"""Finds the tile rules for the GPU at hand.

    python -m benchmarks.sweep densenet121 training 256 [--dtype fp32] [--triton-only]

Round i runs the whole model with every rule's i-th candidate, so kernels meet the caches and the
neighbours that they have in use. For each rule and image size it prints the candidates, fastest
first, beside the current rule. Put the winners into bbkernels/kernels/tiles.py.
"""

import argparse
import contextlib
import dataclasses
import multiprocessing
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from bbkernels.cli.measure import DTYPES, MODELS, TASKS, Case, Workload
from bbkernels.kernels import hopper, tiles
from bbkernels.kernels.recorder import Recorder
from bbkernels.kernels.tiles import Problem, Tiles

from .timeline import describe, timeline

# pixels, channels, depth, warps, stages, waves, prefetch. Depth is for 16-bit types; fp32 gets half.
CANDIDATES: dict[str, list[tuple[Any, ...]]] = {
    "conv": [
        (128, 128, 64, 4, 3), (64, 128, 64, 4, 3), (128, 128, 64, 8, 3), (128, 128, 32, 4, 4),
        (64, 128, 64, 4, 4), (256, 128, 64, 8, 3), (128, 128, 64, 4, 4), (128, 64, 64, 4, 3),
        (64, 128, 32, 4, 2), (256, 128, 32, 4, 2),
    ],
    "thin_conv": [
        (128, 64, 64, 8, 3), (128, 64, 64, 4, 2), (64, 64, 128, 4, 2), (128, 64, 128, 8, 2),
        (64, 64, 64, 4, 3), (128, 64, 32, 4, 4),
    ],
    "conv_backward": [
        (64, 64, 0, 4, 3, 2), (64, 64, 0, 4, 3, 2, True), (32, 64, 0, 4, 3, 3), (32, 64, 0, 4, 3, 2, True),
        (64, 128, 0, 8, 3, 1), (64, 128, 0, 8, 3, 1, True), (32, 128, 0, 8, 3, 1), (32, 128, 0, 8, 4, 1, True),
        (32, 64, 0, 4, 2, 2), (),
    ],
    "weight_gradient": [
        (64, 128, 128, 4, 3, 2), (32, 128, 256, 4, 3, 2), (32, 64, 256, 4, 3, 3), (64, 64, 256, 4, 2, 2),
        (64, 128, 256, 8, 3, 1), (32, 64, 128, 4, 4, 4), (64, 64, 64, 4, 4, 4), (128, 64, 128, 4, 3, 2),
        (32, 64, 256, 4, 4, 2), (64, 64, 128, 4, 3, 3),
    ],
    "pointwise": [
        (16, 64, 0, 4), (32, 64, 0, 4), (64, 64, 0, 4), (64, 64, 0, 8),
        (128, 64, 0, 8), (8, 128, 0, 4), (16, 128, 0, 4), (32, 128, 0, 4),
        (32, 64, 0, 2), (16, 256, 0, 4),
    ],
    "unpool": [
        (16, 64, 0, 4, 1, 4), (16, 64, 0, 4, 1, 8), (32, 64, 0, 4, 1, 4), (32, 64, 0, 4, 1, 3),
        (64, 64, 0, 8, 1, 2), (16, 128, 0, 4, 1, 4), (8, 128, 0, 4, 1, 5), (32, 128, 0, 4, 1, 2),
        (16, 64, 0, 4, 1, 20), (32, 64, 0, 4, 1, 12),
    ],
    "merge": [
        (256, 4, 0, 4), (512, 2, 0, 4), (1024, 1, 0, 4), (2048, 2, 0, 8),
        (2048, 1, 0, 8), (1024, 4, 0, 8), (2048, 1, 0, 4), (1024, 1, 0, 2),
    ],
    "unpack": [
        (16, 64, 0, 4), (32, 32, 0, 4), (8, 64, 0, 4), (16, 128, 0, 8),
        (64, 32, 0, 8), (4, 128, 0, 4), (8, 128, 0, 4), (8, 256, 0, 8),
        (32, 64, 0, 4), (4, 256, 0, 4),
    ],
    "pack": [
        (32, 32, 0, 4, 1, 8), (64, 32, 0, 4, 1, 2), (32, 64, 0, 8, 1, 4), (128, 32, 0, 8, 1, 4),
        (64, 64, 0, 8, 1, 2), (16, 128, 0, 4, 1, 4),
    ],
}  # fmt: skip
ROUNDS = max(map(len, CANDIDATES.values()))
CURRENT = -1


def fitted(rule: str, values: tuple[Any, ...], arguments: tuple[Any, ...], current: Tiles) -> Tiles | None:
    """The candidate, no wider than the problem. An empty one turns its kernel down."""
    if not values:
        return None
    candidate = Tiles(*values)
    if rule in ("pointwise", "unpool"):
        width = tiles.power_of_two(arguments[1 if rule == "unpool" else 2], candidate.channels, least=8)
        return dataclasses.replace(candidate, pixels=candidate.pixels * candidate.channels // width, channels=width)
    if not isinstance(problem := arguments[0], Problem):
        return candidate
    if rule == "conv_backward":
        return candidate
    wide, deep = (
        (problem.outputs, problem.inputs)
        if rule != "weight_gradient"
        else (problem.inputs, problem.taps * problem.outputs)
    )
    return dataclasses.replace(
        candidate,
        channels=current.channels if rule == "thin_conv" else tiles.power_of_two(wide, candidate.channels),
        depth=tiles.power_of_two(deep, candidate.depth * 2 // problem.itemsize),
    )


@contextlib.contextmanager
def trying(round: int, triton_only: bool) -> Iterator[dict[int, Tiles]]:
    """Yields the tiles of each launch, by its id."""
    used: dict[int, Tiles] = {}
    launch = Recorder._launch

    def spy(self: Recorder, kernel: Any, grid: Any, shape: Tiles, *values: Any, **constants: Any) -> None:
        launch(self, kernel, grid, shape, *values, **constants)
        used[id(self.recording.work[-1])] = shape

    def replacement(name: str, rule: Any) -> Any:
        def choose(*arguments: Any) -> Tiles | None:
            current, options = rule(*arguments), CANDIDATES[name]
            return (
                fitted(name, options[round], arguments, current) if current and 0 <= round < len(options) else current
            )

        return choose

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Recorder, "_launch", spy))
        for name in CANDIDATES:
            stack.enter_context(mock.patch.object(tiles, name, replacement(name, getattr(tiles, name))))
        if triton_only:
            stack.enter_context(mock.patch.object(hopper.Hopper, "_takes", return_value=False))
        yield used


def time_round(workload: Workload, round: int, triton_only: bool) -> dict[str, tuple[float, str]]:
    groups: dict[str, list[Any]] = defaultdict(lambda: [0.0, set()])
    with trying(round, triton_only) as used:
        for launch, milliseconds in timeline(workload):
            if shape := used.get(id(launch)):
                group = groups[describe(launch, detailed=True)]
                group[0] += milliseconds
                group[1].add("/".join(str(int(value)) for value in dataclasses.astuple(shape)))
    return {name: (total, min(shapes)) for name, (total, shapes) in groups.items()}


def compile_round(case: Case, round: int, triton_only: bool) -> None:
    with trying(round, triton_only), contextlib.suppress(RuntimeError):
        Workload(case, torch.device("cuda", 0)).step()


def sweep(case: Case, triton_only: bool) -> str:
    workload = Workload(case, torch.device("cuda", 0))
    results: dict[str, dict[int, tuple[float, str]]] = defaultdict(dict)
    for round in range(CURRENT, ROUNDS):
        try:
            for name, result in time_round(workload, round, triton_only).items():
                results[name][round] = result
        except RuntimeError as error:
            print(f"round {round} failed: {error}")
    lines = [str(case)]
    for name, rounds in sorted(results.items()):
        best = "  ".join(f"{milliseconds:.3f} {shape}" for milliseconds, shape in sorted(rounds.values())[:3])
        lines.append(f"{name:44} now {rounds.get(CURRENT, (0,))[0]:.3f}  best {best}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("batch", type=int)
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--triton-only", action="store_true", help="leave the Hopper kernels out")
    options = parser.parse_args()
    case = Case(options.model, options.task, options.batch, dtype=options.dtype)
    with multiprocessing.get_context("spawn").Pool(min(ROUNDS, multiprocessing.cpu_count())) as pool:
        pool.starmap(compile_round, [(case, round, options.triton_only) for round in range(CURRENT, ROUNDS)], 1)
    print(sweep(case, options.triton_only))


if __name__ == "__main__":
    main()
