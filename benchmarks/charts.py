"""One GPU's results as pictures."""

from pathlib import Path

from matplotlib.figure import Figure

from . import cases
from .peers import PEER
from .tables import SEPARATE, Results, ms

BARS = {
    "eager": ("eager PyTorch", "#c9ced6"),
    PEER: ("torch.compile + CUDA graph", "#7f8896"),
    "bbkernels": ("bbkernels", "#0b7a75"),
}


def draw_speed(results: Results, path: Path) -> None:
    timed = results.timed(cases.CHARTED)
    figure, legend, separate = Figure(figsize=(10, 2.6), layout="constrained"), {}, False
    for axes, (case, rows) in zip(figure.subplots(1, len(timed), squeeze=False)[0], timed.items(), strict=True):
        for position, (contender, (label, colour)) in enumerate(BARS.items()):
            if contender in rows:
                legend[label] = axes.bar(position, rows[contender]["milliseconds"], color=colour)
                axes.bar_label(legend[label], [ms(rows, contender)], padding=2)
                separate |= SEPARATE in ms(rows, contender)
        axes.set(xticks=[], yticks=[], xlabel=f"{cases.title(case)}\nbatch {case.batch}")
        axes.margins(y=0.15)
        axes.spines[["top", "left", "right"]].set_visible(False)
    commits = ", ".join(sorted({rows["bbkernels"]["commit"] for rows in timed.values()}))
    title = f"Milliseconds at 224x224 in bf16 on an {results.gpu}, at commit {commits}"
    title += f"  ({SEPARATE} a separate run)" if separate else ""
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=3, frameon=False, title=title)
    figure.savefig(path, dpi=130)


def draw_losses(results: Results, path: Path) -> None:
    section = results.sections["training"]
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    for axes, (model, runs) in zip(figure.subplots(1, len(section), squeeze=False)[0], section.items(), strict=True):
        for (contender, run), style in zip(runs.items(), ("-", "--"), strict=False):
            losses, epochs = run["losses"], len(run["accuracies"])
            axes.plot([(i + 1) * epochs / len(losses) for i in range(len(losses))], losses, style, label=contender)
        axes.set(title=model, xlabel="epoch", ylabel="training loss", ylim=(0, 1))
        axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
