"""The one file of results. Each is written as it comes, so an interrupted run resumes."""

import datetime
import json
import os
from pathlib import Path
from typing import Any

import torch

from bbkernels.cli.info import versions

PATH = Path(os.environ.get("BBKERNELS_RESULTS", Path(__file__).with_name("results.json")))


def setting() -> dict[str, str]:
    return {"gpu": torch.cuda.get_device_name(), **versions(), "cudnn": str(torch.backends.cudnn.version())}


def load() -> dict[str, Any]:
    return json.loads(PATH.read_text()) if PATH.exists() else {"results": {}}


def has(section: str, name: str, contender: str) -> bool:
    data = load()
    if data.get("setting", setting()) != setting():
        raise RuntimeError(f"{PATH} is from {data['setting']}. Delete it, or name another file in BBKERNELS_RESULTS")
    return contender in data["results"].get(section, {}).get(name, {})


def save(section: str, name: str, contender: str, figures: dict[str, Any]) -> None:
    data = load() | {"setting": setting(), "date": str(datetime.date.today())}
    rounded = {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in figures.items()}
    data["results"].setdefault(section, {}).setdefault(name, {})[contender] = rounded
    draft = PATH.with_suffix(".tmp")
    draft.write_text(json.dumps(data, indent=1) + "\n")
    draft.replace(PATH)
