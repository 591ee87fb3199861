"""Draws the docs' tables and charts from the file of results: `python -m benchmarks.report`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from bbkernels.cli.measure import Case

from . import cases, store
from .peers import PEER

Results = dict[str, dict[str, dict[str, Any]]]
CHARTED = {
    "DenseNet-121 inference\nbatch 256": cases.DENSENET,
    "DenseNet-121 training\nbatch 256": cases.DENSENET_TRAINING,
    "VGG-16 inference\nbatch 128": cases.VGG,
    "VGG-16 training\nbatch 128": cases.VGG_TRAINING,
}
BARS = {
    "eager": ("eager PyTorch", "#c9ced6"),
    PEER: ("torch.compile + CUDA graph", "#7f8896"),
    "bbkernels": ("bbkernels", "#0b7a75"),
}


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def ms(row: dict[str, Any], contender: str) -> str:
    return f"{row[contender]['milliseconds']:.3g}" if contender in row else ""


def mib(row: dict[str, Any], contender: str) -> str:
    return f"{row[contender]['peak_mib']:,.0f}" if contender in row else ""


def speed_up(row: dict[str, Any], over: str) -> str:
    return f"{row[over]['milliseconds'] / row['bbkernels']['milliseconds']:.2f}x" if over in row else ""


def races(results: Results, chosen: Sequence[Case]) -> str:
    header = ["case", "eager", "peer", "ours", "ours, graph", "vs eager", "vs peer", "eager MiB", "peer MiB", "our MiB"]
    rows = [
        [case, *(ms(row, name) for name in (*BARS, "bbkernels-graph")), speed_up(row, "eager"), speed_up(row, PEER)]
        + [mib(row, name) for name in BARS]
        for case in chosen
        if (row := results.get(str(case)))
    ]
    return table(header, rows)


def ways_in(results: Results) -> str:
    ways = ("bbkernels", "accelerate", "torch.compile", "hook")
    rows = [[name, *(ms(row, way) for way in ways)] for name, row in results.items() if "accelerate" in row]
    return table(["case", "our class", "`accelerate`", "under `torch.compile`", "hook on the last block"], rows)


def wide(results: Results) -> str:
    ordered = sorted(results.items(), key=lambda item: float(speed_up(item[1], "eager")[:-1]))
    rows = [
        [name, ms(row, "eager"), ms(row, "bbkernels"), speed_up(row, "eager"), mib(row, "eager"), mib(row, "bbkernels")]
        for name, row in ordered
    ]
    return table(["case", "eager", "ours", "vs eager", "eager MiB", "our MiB"], rows)


def scaling(results: Results) -> str:
    rows = []
    for pair in cases.SCALING:
        if all(str(case) in results for case in pair):
            small, large = (results[str(case)]["bbkernels"] for case in pair)
            rows.append([pair[0], *(f"{large[key] / small[key]:.1f}x" for key in ("milliseconds", "peak_mib"))])
    return table(["from", "time", "memory"], rows)


def primitives(results: Results) -> str:
    figures = {name: (row["bbkernels"]["milliseconds"], row["bbkernels"]["floor"]) for name, row in results.items()}
    return table(
        ["primitive", "ms", "floor", "share of the roofline"],
        [[name, f"{a:.3f}", f"{b:.3f}", f"{b / a:.0%}"] for name, (a, b) in figures.items()],
    )


def first_call(results: Results) -> str:
    rows = [[task, *(f"{row[cache]['seconds']:.1f} s" for cache in ("cold", "warm"))] for task, row in results.items()]
    return table(["DenseNet-121", "empty cache", "full cache"], rows)


def training(results: Results) -> str:
    rows = [
        [
            f"{model}, {name}",
            f"{run['accuracies'][-1]:.2f}%",
            f"{run['epoch_seconds'][0]:.1f}",
            f"{run['epoch_seconds'][-1]:.1f}",
            f"{run['peak_mib']:,.0f}",
        ]
        for model, runs in results.items()
        for name, run in runs.items()
    ]
    return table(["run", "test accuracy", "first epoch, s", "last epoch, s", "peak MiB"], rows)


def draw_speed(results: Results, gpu: str, path: Path) -> None:
    figure = Figure(figsize=(10, 2.9), layout="constrained")
    for axes, (title, case) in zip(figure.subplots(1, len(CHARTED)), CHARTED.items(), strict=True):
        row = results[str(case)]
        for position, (name, (label, colour)) in enumerate(BARS.items()):
            if name in row:
                axes.bar_label(
                    axes.bar(position, row[name]["milliseconds"], color=colour, label=label),
                    [f"{ms(row, name)} ms"],
                    padding=2,
                )
        axes.set(xticks=[], yticks=[], xlabel=title)
        axes.margins(y=0.12)
        axes.spines[["top", "left", "right"]].set_visible(False)
    figure.legend(
        *axes.get_legend_handles_labels(),
        loc="outside upper center",
        ncols=3,
        frameon=False,
        title=f"224x224, bf16, {gpu}; lower is better",
    )
    figure.savefig(path, dpi=130)


def draw_losses(results: Results, path: Path) -> None:
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    for axes, (model, runs) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        for (name, run), style in zip(runs.items(), ("-", "--"), strict=True):
            losses, epochs = run["losses"], len(run["accuracies"])
            axes.plot([(i + 1) * epochs / len(losses) for i in range(len(losses))], losses, style, label=name)
        axes.set(title=model, xlabel="epoch", ylabel="training loss", ylim=(0, 1))
        axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main(folder: Path = Path(__file__).parents[1] / "docs") -> None:
    data = store.load()
    results, setting = (lambda section: data["results"].get(section, {})), data["setting"]
    sections = {
        "setting": "Measured on {gpu} with torch {torch}, Triton {triton} and cuDNN {cudnn}.".format(**setting),
        "tuned": races(results("models"), cases.TUNED + cases.OTHERS),
        "untuned": races(results("models"), cases.UNTUNED),
        "ways": ways_in(results("models")),
        "wide": wide(results("wide")),
        "scaling": scaling(results("scaling")),
        "primitives": primitives(results("primitives")),
        "first": first_call(results("first call")),
        "training": training(results("training")),
    }
    text = Path(__file__).with_name("results.template.md").read_text()
    for name, content in sections.items():
        text = text.replace(f"<!-- {name} -->", content)
    (folder / "results.md").write_text(text)
    draw_speed(results("models"), setting["gpu"], folder / "speed.png")
    if results("training"):
        draw_losses(results("training"), folder / "training.png")


if __name__ == "__main__":
    main()
