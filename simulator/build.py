"""Builds csrc with the simulator in place of CUDA, as one library that holds two Python modules.

`_C` is the extension, with its own plan and host code and its kernels' PTX. `_machine` has the controls.
Files are named by a hash of what they were built from, so only what has changed is built again.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pybind11
from filelock import FileLock

HERE = Path(__file__).resolve().parent
CSRC = HERE.parent / "csrc"
CACHE = HERE.parent / "build" / "simulator"
#: Beside the machine code, whose registers are checked and reported, keep the PTX as plain text.
KEEP_PTX = ["-gencode=arch=compute_90a,code=compute_90a", "--no-compress"]
#: Multiplications and additions stay apart, so that results do not depend on the host's processor.
SIMULATOR_FLAGS = [
    "-O3",
    "-std=c++20",
    "-Xcompiler=-fPIC,-march=native,-fno-semantic-interposition,-fno-strict-aliasing,-fno-math-errno,-ffp-contract=off",
]


class BuildError(RuntimeError):
    pass


@dataclass(frozen=True)
class Step:
    """A command that makes `target`, once "-o" and a file are added to it."""

    command: list[str]
    target: Path

    def run(self) -> None:
        draft = self.target.with_name(f"draft-{self.target.name}")
        done = subprocess.run([*self.command, "-o", draft], capture_output=True, text=True)
        if done.returncode:
            raise BuildError(f"{' '.join(self.command)} failed:\n{done.stderr}")
        draft.rename(self.target)


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:12]


def compile_steps(folder: Path, flags: list[str]) -> list[Step]:
    files = sorted(folder.rglob("*"))
    headers = [path.read_text() for path in files if path.suffix in (".h", ".cuh")]
    flags = [*flags, "-I", pybind11.get_include(), "-I", sysconfig.get_path("include")]
    steps = []
    for source in (path for path in files if path.suffix in (".cpp", ".cu")):
        name = f"{source.stem}-{digest(source.read_text(), *headers, *flags)}.o"
        steps.append(Step(["nvcc", *flags, "-c", str(source)], CACHE / name))
    return steps


def build(csrc: Path = CSRC) -> Path:
    """The library's path. Several processes may ask at once."""
    if not shutil.which("nvcc"):
        raise BuildError("The simulator needs nvcc on the PATH. Without it, TRITON_INTERPRET=1 runs the Triton kernels")
    steps = compile_steps(csrc, [*(csrc / "nvcc_flags.txt").read_text().split(), *KEEP_PTX])
    steps += compile_steps(HERE, SIMULATOR_FLAGS)
    objects = [str(step.target) for step in steps]
    # -Bsymbolic binds csrc's CUDA calls to the simulator, even where PyTorch has loaded the real runtime.
    link = Step(["g++", "-shared", "-Wl,-Bsymbolic", *objects], CACHE / f"simulator-{digest(*objects)}.so")
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "lock"):
        if missing := [step for step in steps if not step.target.exists()]:
            print(f"Building the simulator: {len(missing)} of its {len(steps)} files", file=sys.stderr, flush=True)
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                list(pool.map(Step.run, missing))
        if not link.target.exists():
            link.run()
    return link.target
