"""Builds the C++/CUDA extension with nvcc and ninja. Without nvcc the package runs on Triton alone."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = sorted(str(path) for pattern in ("*.cpp", "*.cu") for path in Path("csrc").glob(pattern))
HEADERS = sorted(str(path) for pattern in ("*.h", "*.cuh") for path in Path("csrc").glob(pattern))
FLAGS = Path("csrc/nvcc_flags.txt").read_text().strip()  # the simulator's build reads them too


class BuildWithNvcc(build_ext):
    def build_extension(self, extension: Extension) -> None:
        folder, target = Path(self.build_temp), Path(self.get_ext_fullpath(extension.name))
        folder.mkdir(parents=True, exist_ok=True)
        includes = f'-I"{pybind11.get_include()}" -I"{sysconfig.get_path("include")}"'
        objects = [str(folder / f"{Path(source).name}.o") for source in extension.sources]
        with (folder / "build.ninja").open("w") as file:
            writer = ninja.Writer(file)
            writer.variable("builddir", str(folder))
            writer.rule("compile", f"nvcc {FLAGS} {includes} -c $in -o $out")
            writer.rule("link", f"nvcc {FLAGS} -shared --cudart static $in -o $out")
            for source, output in zip(extension.sources, objects, strict=True):
                writer.build(output, "compile", source, implicit=extension.depends)
            writer.build(str(target), "link", objects)
        subprocess.run([Path(ninja.BIN_DIR) / "ninja", "-f", folder / "build.ninja"], check=True)


native = sys.platform == "linux" and shutil.which("nvcc") and os.environ.get("BBKERNELS_NATIVE") != "0"
setup(
    ext_modules=[Extension("bbkernels._C", SOURCES, depends=HEADERS)] if native else [],
    cmdclass={"build_ext": BuildWithNvcc},
)
