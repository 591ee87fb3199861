"""Finds the C++/CUDA extension."""

import functools
import importlib
import os
from types import ModuleType


def extension() -> ModuleType:
    return importlib.import_module("bbkernels._C")


def switched_off() -> bool:
    return os.environ.get("BBKERNELS_NATIVE") == "0"


@functools.cache
def why_unavailable() -> str | None:
    """Why Triton serves alone, or None if the extension is in use."""
    if switched_off():
        return "switched off by BBKERNELS_NATIVE=0"
    try:
        problem = extension().driver_problem()
    except ModuleNotFoundError:
        return "not built: nvcc was missing, or BBKERNELS_NATIVE=0 was set, at install time"
    return f"built, but its CUDA runtime cannot start: {problem}" if problem else None
