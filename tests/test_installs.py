"""Each way to install works outside the checkout. They borrow this environment's PyTorch."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
from helpers import ROOT


def wheel_from_sdist(folder):
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def copy_of_checkout(folder):
    return shutil.copytree(ROOT, folder / "source", ignore=shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info"))


SOURCES = {"wheel": wheel_from_sdist, "git": lambda _: f"git+{ROOT.as_uri()}", "no nvcc": copy_of_checkout}


def test_an_old_nvcc_leaves_the_extension_out_and_info_says_why(tmp_path):
    (nvcc := tmp_path / "nvcc").write_text('#!/bin/sh\n[ "$1" = --version ] && echo "tools, release 12.4, V12.4.131"\n')
    nvcc.chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}
    environment.pop("BBKERNELS_NATIVE", None)
    command = [sys.executable, "setup.py", "--quiet", "build", "--build-lib", tmp_path / "built"]
    subprocess.run(command, cwd=copy_of_checkout(tmp_path), env=environment, check=True)
    # -S, so that an editable install's extension is not found instead.
    environment = {"PYTHONPATH": sysconfig.get_path("purelib")}
    printed = subprocess.check_output(
        [sys.executable, "-S", "-m", "bbkernels", "info"], cwd=tmp_path / "built", env=environment
    )
    assert b"not built: it needs nvcc 12.5 or later, and the install found nvcc 12.4" in printed


@pytest.mark.slow
@pytest.mark.parametrize("way", SOURCES)
def test_install_then_verify(way, tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    python, environment = (
        tmp_path / "env/bin/python",
        {name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
    )
    if way == "no nvcc":
        environment["PATH"] = os.pathsep.join(
            folder for folder in os.get_exec_path() if not shutil.which("nvcc", path=folder)
        )

    def run(*arguments):
        return subprocess.check_output([python, *arguments], cwd=tmp_path, env=environment, text=True)

    run("-m", "pip", "install", "--no-deps", SOURCES[way](tmp_path))
    (packages,) = (tmp_path / "env/lib").glob("*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run("-c", "import bbkernels; print(bbkernels.__file__)").startswith(str(packages))
    assert ("not built" in run("-m", "bbkernels", "info")) == (shutil.which("nvcc", path=environment["PATH"]) is None)
    assert not (packages / "simulator").exists() and not (packages / "benchmarks").exists()
    assert "All match" in run("-m", "bbkernels", "verify", "--weights", "none")
