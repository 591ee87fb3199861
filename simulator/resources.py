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


def spills_in_loops(cubin: bytes) -> int:
    """How many instructions inside a kernel's loops load or store local memory."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = {int(address, 16): text for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", listing)}
    branches = ((address, re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)) for address, text in code.items())
    loops = [range(int(target[1], 16), address) for address, target in branches if target]
    spills = [address for address, text in code.items() if re.search(r"\b(LDL|STL)\b", text)]
    return sum(any(address in loop for loop in loops) for address in spills)
