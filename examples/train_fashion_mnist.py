"""Trains on Fashion-MNIST with bbkernels and with plain PyTorch, from one seed, and plots both.

    python examples/train_fashion_mnist.py --model densenet --epochs 6

The data is Debian's `dataset-fashion-mnist`, or a folder of the four idx files given with --data.
Fashion-MNIST is by Xiao, Rasul and Vollgraf (arXiv:1708.07747).
"""

import argparse
import copy
import gzip
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import tqdm

import bbkernels

Split = tuple[Tensor, Tensor]


def densenet() -> nn.Module:
    """DenseNet-BC-100."""
    return bbkernels.DenseNet(12, (16, 16, 16), 24, num_classes=10, stem="cifar", in_channels=1)


def vgg() -> nn.Module:
    """VGG-11-BN, whose features shrink a 32x32 image to one pixel."""
    return nn.Sequential(bbkernels.make_layers("A", batch_norm=True, in_channels=1), nn.Flatten(), nn.Linear(512, 10))


def read_idx(folder: Path, name: str, header: int) -> Tensor:
    path = folder / name
    contents = path.read_bytes() if path.is_file() else gzip.decompress(path.with_suffix(".gz").read_bytes())
    return torch.tensor(np.frombuffer(contents, np.uint8, offset=header))


def load(folder: Path, split: str, device: torch.device) -> Split:
    images = read_idx(folder, f"{split}-images-idx3-ubyte", 16).view(-1, 1, 28, 28).to(device)
    return (F.pad(images / 255, (2, 2, 2, 2)) - 0.22) / 0.33, read_idx(folder, f"{split}-labels-idx1-ubyte", 8).to(
        device
    ).long()


def train(model: nn.Module, training: Split, test: Split, epochs: int, batch: int, label: str) -> dict[str, Any]:
    (images, labels), device = training, training[0].device
    steps, order = len(images) // batch, torch.Generator().manual_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4, nesterov=True, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=epochs * steps)
    losses, accuracies, seconds = [], [], []
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with (
        tqdm(total=epochs * steps, desc=label) as progress,
        torch.autocast(device.type, torch.bfloat16, device.type == "cuda", False),
    ):
        for _ in range(epochs):
            start, epoch = time.perf_counter(), []
            model.train()
            for chosen in torch.randperm(len(images), generator=order)[: steps * batch].view(steps, batch).to(device):
                loss = F.cross_entropy(model(images[chosen]), labels[chosen])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                epoch.append(loss.detach())
                progress.update()
            losses += torch.stack(epoch).tolist()
            seconds.append(time.perf_counter() - start)
            with torch.no_grad():
                guesses = torch.cat([model.eval()(part).argmax(1) for part in test[0].split(batch)])
            accuracies.append(100 * (guesses == test[1]).float().mean().item())
            progress.set_postfix(accuracy=f"{accuracies[-1]:.2f}%")
    peak = torch.cuda.max_memory_allocated() / 2**20 if device.type == "cuda" else None
    return {"losses": losses, "accuracies": accuracies, "epoch_seconds": seconds, "peak_mib": peak}


def compare(model: nn.Module, training: Split, test: Split, epochs: int, batch: int) -> dict[str, dict[str, Any]]:
    ours = train(copy.deepcopy(model), training, test, epochs, batch, "bbkernels")
    with bbkernels.fusion("off"):
        theirs = train(copy.deepcopy(model), training, test, epochs, batch, "PyTorch")
    return {"bbkernels": ours, "PyTorch": theirs}


def plot(runs: dict[str, dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for label, run in runs.items():
        left.semilogy(run["losses"], label=label, linewidth=0.8, alpha=0.8)
        right.plot(np.cumsum(run["epoch_seconds"]), run["accuracies"], "o-")
    left.set(xlabel="step", ylabel="training loss")
    right.set(xlabel="seconds of training", ylabel="test accuracy, %")
    left.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=("densenet", "vgg"), default="densenet")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--out", type=Path, help="the plot; the numbers go beside it (default: MODEL.png)")
    options = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        training, test = load(options.data, "train", device), load(options.data, "t10k", device)
    except OSError as error:
        parser.error(f"{error}. Install dataset-fashion-mnist, or name the folder with --data")
    if options.epochs < 1 or not 2 <= options.batch <= len(training[0]):
        parser.error(f"expected at least one epoch, and a batch of 2 to {len(training[0])}")
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    model = {"densenet": densenet, "vgg": vgg}[options.model]().to(device, memory_format=torch.channels_last)
    runs, path = (
        compare(model, training, test, options.epochs, options.batch),
        options.out or Path(f"{options.model}.png"),
    )
    path.with_suffix(".json").write_text(json.dumps(runs))
    plot(runs, path)
    for label, run in runs.items():
        print(f"{label:10} {run['accuracies'][-1]:.2f}% after {sum(run['epoch_seconds']):.0f} s")
    print(f"Wrote {path} and {path.with_suffix('.json')}")


if __name__ == "__main__":
    main()
