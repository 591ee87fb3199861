"""Each way to install works outside the checkout. They borrow this environment's PyTorch."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow


def wheel_from_sdist(folder):
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def copy_of_checkout(folder):
    return shutil.copytree(ROOT, folder / "source", ignore=shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info"))


SOURCES = {"wheel": wheel_from_sdist, "git": lambda _: f"git+{ROOT.as_uri()}", "no nvcc": copy_of_checkout}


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
    assert "All match" in run("-m", "bbkernels", "verify", "--weights", "none")
