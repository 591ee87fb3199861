"""One GPU's results as Markdown."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from bbkernels.cli.measure import Case

from . import cases, lpips_loss, store
from .models import WAYS_IN
from .peers import PEER
from .store import Row

SEPARATE = "†"
#: One case's rows, by contender.
Rows = dict[str, Row]


class Results:
    def __init__(self, path: Path) -> None:
        self.path, self.rows = path, list(store.read(path).values())
        self.sections: dict[str, dict[str, Rows]] = defaultdict(dict)
        for row in self.rows:
            self.sections[row["section"]].setdefault(row["case"], {})[row["contender"]] = row

    @property
    def gpu(self) -> str:
        return str(self.rows[0]["gpu"])

    def timed(self, chosen: Sequence[Case], section: str = "models") -> dict[Case, Rows]:
        """Those of the cases in which we have been timed."""
        found = {case: self.sections[section].get(str(case), {}) for case in chosen}
        return {case: rows for case, rows in found.items() if "bbkernels" in rows}


def table(header: Sequence[str], lines: Iterable[Sequence[object]], text_columns: int = 1) -> str:
    """Nothing, if there are no lines."""
    alignment = ["---"] * text_columns + ["--:"] * (len(header) - text_columns)
    body = list(lines)
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in [header, alignment, *body]) if body else ""


def mark(rows: Rows, contender: str) -> str:
    return "" if store.same_run(rows[contender], rows["bbkernels"]) else SEPARATE


def ms(rows: Rows, contender: str) -> str:
    if contender not in rows:
        return ""
    value = rows[contender]["milliseconds"]
    digits = 0 if value >= 100 else 1 if value >= 10 else 2
    return f"{value:,.{digits}f}{mark(rows, contender)}"


def mib(rows: Rows, contender: str) -> str:
    peak = rows.get(contender, {}).get("peak_mib")
    return "" if peak is None else f"{peak:,.0f}{mark(rows, contender)}"


def ratio(rows: Rows, other: str) -> float:
    return float(rows[other]["milliseconds"] / rows["bbkernels"]["milliseconds"])


def speed_up(rows: Rows, other: str) -> str:
    return f"{ratio(rows, other):.1f}x{mark(rows, other)}" if other in rows else ""


def provenance(groups: Iterable[Rows]) -> str:
    """Where the figures of a table come from."""
    ours: set[str] = set()
    separate: set[str] = set()
    for rows in groups:
        for contender, row in rows.items():
            commit = f"commit `{row['commit']}`, " if row["commit"] else ""
            described = f"{commit}torch {row['torch']} and Triton {row['triton']}"
            described += "" if row.get("extension", True) else ", without the extension"
            (separate if "bbkernels" in rows and mark(rows, contender) else ours).add(described)
    text = f"Measured with {'; '.join(sorted(ours))}."
    if separate:
        text += f" {SEPARATE} From a separate run on the same model of GPU, with {'; '.join(sorted(separate))}."
    return text


def with_provenance(markdown: str, groups: Iterable[Rows]) -> str:
    return markdown and f"{markdown}\n\n{provenance(groups)}"


def headline(results: Results) -> str:
    timed = results.timed(cases.HEADLINE)
    header = ["", "batch", "eager, ms", "compiled, ms", "bbkernels, ms", "speed-up", "compiled, MiB", "bbkernels, MiB"]
    lines = [
        [
            cases.title(case),
            case.batch,
            ms(rows, "eager"),
            ms(rows, PEER),
            f"**{ms(rows, 'bbkernels')}**",
            speed_up(rows, PEER),
            mib(rows, PEER),
            mib(rows, "bbkernels"),
        ]
        for case, rows in timed.items()
    ]
    setting = f"On an {results.gpu}, at 224x224 in bf16:"
    return with_provenance(f"{setting}\n\n{table(header, lines)}", timed.values()) if lines else ""


def races(results: Results, chosen: Sequence[Case]) -> str:
    timed = results.timed(chosen)
    header = ["case", "eager", "peer", "ours", "ours, graph", "vs eager", "vs peer", "eager MiB", "peer MiB", "our MiB"]
    lines = [
        [case]
        + [ms(rows, contender) for contender in ("eager", PEER, "bbkernels", "bbkernels-graph")]
        + [speed_up(rows, contender) for contender in ("eager", PEER)]
        + [mib(rows, contender) for contender in ("eager", PEER, "bbkernels")]
        for case, rows in timed.items()
    ]
    return with_provenance(table(header, lines), timed.values())


def ways_in(results: Results) -> str:
    titles = dict(zip(WAYS_IN, ("`accelerate`", "under `torch.compile`", "with a hook", "Triton alone"), strict=True))
    shown = ("bbkernels", *WAYS_IN)
    timed = {
        case: {way: row for way, row in rows.items() if way in shown}
        for case, rows in results.timed(cases.CHARTED).items()
        if not rows.keys().isdisjoint(WAYS_IN)
    }
    ways = [way for way in WAYS_IN if any(way in rows for rows in timed.values())]
    lines = [[case, *(ms(rows, way) for way in ("bbkernels", *ways))] for case, rows in timed.items()]
    return with_provenance(table(["case", "our class", *(titles[way] for way in ways)], lines), timed.values())


def lpips(results: Results) -> str:
    timed = {case: rows for case, rows in results.sections[lpips_loss.SECTION].items() if "bbkernels" in rows}
    lines = [
        [case, ms(rows, PEER), ms(rows, "bbkernels"), speed_up(rows, PEER), mib(rows, PEER), mib(rows, "bbkernels")]
        for case, rows in timed.items()
    ]
    return with_provenance(table(["case", "peer", "ours", "vs peer", "peer MiB", "our MiB"], lines), timed.values())


def wide(results: Results) -> str:
    timed = {case: rows for case, rows in results.timed(cases.wide(), "wide").items() if "eager" in rows}
    lines = [
        [
            case,
            ms(rows, "eager"),
            ms(rows, "bbkernels"),
            speed_up(rows, "eager"),
            mib(rows, "eager"),
            mib(rows, "bbkernels"),
        ]
        for case, rows in sorted(timed.items(), key=lambda item: ratio(item[1], "eager"))
    ]
    return with_provenance(table(["case", "eager", "ours", "vs eager", "eager MiB", "our MiB"], lines), timed.values())


def scaling(results: Results) -> str:
    lines = []
    for pair in cases.SCALING:
        if len(timed := results.timed(pair, "scaling")) == len(pair):
            small, large = (rows["bbkernels"] for rows in timed.values())
            growths = [f"{large[key] / small[key]:.1f}x" if small[key] else "" for key in ("milliseconds", "peak_mib")]
            lines.append([pair[0], *growths])
    return with_provenance(table(["from", "time", "memory"], lines), results.sections["scaling"].values())


def primitives(results: Results) -> str:
    section = results.sections["primitives"]
    times = {name: (rows["bbkernels"]["milliseconds"], rows["bbkernels"]["floor"]) for name, rows in section.items()}
    lines = [[name, f"{time:.3f}", f"{floor:.3f}", f"{floor / time:.0%}"] for name, (time, floor) in times.items()]
    return with_provenance(table(["primitive", "ms", "floor", "share of the roofline"], lines), section.values())


def tuning(results: Results) -> str:
    section = results.sections["tuning"]
    lines = []
    for case, rows in section.items():
        row = rows["bbkernels"]
        times = [f"{row[name]:.3g}" if row[name] else "" for name in ("eager_ms", "before_ms", "milliseconds")]
        lines.append([case, *times, f"{row['tuned']} of {row['tuned'] + row['left']}"])
    return with_provenance(table(["case", "eager, ms", "before", "after", "classes tuned"], lines), section.values())


def first_call(results: Results) -> str:
    section = results.sections["first call"]
    lines = [
        [task, *(f"{rows[state]['seconds']:.1f} s" if state in rows else "" for state in ("cold", "warm"))]
        for task, rows in section.items()
    ]
    return with_provenance(table(["DenseNet-121", "empty cache", "full cache"], lines), section.values())


def training(results: Results) -> str:
    section = results.sections["training"]
    lines = [
        [
            f"{model}, {contender}",
            f"{run['accuracies'][-1]:.2f}%",
            f"{run['epoch_seconds'][0]:.1f}",
            f"{run['epoch_seconds'][-1]:.1f}",
            f"{run['peak_mib'] or 0:,.0f}",
        ]
        for model, runs in section.items()
        for contender, run in runs.items()
    ]
    header = ["run", "test accuracy", "first epoch, s", "last epoch, s", "peak MiB"]
    return with_provenance(table(header, lines), section.values())


def checks(results: Results) -> str:
    section = results.sections["checks"]
    lines = [
        [name, f"{row['passed']} passed, {row['skipped']} skipped" if "passed" in row else f"{tool}: no errors"]
        for name, rows in section.items()
        for tool, row in rows.items()
    ]
    return with_provenance(table(["check", "result"], lines, text_columns=2), section.values())
