"""A GPU's file of results: one JSON object a line, each with the code and versions that it was measured on."""

import datetime
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bbkernels.cli.info import versions
from bbkernels.kernels.runtime.gpu import default_device, gpu_of
from bbkernels.kernels.tuning_file import SHIPPED, file_stem

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks" / "results"
KEY = ("section", "case", "contender")
#: Rows that agree in these belong to one run, however often it was resumed.
SETTING = ("gpu", "source", "torch", "triton", "cudnn", "extension")
Row = dict[str, Any]


def source_digest() -> str:
    """Names the package's code and tuned choices. Unlike a commit it stays the same when docs or results change."""
    files = [
        *(ROOT / "bbkernels").rglob("*.py"),
        *SHIPPED.glob("*.json"),
        *(path for path in (ROOT / "csrc").rglob("*") if path.is_file()),
    ]
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sorted(files))).hexdigest()[:12]


def current_setting(commit: str) -> Row:
    gpu = gpu_of(default_device())
    return {
        "gpu": gpu.name if gpu else "Triton's interpreter",
        "capability": gpu.chip.capability if gpu else 0,
        "commit": commit,
        "source": source_digest(),
        "torch": versions()["torch"],
        "triton": versions()["triton"],
        "cudnn": torch.backends.cudnn.version(),
        "extension": bool(gpu and gpu.extension),
    }


def file_name(gpu: str) -> str:
    return f"{file_stem(gpu)}.jsonl"


def same_run(row: Row, other: Row) -> bool:
    return all(row.get(field) == other.get(field) for field in SETTING)


def read(path: Path) -> dict[tuple[str, ...], Row]:
    """The rows by section, case and contender."""
    rows = {}
    for number, line in enumerate(path.read_text("utf-8-sig").splitlines() if path.exists() else [], 1):
        try:
            if line.strip():
                row = json.loads(line)
                rows[tuple(row[field] for field in KEY)] = row
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"Line {number} of {path} is not a result: {error}") from error
    return rows


def rounded(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [rounded(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value


@dataclass(frozen=True)
class Store:
    path: Path
    setting: Row

    def has(self, section: str, case: str, contender: str) -> bool:
        """Whether this code has been measured under these versions."""
        return same_run(read(self.path).get((section, case, contender), {}), self.setting)

    def save(self, section: str, case: str, contender: str, figures: Row) -> None:
        """Replaces any earlier figures. The file is whole at every moment."""
        key, rows = (section, case, contender), read(self.path)
        measured = {name: rounded(value) for name, value in figures.items()}
        rows[key] = dict(zip(KEY, key, strict=True)) | measured | self.setting | {"date": str(datetime.date.today())}
        draft = self.path.with_suffix(".draft")
        draft.write_text("".join(json.dumps(row) + "\n" for row in rows.values()))
        draft.replace(self.path)
