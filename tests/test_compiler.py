"""Compiling in threads, and kernels that turn out too large for the chip."""

import ast
import dataclasses
import threading
import time

import pytest
import torch
from compile_for import BF16, CHIPS, launches
from helpers import DEVICE, assert_accurate, randn, small_densenet, trained
from torch import nn

from bbkernels.kernels.chip import Chip
from bbkernels.kernels.runtime import compiler
from bbkernels.kernels.runtime.gpu import chip_of
from bbkernels.kernels.triton.tiles import Tiles
from bbkernels.nn import DenseBlock, FusedSequential, dispatch

pytestmark = [pytest.mark.compiled, pytest.mark.core]


def test_no_two_threads_parse_at_once(monkeypatch, tmp_path):
    """Before Python 3.11.8 and 3.12.2 that can raise SystemError."""
    parse, inside, company = ast.parse, set(), []

    def slow_parse(*arguments, **keywords):
        inside.add(threading.get_ident())
        time.sleep(0.005)
        company.append((threading.get_ident(), len(inside)))
        inside.remove(threading.get_ident())
        return parse(*arguments, **keywords)

    work = launches(small_densenet(block_config=(1,)).to("meta"), (1, 3, 16, 16), BF16, False, CHIPS[89])
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "_compiled", {})
    monkeypatch.setattr(compiler.os, "cpu_count", lambda: 4)
    monkeypatch.setattr(ast, "parse", slow_parse)
    compiler.compile_all(work, CHIPS[89])
    assert len({thread for thread, _ in company}) > 2
    assert max(count for _, count in company) == 1


@pytest.fixture
def shared_memory(monkeypatch):
    """Gives the chip no more than so many bytes. On two processors small images get large tiles."""

    def limit(size):
        chip = chip_of(DEVICE)
        small = Chip(chip.capability, 2, min(size, chip.shared_memory))
        monkeypatch.setattr(dispatch, "chip_of", lambda _: small)

    return limit


def test_a_float32_input_under_autocast_fits_99_kb_at_the_first_try(shared_memory, monkeypatch):
    shared_memory(CHIPS[89].shared_memory)
    monkeypatch.setattr(Tiles, "smaller", lambda _: pytest.fail("the rules chose tiles that do not fit"))
    model = trained(FusedSequential(nn.Conv2d(64, 32, 3, padding=1), nn.ReLU()))
    assert_accurate(model, randn(8, 64, 56, 56), torch.bfloat16, backward=False)
    assert_accurate(model, randn(1, 64, 56, 56).requires_grad_(), torch.bfloat16)


def test_tiles_shrink_until_the_compiled_kernel_fits(shared_memory, monkeypatch):
    shared_memory(64 * 1024)
    smaller, shrunk = Tiles.smaller, []
    monkeypatch.setattr(Tiles, "within", lambda chosen, *_, **__: chosen)  # as if the rules' estimate were far too low
    monkeypatch.setattr(Tiles, "smaller", lambda chosen: shrunk.append(chosen) or smaller(chosen))
    model = trained(FusedSequential(DenseBlock(1, 128), nn.Conv2d(160, 320, 1)))
    assert_accurate(model, randn(2, 128, 24, 24, dtype=torch.bfloat16).requires_grad_(), torch.bfloat16)
    assert shrunk


def test_a_kernel_that_cannot_fit_is_named(shared_memory):
    shared_memory(64)
    with pytest.raises(RuntimeError, match=r"conv needs \d+ bytes of shared memory, and this sm_\d+ has 64"):
        trained(FusedSequential(nn.Conv2d(32, 32, 1))).half()(randn(1, 32, 4, 4, dtype=torch.float16))


def test_tensor_memory_is_held_to_the_chips_too():
    class Cramped(Chip):
        tensor_memory = 16

    model = small_densenet(growth_rate=32, block_config=(1,)).to("meta")
    work = launches(model, (256, 3, 64, 64), BF16, False, CHIPS[100])
    convolutions = [launch for launch in work if launch.name == "conv"][-1:]
    assert compiler.compile_all(convolutions, CHIPS[100])[0].metadata.tmem_size > 16
    with pytest.raises(compiler.TooLarge, match="columns of tensor memory") as caught:
        compiler.compile_all(convolutions, Cramped(*dataclasses.astuple(CHIPS[100])))
    assert caught.value.launches == convolutions
