"""LPIPS as a loss, from its own package: `torch.compile` with our backend, against plain `torch.compile`.

As a command it counts the work of one step in the simulator, and needs no GPU. A count is not a time.
"""

import argparse
import importlib.util
import os
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import bbkernels
from bbkernels.__main__ import positive
from bbkernels.accuracy import relative_error
from bbkernels.cli.measure import MIB
from bbkernels.kernels.runtime.gpu import default_device, gpu_of
from bbkernels.timing import captured, milliseconds
from simulator.settings import Settings, add_chip_options

from .jobs import Figures, Job, await_turn
from .peers import PEER
from .rehearsal import duration, rehearsing

SECTION = "lpips"
BATCH, SIZE = 16, 256
CASE = f"LPIPS {BATCH}x{SIZE}x{SIZE} bf16"


def backend_of(contender: str) -> Any:
    """Not by its name, which only an installed bbkernels has."""
    from bbkernels.graph.backend import compile_graph  # noqa: PLC0415 - it imports the compiler, which takes seconds

    return "inductor" if contender == PEER else compile_graph


@dataclass
class Step:
    """The distance of a batch from its targets, and its gradient. The VGG's weights are random."""

    distance: nn.Module
    x: Tensor
    target: Tensor

    @staticmethod
    def of(batch: int, size: int, dtype: torch.dtype, device: torch.device) -> "Step":
        import lpips  # noqa: PLC0415 - of all the jobs, only these need it

        torch.manual_seed(0)
        distance = lpips.LPIPS(net="vgg", pnet_rand=True, verbose=False).requires_grad_(False)
        distance.to(device, dtype, memory_format=torch.channels_last)
        x, target = (2 * torch.rand(batch, size, size, 3, device=device).to(dtype).movedim(3, 1) - 1 for _ in range(2))
        return Step(distance, x.requires_grad_(), target)

    def __call__(self) -> Tensor:
        self.x.grad = None
        distances: Tensor = self.distance(self.x, self.target)
        distances.mean().backward()
        return distances.detach()


def time_contender(contender: str) -> Figures:
    shape = (1, 16, torch.float32) if rehearsing() else (BATCH, SIZE, torch.bfloat16)
    step = Step.of(*shape, default_device())
    await_turn()  # since Inductor and cuDNN time their candidates
    with bbkernels.fusion("strict"), torch.backends.cudnn.flags(enabled=True, benchmark=True):
        stock = step()
        step.distance.compile(backend=backend_of(contender), fullgraph=True, dynamic=False)
        if not (error := relative_error(step(), stock)) < 0.05:
            raise RuntimeError(f"{CASE}: the distances of {contender} are {error:.1e} away from eager PyTorch's")
        if not rehearsing():
            torch.cuda.reset_peak_memory_stats()
        step()
        peak = torch.cuda.max_memory_allocated() / MIB
        yield contender, {"milliseconds": milliseconds(captured(step), duration(1.0)), "peak_mib": peak}


def jobs() -> list[Job]:
    """None without the package."""
    contenders = ("bbkernels", PEER) if importlib.util.find_spec("lpips") else ()
    return [Job(SECTION, CASE, (name,), partial(time_contender, name), limit=600) for name in contenders]


def count(contender: str, batch: int, size: int) -> dict[str, Counter[str]]:
    """Launches and bytes, by who does the work. Inductor's are those of its schedule for the CPU."""
    from torch._inductor import config  # noqa: PLC0415 - it takes seconds to import

    work: dict[str, Counter[str]] = {name: Counter() for name in ("our kernels", "cuDNN", "Inductor's kernels")}

    def count_schedule(nodes: list[Any]) -> list[Any]:
        for node in nodes:
            operator = str(getattr(node.node, "op_overload", ""))
            is_launch = operator.startswith("aten.") or not node.is_extern()
            if is_launch and (moved := node.get_read_write_buffers_sizes()):
                if "convolution_backward" in operator:  # it is given its input, but reads that only for the weights
                    unread = node.node.inputs[1]
                    moved -= int(unread.get_numel()) * unread.get_dtype().itemsize
                name = "cuDNN" if "convolution" in operator else "Inductor's kernels"
                work[name].update(launches=1, dram_bytes=moved)
        return nodes

    step = Step.of(batch, size, torch.bfloat16, torch.device("cpu"))
    step.distance.compile(backend=backend_of(contender), fullgraph=True, dynamic=False)
    gpu: Any = gpu_of(torch.device("cpu"))
    settings = {"_post_fusion_custom_pass": count_schedule, "force_disable_caches": True}
    with config.patch(settings), bbkernels.fusion("strict"), gpu.counting() as launches:
        step()
    for launch in launches:
        name = "our kernels" if launch.resources else "cuDNN"
        work[name].update(launches=1, dram_bytes=launch.counts["dram_bytes"])
    return work


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lpips_loss", description=__doc__)
    add_chip_options(parser, processors="as many as the real chip has")
    parser.add_argument("--batch", type=positive, default=BATCH, metavar="N")
    parser.add_argument("--size", type=positive, default=SIZE, metavar="N", help="the images' height and width")
    options = parser.parse_args()
    settings = Settings(options.chip, options.processors)
    os.environ.update(settings.environment())
    torch.set_num_threads(1)  # Inductor's schedule depends on it
    print(
        f"LPIPS on a {settings.name}: counts for a step of {options.batch} at {options.size}x{options.size}, not times"
    )
    print(f"{'backend':10}  {'work of':18}  launches  DRAM MB")
    for backend, contender in (("inductor", PEER), ("bbkernels", "bbkernels")):
        work = count(contender, options.batch, options.size)
        for name, counts in [*work.items(), ("all", sum(work.values(), Counter()))]:
            print(f"{backend:10}  {name:18}  {counts['launches']:8}  {counts['dram_bytes'] / 1e6:7,.1f}", flush=True)


if __name__ == "__main__":
    main()
