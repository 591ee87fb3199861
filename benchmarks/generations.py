"""The README's table of what serves each generation of GPU, and how today's code has been checked there."""

from collections.abc import Sequence
from typing import NamedTuple

from . import cases
from .store import source_digest
from .tables import Results, table


class Generation(NamedTuple):
    name: str
    examples: str
    capability: int
    served_by: str
    without_a_timing: str  # what `make test-all` does for it


TRITON = "Triton; cuDNN for VGG's wide layers"
GENERATIONS = (
    Generation("Turing", "T4, RTX 2080", 75, "cuDNN for convolutions; Triton; no bf16", "simulated"),
    Generation("Ampere", "A100", 80, TRITON, "simulated"),
    Generation("Ampere", "RTX 3090, A10", 86, TRITON, "only compiled"),
    Generation("Ada", "RTX 4090, L4, L40S", 89, TRITON, "simulated"),
    Generation("Hopper", "H100, H200", 90, f"CUDA kernels in fp16 and bf16; {TRITON}", "simulated"),
    Generation("Blackwell", "B200", 100, TRITON, "only compiled"),
    Generation("Blackwell", "RTX 5090", 120, TRITON, "simulated"),
)


def timed_today(files: Sequence[Results]) -> set[int]:
    """The capabilities on which a headline case has been timed with the package's code as it stands."""
    ours = [rows["bbkernels"] for results in files for rows in results.timed(cases.HEADLINE).values()]
    today = source_digest()
    return {row["capability"] for row in ours if row.get("source") == today}


def generations_table(files: Sequence[Results]) -> str:
    timed = timed_today(files)
    lines = [
        [f"{name}, sm_{capability}", examples, served_by, "timed" if capability in timed else otherwise]
        for name, examples, capability, served_by, otherwise in GENERATIONS
    ]
    lines.append(["sm_70 and older", "V100, P100", "PyTorch's operators", "not fused"])
    return table(["generation", "for example", "served by", "today's code is"], lines, text_columns=4)
