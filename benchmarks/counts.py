"""Counts each kernel's work in the simulator, at 224x224 in 16 bits. It needs no GPU. A count is not a time.

By default it gives the cost of one more image, from the difference between two small batches, so that most work which
depends only on the weights drops out.
"""

import argparse
import json
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

import bbkernels
from bbkernels.__main__ import positive
from bbkernels.cli.measure import MODELS, Case, Workload
from bbkernels.kernels.chip import Chip
from bbkernels.kernels.problems import GroupingProblem
from bbkernels.kernels.runtime.gpu import gpu_of
from simulator.counted import COUNTERS, Counted
from simulator.settings import Settings, add_chip_options

CPU = torch.device("cpu")
FEW, MANY = 4, 8  # images
FEW_PROCESSORS = 4  # which those few images fill, as a large batch fills a real chip
CIFAR_MODEL = "densenet-bc-100"
HEADINGS = ("DRAM MB", "L2 MB", "shared MB", "M instructions", "MFLOP")


@dataclass(frozen=True)
class Tally:
    """All the launches of one kernel. Registers and spills are the most of any variant; cuDNN has neither."""

    launches: int
    counts: dict[str, float]
    registers: int | None
    spill_bytes: int | None


def by_kernel(work: Sequence[Counted]) -> dict[str, Tally]:
    groups: dict[str, list[Counted]] = defaultdict(list)
    for item in work:
        groups[item.name].append(item)
    tallies = {}
    for name, items in groups.items():
        counts = {counter: float(sum(item.counts.get(counter, 0) for item in items)) for counter in COUNTERS}
        resources = [item.resources for item in items if item.resources]
        registers = max((one.registers for one in resources), default=None)
        spill_bytes = max((one.spill_bytes for one in resources), default=None)
        tallies[name] = Tally(len(items), counts, registers, spill_bytes)
    return tallies


def count_step(workload: Workload) -> dict[str, Tally]:
    gpu: Any = gpu_of(CPU)  # a SimulatedGpu, whose module must not import Triton before the settings are made
    with bbkernels.fusion("strict"), gpu.counting() as work:
        workload.step()
    return by_kernel(work)


def count_eager_step(workload: Workload) -> dict[str, Tally]:
    """Each operator is charged the least that it could move: one pass over its operands and results."""
    from simulator.library_calls import OperatorCounter  # noqa: PLC0415 - it imports Triton

    work: list[Counted] = []
    with bbkernels.fusion("off"), OperatorCounter(work):
        workload.step()
    return by_kernel(work)


def one_more_image(few: dict[str, Tally], many: dict[str, Tally]) -> dict[str, Tally]:
    """With the launches of the larger batch. A kernel that serves only the smaller one comes out negative."""
    absent = Tally(0, dict.fromkeys(COUNTERS, 0.0), None, None)
    tallies = {}
    for name in few | many:
        before, after = few.get(name, absent), many.get(name, absent)
        counts = {counter: (after.counts[counter] - before.counts[counter]) / (MANY - FEW) for counter in COUNTERS}
        tallies[name] = replace(after, counts=counts)
    return tallies


def total(tallies: dict[str, Tally]) -> Tally:
    counts = {counter: sum(tally.counts[counter] for tally in tallies.values()) for counter in COUNTERS}
    return Tally(sum(tally.launches for tally in tallies.values()), counts, None, None)


def as_json(tallies: dict[str, Tally]) -> dict[str, Any]:
    def counts_of(tally: Tally) -> dict[str, int]:
        return {"launches": tally.launches} | {counter: round(count) for counter, count in tally.counts.items()}

    kernels = {
        name: counts_of(tally) | {"registers": tally.registers, "spill_bytes": tally.spill_bytes}
        for name, tally in tallies.items()
    }
    return counts_of(total(tallies)) | {"kernels": kernels}


def as_table(tallies: dict[str, Tally]) -> str:
    rows = [["kernel", "launches", *HEADINGS, "registers", "spill bytes"]]
    largest_first = sorted(tallies.items(), key=lambda item: -item[1].counts["dram_bytes"])
    for name, tally in [*largest_first, ("all", total(tallies))]:
        millions = [f"{tally.counts[counter] / 1e6:,.1f}" for counter in COUNTERS]
        resources = ["" if value is None else str(value) for value in (tally.registers, tally.spill_bytes)]
        rows.append([name, str(tally.launches), *millions, *resources])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    return "\n".join(line.rstrip() for line in lines)


def prefer_the_leanest() -> None:
    """Replaces the rules wherever a candidate moves fewer bytes of images through DRAM. Tiles make no difference."""
    from bbkernels.kernels import choice, schedule_options  # noqa: PLC0415 - they import Triton

    def leanest_first(problem: Any, chip: Chip) -> list[Any]:
        return sorted(schedule_options.groupings(problem, chip), key=partial(schedule_options.extra_elements, problem))

    table = choice.with_rules(hopper_halo_conv=choice.by_default)  # its epilogues save cuDNN's extra passes
    table[GroupingProblem] = [grouping._replace(configurations=leanest_first) for grouping in table[GroupingProblem]]
    choice.IMPLEMENTATIONS.update(table)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.counts", description=__doc__)
    add_chip_options(parser, processors=f"{FEW_PROCESSORS}, or with --batch as many as the real chip has")
    parser.add_argument("model", type=str.lower, choices=[*MODELS, CIFAR_MODEL])
    parser.add_argument("task", choices=("inference", "training"))
    parser.add_argument("--batch", type=positive, metavar="N", help="count a whole step, fixed costs included")
    parser.add_argument(
        "--size", type=positive, metavar="N", help="the image's height and width (default: 224, or for CIFAR 32)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of a table")
    parser.add_argument("--leanest", action="store_true", help="take the candidates that move the fewest bytes")
    parser.add_argument("--eager", action="store_true", help="count PyTorch's operators instead, in DRAM bytes only")
    options = parser.parse_args()
    options.size = options.size or (32 if options.model == CIFAR_MODEL else 224)
    settings = Settings(options.chip, options.processors or (None if options.batch else FEW_PROCESSORS))
    os.environ.update(settings.environment())
    if options.leanest:
        prefer_the_leanest()

    def count(batch: int) -> dict[str, Tally]:
        model = bbkernels.DenseNet(12, (16, 16, 16), 24, stem="cifar") if options.model == CIFAR_MODEL else None
        case = Case(
            options.model, options.task, batch, options.size, options.size, "bf16" if options.chip >= 80 else "fp16"
        )
        return (count_eager_step if options.eager else count_step)(Workload(case, CPU, model))

    try:
        tallies = count(options.batch) if options.batch else one_more_image(count(FEW), count(MANY))
    except (RuntimeError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")
    if options.json:
        asked = {key: getattr(options, key) for key in ("model", "task", "batch", "size", "chip", "leanest", "eager")}
        print(json.dumps(asked | {"processors": settings.chip.processors} | as_json(tallies), indent=1))
    else:
        per = f"a step of {options.batch}" if options.batch else "one more image"
        print(f"{options.model} {options.task} on a {settings.name}: counts for {per}, not times")
        print(as_table(tallies))


if __name__ == "__main__":
    main()
