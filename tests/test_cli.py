"""python -m bbkernels."""

import os
import subprocess
import sys

import numpy as np
import pytest
import skimage.data
import tifffile
import torch
from helpers import ON_GPU, small_densenet
from PIL import Image

from bbkernels import __main__ as cli
from bbkernels.cli import verify
from bbkernels.kernels.recorder import Recorder


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["bbkernels", *map(str, arguments)])
        return cli.main(), "".join(capsys.readouterr())

    return run


def test_info_says_what_serves():
    printed = subprocess.check_output([sys.executable, "-m", "bbkernels", "info"], text=True)
    assert str(torch.__version__) in printed
    assert "extension" in printed and "Triton" in printed


@pytest.mark.parametrize("broken", [False, True])
def test_verify_exits_with_whether_the_kernels_match(run, broken, monkeypatch, fresh_programs):
    monkeypatch.setattr(verify, "load_model", lambda *_: small_densenet())
    if broken:
        average = Recorder.average
        monkeypatch.setattr(
            Recorder, "average", lambda k, x, before, *rest: average(k, x, type(before)(before.affine), *rest)
        )
    status, printed = run("verify")
    assert (status, "MISMATCH" in printed) == (int(broken), broken)
    assert "chelsea: class" in printed and "average x" in printed


@pytest.mark.slow
@pytest.mark.parametrize("model", ["densenet121", "vgg11_bn"])
def test_verify_offline(run, model):
    assert run("verify", "--model", model, "--weights", "none")[0] == 0


def test_verify_names_what_it_cannot_read(run, tmp_path):
    (tmp_path / "notes.txt").write_text("not a photo")
    Image.fromarray(skimage.data.chelsea()).save(tmp_path / "cut.jpg")
    os.truncate(tmp_path / "cut.jpg", 5000)
    Image.new("1", (16320, 12240)).save(tmp_path / "huge.png")
    (tmp_path / "empty.pth").touch()
    photos = [[tmp_path / name] for name in ("notes.txt", "absent.png", "cut.jpg", "huge.png")]
    for arguments in (*photos, *(["--weights", tmp_path / name] for name in ("notes.txt", "empty.pth"))):
        status, printed = run("verify", *arguments)
        assert status == 2
        assert arguments[-1].name in printed


def test_photos_as_cameras_and_scanners_save_them(tmp_path):
    colour = Image.fromarray(skimage.data.chelsea())
    grey, sideways = colour.convert("L"), Image.Exif()
    sideways[0x0112] = 6
    colour.save(tmp_path / "colour.png"), grey.save(tmp_path / "grey.png")
    colour.convert("RGBA").save(tmp_path / "alpha.png")
    colour.rotate(90, expand=True).save(tmp_path / "sideways.png", exif=sideways)
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    for variant, clean in (("alpha", "colour"), ("sideways", "colour"), ("deep", "grey")):
        assert torch.equal(*verify.load_photos([tmp_path / f"{variant}.png", tmp_path / f"{clean}.png"]))


@pytest.mark.parametrize(
    ("dtype", "scale", "shift"),
    [
        ("float32", 1 / 255, 0), ("float32", 1, 0), ("float32", 8, -1024),
        ("int32", 1, 0), ("int32", 257, 0), ("uint32", 0x01010101, 0),
        ("int16", 257, -32768), ("int8", 1, -128), ("uint16", 4095 / 255, 0),
    ],
)  # fmt: skip
def test_a_scan_of_any_depth_looks_like_its_8_bit_copy(dtype, scale, shift, tmp_path):
    grey = skimage.data.camera()  # from 0 to 255
    Image.fromarray(grey).save(tmp_path / "clean.png")
    tifffile.imwrite(tmp_path / "scan.tif", (grey.astype(np.float64) * scale + shift).astype(dtype))
    assert torch.equal(*verify.load_photos([tmp_path / "scan.tif", tmp_path / "clean.png"]))


def test_a_long_strip_is_cropped_before_it_is_resized(tmp_path):
    Image.new("L", (60000, 1)).save(tmp_path / "strip.png")
    assert verify.open_photo(tmp_path / "strip.png").size == (16, 1)


def test_bench(run, poisoned_memory):
    poisoned_memory.undo()
    status, printed = run("bench", "--model", "densenet121", "--size", 32, "--batch", 2, "--no-compile")
    assert status == 0
    assert ("our speed-up" if ON_GPU else "needs a GPU") in printed
