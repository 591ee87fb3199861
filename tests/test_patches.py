"""Code that changes what a layer computes is obeyed, wherever and whenever it is put."""

import copy
import functools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import torchvision
from helpers import DEVICE, assert_close, assert_like_stock, conv_relu, randn, results, small_image, stock, trained
from torch import nn
from torchvision import tv_tensors
from torchvision.models import densenet

import bbkernels
from bbkernels.nn import dense

pytestmark = pytest.mark.usefixtures("no_tf32")


def tiny_densenet(package=bbkernels):
    return trained(package.DenseNet(4, (1, 1), 8, 1, num_classes=3)).eval()


def halved(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        return function(*arguments, **keywords) / 2

    return wrapper


PATCHED = [
    (nn.Conv2d, "forward"), (nn.Conv2d, "_conv_forward"), (nn.BatchNorm2d, "forward"), (nn.ReLU, "forward"),
    (nn.modules.batchnorm._BatchNorm, "forward"), (nn.MaxPool2d, "forward"), (nn.AvgPool2d, "__call__"),
    (nn.Sequential, "forward"), (dense.DenseLayer, "forward"), (dense.DenseLayer, "second_conv"),
    (F, "conv2d"), (F, "batch_norm"), (F, "relu"), (F, "max_pool2d"), (F, "avg_pool2d"), (F, "adaptive_avg_pool2d"),
    (torch, "relu_"), (torch, "batch_norm"), (torch, "max_pool2d"), (torch, "cat"),
]  # fmt: skip


@pytest.mark.parametrize(("owner", "name"), PATCHED, ids=lambda value: getattr(value, "__name__", value))
def test_a_patch_is_obeyed_from_the_next_call_until_it_is_undone(owner, name, monkeypatch):
    model, x = tiny_densenet().requires_grad_(False), randn(1, 3, 8, 8)
    before = model(x)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, halved(getattr(owner, name)))
        with pytest.raises(bbkernels.FusionError, match="has been replaced"):
            model(x)
        with bbkernels.fusion("auto"):
            assert_close(model(x), stock(model, x))
        assert not torch.allclose(stock(model, x), before, atol=1e-3)
    assert torch.equal(model(x), before)


@pytest.mark.parametrize(("owner", "name", "other"), [(F, "relu", F.silu), (nn.ReLU, "forward", nn.Tanh.forward)])
def test_another_of_pytorchs_own_functions_is_a_patch_too(owner, name, other, monkeypatch):
    monkeypatch.setattr(owner, name, other)
    with bbkernels.fusion("auto"):
        assert_like_stock(conv_relu(), small_image())


