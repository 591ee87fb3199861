"""The files of tuned choices, one for each model of GPU: the user's, and perhaps one that the package ships.

    {"format": 1, "gpu": "NVIDIA ...", "choices": {"a class of problem": "a candidate's name", ...}}

A choice counts only where a problem still lists that candidate, so new kernels and tiles need no new format.
"""

import functools
import json
import os
import re
import time
import warnings
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock

FORMAT = 1
SHIPPED = Path(__file__).parents[1] / "tuned"


class TuningWarning(UserWarning):
    """A tuning file, or a choice in it, could not be used. The rules choose instead, so results are still right."""


def cache_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.path.expanduser(os.environ.get("BBKERNELS_CACHE") or caches / "bbkernels"))


def file_stem(gpu: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", gpu.lower().removeprefix("nvidia")))


def user_file(gpu: str) -> Path:
    return cache_folder() / f"{file_stem(gpu)}.json"


def shipped_file(gpu: str) -> Path:
    return SHIPPED / f"{file_stem(gpu)}.json"


def read(path: Path) -> dict[str, str]:
    """Nothing if there is no file, and ValueError if it is damaged or of another format."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    if not isinstance(content, dict) or "format" not in content:
        raise ValueError("it is not a tuning file")
    if content["format"] != FORMAT:
        raise ValueError(f"its format is {content['format']!r}, and this release reads {FORMAT}")
    choices = content.get("choices")
    if not isinstance(choices, dict) or not all(isinstance(name, str) for name in choices.values()):
        raise ValueError("its choices are not a table of names")
    return choices


def _lock(path: Path) -> FileLock:
    return FileLock(path.with_suffix(".lock"))


def _read_or_set_aside(path: Path) -> dict[str, str]:
    """Under the lock, so that it is never a file that another process has just repaired."""
    try:
        return read(path)
    except ValueError as error:
        aside = path.rename(path.with_suffix(f".set-aside-{time.time_ns()}"))
        message = f"bbkernels cannot use {path}: {error}. It is kept as {aside.name}; tune again to replace it"
        warnings.warn(message, TuningWarning, stacklevel=1)
        return {}


def user_choices(gpu: str) -> dict[str, str]:
    path = user_file(gpu)
    try:
        try:
            return read(path)  # without the lock, since a file is whole at every moment, and may be read-only
        except ValueError:
            with _lock(path):
                return _read_or_set_aside(path)
    except OSError as error:
        warnings.warn(f"bbkernels cannot use {path}: {error}", TuningWarning, stacklevel=1)
        return {}


@functools.cache
def choices_for(gpu: str) -> Mapping[str, str]:
    """The user's over the package's. A process reads them once, and again after it has saved any."""
    return read(shipped_file(gpu)) | user_choices(gpu)


def save(gpu: str, choices: Mapping[str, str]) -> None:
    """Add to the user's file. Several processes may do so at once."""
    path = user_file(gpu)
    path.parent.mkdir(parents=True, exist_ok=True)
    with _lock(path):
        content = {
            "format": FORMAT,
            "gpu": gpu,
            "choices": dict(sorted({**_read_or_set_aside(path), **choices}.items())),
        }
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(content, indent=1) + "\n")
        draft.replace(path)
    choices_for.cache_clear()
