"""What ptxas gave each kernel, read from its machine code by the cuobjdump that Triton ships."""

import functools
import re
import subprocess
import tempfile
from pathlib import Path

import triton

from .counted import Resources


def resources_in_file(path: Path | str) -> dict[str, Resources]:
    """By entry, for a cubin or a library."""
    report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    found = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", report)
    return {entry: Resources(int(registers), int(stack)) for entry, registers, stack in found}


@functools.cache
def resources_in_cubin(cubin: bytes) -> dict[str, Resources]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        return resources_in_file(file.name)
