"""Races bbkernels against eager and compiled PyTorch."""

import argparse
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from tqdm import tqdm

import bbkernels

from .measure import CONTENDERS, MIB, Case, Workload, cases_of, check_output, measure


def saved_bytes(model: nn.Module, x: Tensor, mode: str) -> int:
    """What autograd keeps of a forward pass, apart from the model's own tensors."""
    sizes: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with bbkernels.fusion(mode), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(x)
    own = {tensor.untyped_storage().data_ptr() for tensor in model.state_dict().values()}
    return sum(size for pointer, size in sizes.items() if pointer not in own)


def report_memory(options: argparse.Namespace) -> None:
    print("Measuring speed needs a GPU. Without one, here is the memory that is saved for the backward pass")
    print(f"of {options.model}, for one {options.size}x{options.size} image in 16 bits:", flush=True)
    count = 1 if options.size >= 64 else 2  # a BN needs more than one pixel to train on
    x = torch.randn(count, 3, options.size, options.size).half()
    rows: list[tuple[str, str, dict[str, bool]]] = [("PyTorch", "off", {}), ("bbkernels", "strict", {})]
    rows += [("bbkernels, memory_efficient", "strict", {"memory_efficient": True})] * options.model.startswith("dense")
    for name, mode, keywords in rows:
        size = saved_bytes(getattr(bbkernels, options.model)(**keywords).half(), x, mode)
        print(f"  {name:28} {size / count / MIB:6.1f} MiB", flush=True)


def race(case: Case, contenders: Iterable[str]) -> None:
    workload, results = Workload(case, torch.device("cuda", 0)), {}
    for contender in (progress := tqdm(contenders, leave=False)):
        progress.set_description(
            f"{case}: {contender}" + " (compiling takes minutes)" * contender.startswith("compiled")
        )
        results[contender] = measure(contender, workload)
    check_output(workload)
    print(f"\n{case} on {torch.cuda.get_device_name()}")
    print(f"{'':16}{'ms':>9}{'peak MiB':>10}{'first call s':>14}{'our speed-up':>14}")
    for name, result in results.items():
        ratio = result.milliseconds / results["bbkernels"].milliseconds
        print(
            f"{name:16}{result.milliseconds:9.2f}{result.peak_mib:10.0f}{result.first_call_seconds:14.1f}{ratio:13.2f}x",
            flush=True,
        )


def run(options: argparse.Namespace) -> int:
    if not torch.cuda.is_available():
        report_memory(options)
        return 0
    contenders = [name for name in CONTENDERS if not (options.no_compile and name.startswith("compiled"))]
    for case in cases_of(options):
        race(case, contenders)
    return 0
