"""Builds the C++/CUDA extension with nvcc and ninja. Without a recent nvcc the package runs on Triton alone."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

SOURCES = sorted(str(path) for pattern in ("*.cpp", "*.cu") for path in Path("csrc").rglob(pattern))
HEADERS = sorted(str(path) for pattern in ("*.h", "*.cuh") for path in Path("csrc").rglob(pattern))
FLAGS = Path("csrc/nvcc_flags.txt").read_text().strip()  # the simulator's build reads them too
OLDEST_NVCC = (12, 5)  # for cudaGetDriverEntryPointByVersion


def why_not_native() -> str | None:
    if os.environ.get("BBKERNELS_NATIVE") == "0":
        return "BBKERNELS_NATIVE=0 was set at install time"
    if sys.platform != "linux" or not shutil.which("nvcc"):
        return "it needs Linux, and nvcc on the PATH at install time"
    printed = subprocess.run(["nvcc", "--version"], capture_output=True, text=True).stdout
    found = re.search(r"release ((\d+)\.(\d+))", printed)
    if not found or (int(found[2]), int(found[3])) < OLDEST_NVCC:
        had = f"nvcc {found[1]}" if found else "an nvcc that does not give its version"
        return f"it needs nvcc {OLDEST_NVCC[0]}.{OLDEST_NVCC[1]} or later, and the install found {had}"
    return None


class NoteWhyNotNative(build_py):
    """Leaves the reason in the package, for `python -m bbkernels info`."""

    def run(self) -> None:
        super().run()
        note = Path("." if self.editable_mode else self.build_lib, "bbkernels", "why_not_built.txt")
        note.unlink(missing_ok=True)
        if reason := why_not_native():
            note.write_text(reason)


class BuildWithNvcc(build_ext):
    def build_extension(self, extension: Extension) -> None:
        folder, target = Path(self.build_temp), Path(self.get_ext_fullpath(extension.name))
        folder.mkdir(parents=True, exist_ok=True)
        includes = f'-I"{pybind11.get_include()}" -I"{sysconfig.get_path("include")}"'
        objects = [str(folder / f"{source}.o") for source in extension.sources]
        with (folder / "build.ninja").open("w") as file:
            writer = ninja.Writer(file)
            writer.variable("builddir", str(folder))
            writer.rule("compile", f"nvcc {FLAGS} {includes} -c $in -o $out")
            writer.rule("link", f"nvcc {FLAGS} -shared --cudart static $in -o $out")
            for source, output in zip(extension.sources, objects, strict=True):
                writer.build(output, "compile", source, implicit=extension.depends)
            writer.build(str(target), "link", objects)
        subprocess.run([Path(ninja.BIN_DIR) / "ninja", "-f", folder / "build.ninja"], check=True)


setup(
    ext_modules=[] if why_not_native() else [Extension("bbkernels._C", SOURCES, depends=HEADERS)],
    cmdclass={"build_ext": BuildWithNvcc, "build_py": NoteWhyNotNative},
)
