"""Draws the tables and charts of the README and docs/benchmarks.md from the results: `python -m benchmarks.report`.

In those pages it owns what lies between `<!-- drawn: NAME -->` and `<!-- end -->`.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from . import cases, charts, tables
from .generations import generations_table
from .store import RESULTS, ROOT
from .tables import Results

PAGES = (Path("README.md"), Path("docs/benchmarks.md"))
DRAWN = re.compile(r"(<!-- drawn: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def losses_file(results: Results) -> str:
    return f"training-{results.path.stem}.png"


def chapter(results: Results) -> str:
    """All that has been measured on one GPU."""
    training = tables.training(results)
    parts = {
        "Shapes that the rules were tuned to": tables.races(results, cases.HEADLINE + cases.MORE_TUNED + cases.UNRACED),
        "Other shapes": tables.races(results, cases.UNTUNED),
        "Other networks": tables.races(results, cases.OTHER_NETWORKS),
        "Other ways in": tables.ways_in(results),
        "LPIPS through the `torch.compile` backend": tables.lpips(results),
        "Tuning": tables.tuning(results),
        "First call": tables.first_call(results),
        "Ten times the pixels": tables.scaling(results),
        "Training on Fashion-MNIST": training and f"{training}\n\n![The training loss]({losses_file(results)})",
        "Every model, the worst first": tables.wide(results),
        "Primitives": tables.primitives(results),
        "Checks": tables.checks(results),
    }
    return "\n\n".join([f"## {results.gpu}", *(f"### {title}\n\n{text}" for title, text in parts.items() if text)])


def load(paths: Sequence[Path]) -> list[Results]:
    """The GPU with the most headline cases comes first, and is the README's."""
    files = [results for results in map(Results, paths) if results.rows]
    return sorted(files, key=lambda results: -len(results.timed(cases.HEADLINE)))


def pages(files: Sequence[Results]) -> dict[Path, str]:
    parts = {
        "headline": tables.headline(files[0]),
        "generations": generations_table(files),
        "results": "\n\n".join(map(chapter, files)),
    }
    return {
        page: DRAWN.sub(lambda found: f"{found[1]}{parts[found[2]]}\n{found[3]}", (ROOT / page).read_text("utf-8"))
        for page in PAGES
    }


def redraw(paths: Sequence[Path], folder: Path | None = None) -> None:
    """Into the repository, or as copies into `folder`."""
    if not (files := load(paths)):
        return
    for page, text in pages(files).items():
        (folder / page.name if folder else ROOT / page).write_text(text, "utf-8")
    pictures = folder or ROOT / "docs"
    if files[0].timed(cases.CHARTED):
        charts.draw_speed(files[0], pictures / "speed.png")
    for results in files:
        if results.sections["training"]:
            charts.draw_losses(results, pictures / losses_file(results))


if __name__ == "__main__":
    redraw(sorted(RESULTS.glob("*.jsonl")))