def test_a_patch_before_our_import():
    program = """
import torch
relu = torch.relu
torch.relu = lambda x: 2 * relu(x)
import bbkernels
model = bbkernels.nn.FusedSequential(torch.nn.Conv2d(3, 8, 1), torch.nn.ReLU())
print(bbkernels.explain(model, torch.randn(1, 3, 4, 4)).rows[0].reason)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "torch.relu has been replaced\n"


@pytest.mark.parametrize(
    ("owner", "name"), [(densenet._DenseLayer, "bn_function"), (densenet._DenseBlock, "forward"), (nn.ReLU, "forward")]
)
def test_accelerate_keeps_a_patch_of_another_packages_class(owner, name, monkeypatch):
    monkeypatch.setattr(owner, name, halved(getattr(owner, name)))
    model, x = tiny_densenet(torchvision.models), randn(1, 3, 8, 8)
    expected = model(x)
    ours = tiny_densenet()
    ours.load_state_dict(model.state_dict())
    with bbkernels.fusion("auto"):
        assert_close(bbkernels.accelerate(model)(x), expected)
        if owner is nn.ReLU:  # which does not reach torchvision's last ReLU, a function
            assert_close(ours(x), expected)


@pytest.mark.parametrize("name", ["forward", "__call__"])
@pytest.mark.parametrize("owner", [densenet._DenseBlock, densenet._Transition])
def test_a_patch_after_accelerate_reaches_the_model(owner, name, monkeypatch):
    twin, x = tiny_densenet(torchvision.models), randn(1, 3, 8, 8)
    model = bbkernels.accelerate(copy.deepcopy(twin))
    before = model(x)
    with monkeypatch.context() as patch, bbkernels.fusion("auto"):
        patch.setattr(owner, name, halved(getattr(owner, name)))
        assert_close(model(x), twin(x))
        assert not torch.allclose(model(x), before, atol=1e-3)
    assert torch.equal(model(x), before)


@pytest.mark.parametrize("nested", [False, True])
def test_a_patch_of_a_subclass_is_named_and_obeyed_until_it_is_undone(nested):
    class Unit(nn.Sequential):
        pass

    unit, x = Unit(*conv_relu()), small_image()
    model = bbkernels.accelerate(nn.Sequential(unit) if nested else unit)
    extractor = bbkernels.FeatureExtractor(model, ["0.1" if nested else "1"])
    before, forward = model(x), Unit.forward
    Unit.forward = halved(forward)
    with pytest.raises(bbkernels.FusionError, match=r"Unit\.forward has been replaced"):
        model(x)
    with pytest.raises(ValueError, match="forward has been replaced"):
        extractor(x)
    with bbkernels.fusion("auto"):
        assert_close(model(x), before / 2)
        assert "Unit.forward has been replaced" in str(bbkernels.explain(model, x))
    Unit.forward = forward
    assert bbkernels.explain(model, x).fused


def test_guided_backpropagation(monkeypatch):
    def guided(_, x):
        out = x.relu()
        out.register_hook(torch.relu)
        return out

    model, x = tiny_densenet(), randn(1, 3, 8, 8)
    plain = results(model, x)[1][0]
    monkeypatch.setattr(nn.ReLU, "forward", guided)
    with bbkernels.fusion("auto"):
        assert_like_stock(model, x)
        assert not torch.allclose(results(model, x)[1][0], plain)


def test_a_method_replaced_on_the_instance():
    model, x = conv_relu(), small_image()
    model(x)
    model[0]._conv_forward = lambda x, weight, bias: F.conv2d(F.pad(x, (1, 1, 1, 1), "circular"), weight, bias)
    with bbkernels.fusion("auto"):
        assert_close(model(x), stock(model, x))


def binarized(function, args, kwargs):
    return function(args[0], args[1].sign(), *args[2:]) if function is torch.conv2d else function(*args, **kwargs or {})


class Binarize(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return binarized(function, args, kwargs)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_torch_function_mode_sees_the_convolution(compiled):
    torch.compiler.reset()
    model, x = conv_relu(), small_image()
    call = torch.compile(model, backend="eager") if compiled else model
    before = call(x)
    with Binarize(), bbkernels.fusion("auto"):
        ours, expected = call(x), stock(model, x)
    assert_close(ours, expected)
    assert not torch.allclose(ours, before)


def test_so_does_a_subclass_with_its_own_torch_function():
    class Binary(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                return binarized(function, args, kwargs)

    model, x = conv_relu(), small_image()
    with bbkernels.fusion("auto"):
        assert_close(model(x.as_subclass(Binary)), F.conv2d(x, model[0].weight.sign(), model[0].bias, padding=1).relu())


def test_a_default_device_stays_fused():
    torch.compiler.reset()
    model, x = conv_relu(norm=True), small_image()
    image = tv_tensors.Image(x)
    tagged = x.as_subclass(type("Tagged", (torch.Tensor,), {}))
    with DEVICE:
        expected = stock(model, x)
        for out in (model(x), model(image), model(tagged), torch.compile(model, backend="eager", fullgraph=True)(x)):
            assert_close(out.as_subclass(torch.Tensor), expected)
        assert type(model(tagged)) is type(tagged)


def test_an_extractor_does_not_open_a_container_whose_forward_was_replaced():
    model = tiny_densenet()
    extractor = bbkernels.FeatureExtractor(model, ["features.pool0"])
    model.forward = lambda x: model.features(x / 255)
    with pytest.raises(ValueError, match="forward has been replaced"):
        extractor(small_image())
