"""Which GPU is simulated. The choice travels in environment variables, so child processes get the same one."""

import argparse
import os
from dataclasses import dataclass, replace
from pathlib import Path

from bbkernels.__main__ import positive
from bbkernels.kernels.chip import Chip
from bbkernels.kernels.runtime import extension
from bbkernels.kernels.runtime.gpu import SUPPLIER_VARIABLE

ROOT = Path(__file__).resolve().parents[1]
CHIPS = {
    75: Chip(75, 40, 65536),  # T4
    80: Chip(80, 108, 166912),  # A100
    86: Chip(86, 82, 101376),  # RTX 3090
    89: Chip(89, 128, 101376),  # RTX 4090
    90: Chip(90, 132, 232448),  # H100
    120: Chip(120, 170, 101376),  # RTX 5090
}


def add_chip_options(parser: argparse.ArgumentParser, processors: str = "as many as the real chip has") -> None:
    parser.add_argument("--chip", type=int, choices=CHIPS, default=90, help="the compute capability (default: 90)")
    parser.add_argument(
        "--processors",
        type=positive,
        metavar="N",
        help=f"on a chip of few, a small batch gets the tiles of a large one (default: {processors})",
    )


@dataclass(frozen=True)
class Settings:
    capability: int = 90
    processors: int | None = None
    seed: int = 0  # of the order in which blocks and warps run

    @property
    def chip(self) -> Chip:
        whole = CHIPS[self.capability]
        hopper = self.capability == 90 and not extension.switched_off()
        return replace(whole, processors=self.processors or whole.processors, hopper_kernels=hopper)

    @property
    def name(self) -> str:
        return f"simulated sm_{self.capability} with {self.chip.processors} processors"

    def environment(self) -> dict[str, str]:
        """The variables under which bbkernels gives CPU tensors to this GPU, if set before its first call."""
        return {
            SUPPLIER_VARIABLE: "simulator.gpu:from_environment",
            "SIMULATOR_SETTINGS": f"{self.capability},{self.chip.processors},{self.seed}",
            "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])),
            "TRITON_INTERPRET": "0",
            "CUDA_VISIBLE_DEVICES": "",  # or programs would choose a real GPU
        }

    @staticmethod
    def from_environment() -> "Settings":
        return Settings(*map(int, os.environ["SIMULATOR_SETTINGS"].split(",")))
