"""Finds the C++/CUDA extension."""

import functools
import importlib
import os
from pathlib import Path
from types import ModuleType

WHY_NOT_BUILT = Path(__file__).parents[2] / "why_not_built.txt"  # setup.py writes it


def load() -> ModuleType:
    return importlib.import_module("bbkernels._C")


def switched_off() -> bool:
    return os.environ.get("BBKERNELS_NATIVE") == "0"


@functools.cache
def why_unavailable() -> str | None:
    """Why Triton serves alone, or None if the extension is in use."""
    if switched_off():
        return "switched off by BBKERNELS_NATIVE=0"
    try:
        problem = load().driver_problem()
    except ModuleNotFoundError:
        return f"not built: {WHY_NOT_BUILT.read_text() if WHY_NOT_BUILT.exists() else 'pip has not installed it'}"
    except ImportError as error:
        return f"built, but it cannot be imported: {error}"
    return f"built, but it cannot start: {problem}" if problem else None
