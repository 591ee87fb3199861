"""`python -m bbkernels info`, `verify`, `bench` and `tune`."""

import argparse
import importlib
import os
import sys
from pathlib import Path

from .cli.measure import DTYPES, MODELS, TASKS
from .kernels.runtime.gpu import default_device, gpu_of


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, got {text}")
    return int(text)


def duration(text: str) -> float:
    if not 0 < float(text) < 1e7:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text}")
    return float(text)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="python -m bbkernels", description="Fused kernels for DenseNet and VGG.")
    commands = top.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the installation")
    verify = commands.add_parser("verify", help="classify photos, and compare outputs and gradients with PyTorch")
    verify.add_argument("photos", nargs="*", type=Path, help="image files (default: scikit-image's cat)")
    verify.add_argument("--weights", help="a Hugging Face id, a file, or 'none' for seeded ones (default: ImageNet's)")
    bench = commands.add_parser("bench", help="race eager and compiled PyTorch")
    tune = commands.add_parser("tune", help="time the candidate kernels on this GPU, and keep the fastest")
    for command in (bench, tune):
        command.add_argument(
            "--task", choices=TASKS, action="append", help="may be repeated (default: inference and training)"
        )
        command.add_argument("--batch", type=positive, default=64)
        command.add_argument("--size", type=positive, default=224, help="the image's height and width")
        command.add_argument("--dtype", choices=DTYPES, default="bf16")
        command.add_argument("--nchw", action="store_true", help="instead of channels_last")
    bench.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    tune.add_argument("--seconds", type=duration, default=120, help="shared among the tasks (default: 120)")
    tune.add_argument("--retune", action="store_true", help="also time what is tuned already")
    for command in (verify, bench, tune):
        command.add_argument("--model", type=str.lower, choices=MODELS, default="densenet121")
    return top


def main() -> int:
    options = parser().parse_args()
    if options.command != "info" and gpu_of(default_device()) is None:
        os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
    try:
        return int(importlib.import_module(f"bbkernels.cli.{options.command}").run(options))
    except ModuleNotFoundError as error:
        print(f"error: {error}. In bbkernels' folder, run: pip install '.[tools]'", file=sys.stderr)
    except (OSError, RuntimeError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main())
