"""What keeps a kernel from compiling or loading is a fallback, with a reason and on a GPU a warning."""

import subprocess
import sys
import warnings

import pytest
import torch
from helpers import DEVICE, assert_close, assert_like_stock, conv_relu, results, small_image, stock

import bbkernels
from bbkernels import mode
from bbkernels.kernels import backend
from bbkernels.kernels.backend import Precision
from bbkernels.kernels.runtime import extension, plan
from bbkernels.kernels.runtime.gpu import gpu_of
from bbkernels.nn import dispatch

pytestmark = pytest.mark.usefixtures("fresh_programs")


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Returns the warnings."""
    mode.warn_once.cache_clear()
    for module in (dispatch, backend):
        monkeypatch.setattr(module, "is_gpu", lambda _: True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", bbkernels.FusionWarning)
        yield caught


@pytest.fixture
def without(monkeypatch):
    """Makes the launchers that hold a kernel fail to build. Returns the attempts."""
    attempts, launcher_for = [], plan.launcher_for

    def spoil(kernel):
        def build(launches, *rest):
            if any(launch.name == kernel for launch in launches):
                attempts.append(kernel)
                raise RuntimeError("Failed to find C compiler")
            return launcher_for(launches, *rest)

        monkeypatch.setattr(plan, "launcher_for", build)
        return attempts

    return spoil


@pytest.mark.parametrize("kernel", ["fold_batch", "update_running", "finish"])  # forward, statistics, backward
def test_a_kernel_that_does_not_build(kernel, without, as_on_a_gpu, no_tf32):
    attempts, model, x = without(kernel), conv_relu(norm=True), small_image()
    with bbkernels.fusion("auto"):
        for _ in range(2):
            assert_like_stock(model, x)
    assert len(attempts) == 1
    assert ["Failed to find C compiler" in str(warning.message) for warning in as_on_a_gpu] == [True]
    with pytest.raises(bbkernels.FusionError, match="Failed to find C compiler"):
        results(model, x)
    assert "Failed to find C compiler" in str(bbkernels.explain(model, x.requires_grad_()))


def test_the_same_under_compile(without, no_tf32):
    torch.compiler.reset()
    without("conv")
    model, x = conv_relu(), small_image()
    with bbkernels.fusion("auto"):
        assert_close(results(torch.compile(model, backend="aot_eager", fullgraph=True), x), stock(results, model, x))


def test_an_error_while_a_kernel_runs_is_never_swallowed(monkeypatch):
    def launch(tensors):
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(plan, "launcher_for", lambda *_: launch)
    with bbkernels.fusion("auto"), pytest.raises(RuntimeError, match="illegal memory access"):
        conv_relu()(small_image())


def test_an_extension_that_cannot_be_imported(monkeypatch):
    def load():
        raise ImportError("version GLIBCXX_3.4.32 not found")

    monkeypatch.delenv("BBKERNELS_NATIVE", raising=False)
    monkeypatch.setattr(extension, "load", load)
    assert "GLIBCXX" in extension.why_unavailable.__wrapped__()


@pytest.mark.simulator
@pytest.mark.core
def test_the_extension_declines_a_driver_before_550():
    gpu = gpu_of(DEVICE)
    gpu.machine.set_driver_version(12020)
    assert "driver 550 or later, and this one is for CUDA 12.2" in gpu.extension.driver_problem()
    gpu.machine.set_driver_version(12040)
    assert not gpu.extension.driver_problem()


@pytest.mark.compiled
@pytest.mark.core
def test_a_chip_that_triton_does_not_know(monkeypatch, no_tf32):
    monkeypatch.setattr(dispatch, "chip_of", lambda _: backend.Chip(119, 8, 101376))
    with pytest.raises(bbkernels.FusionError, match="does not know sm_119"):
        conv_relu()(small_image())
    with bbkernels.fusion("auto"):
        assert_like_stock(conv_relu(), small_image())


def test_a_private_name_that_pytorch_has_dropped():
    program = """
import torch
del torch._C._dynamo.guards.TensorGuards, torch._C._len_torch_dispatch_stack
import bbkernels
model, x = bbkernels.DenseNet(4, (1,), 8, memory_efficient=True), torch.randn(2, 3, 8, 8)
with bbkernels.fusion("auto"):
    bbkernels.accelerate(model)(x).sum().backward()
with bbkernels.fusion("strict"):
    model(x)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "line 9" in done.stderr and "FusionError" in done.stderr and "TensorGuards" in done.stderr, done.stderr


@pytest.mark.parametrize("compiled", [False, True])
def test_a_fallback_on_a_gpu_warns_once_for_each_reason(as_on_a_gpu, compiled):
    torch.compiler.reset()
    model, x = conv_relu(), small_image()
    model[1].register_forward_hook(lambda *_: None)
    with bbkernels.fusion("auto"):
        bbkernels.explain(model, x)
        stock(model, x)
        assert not as_on_a_gpu
        call = torch.compile(model, backend="eager", fullgraph=True) if compiled else model
        call(x), call(x), model(x)
        model[0].dilation = [2, 2]
        model(x)
    assert [str(warning.message).split(": ")[1].split(".")[0] for warning in as_on_a_gpu] == [
        "1 has a hook",
        "0 has dilation='a mutable value'",
    ]


def test_but_not_on_a_cpu(monkeypatch):
    monkeypatch.setattr(dispatch, "is_gpu", lambda _: False)
    with bbkernels.fusion("auto"), warnings.catch_warnings():
        warnings.simplefilter("error", bbkernels.FusionWarning)
        assert conv_relu().double()(small_image().double()).dtype == torch.float64


def test_tf32_only_where_stock_uses_it(monkeypatch):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    with torch.backends.cudnn.flags(enabled=False, allow_tf32=True):
        assert not Precision.of(small_image()).tf32
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assert Precision.of(small_image()).tf32
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
        assert not Precision.of(small_image()).tf32


def test_the_backward_pass_obeys_the_tf32_setting_of_its_own_moment(monkeypatch):
    allowed, prepare = [], backend.Backend.prepare
    monkeypatch.setattr(backend.Backend, "prepare", lambda *on: allowed.append(on[0].precision.tf32) or prepare(*on))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        loss = conv_relu()(small_image()).sum()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        loss.backward()
    assert allowed == [True, False]
