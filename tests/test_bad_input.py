"""What stock refuses we refuse, with the same exception, and nothing changes."""

import copy

import pytest
import torch
from helpers import DEVICE, conv_relu, randn, small_densenet, small_vgg, stock, trained

import bbkernels
from bbkernels.kernels.runtime.recording import Layout
from bbkernels.nn import DenseBlock

CASES = {
    "channels of the image": (small_densenet, lambda: randn(2, 4, 32, 32), "3 channels, but got 4"),
    "channels of a block": (
        lambda: trained(DenseBlock(2, 8)),
        lambda: randn(2, 9, 4, 4),
        "8 channels got an input with 9",
    ),
    "dtype": (small_densenet, lambda: randn(2, 3, 32, 32, dtype=torch.float16), "should be the same"),
    "dtype of a norm": (lambda: trained(DenseBlock(1, 8)).half(), lambda: randn(2, 8, 4, 4), "float16 got an input in"),
    "integers": (small_densenet, lambda: randn(2, 3, 32, 32).to(torch.uint8), "uint8"),
    "too small": (small_densenet, lambda: randn(2, 3, 4, 4), "too small"),
    "too small for vgg": (lambda: small_vgg(batch_norm=True), lambda: randn(2, 3, 3, 8), "too small"),
    "eps of zero": (lambda: conv_relu(eps=0.0), lambda: randn(2, 3, 8, 8), "eps must be positive"),
    "no pixels": (small_densenet, lambda: randn(2, 3, 0, 32), "pixels"),
    "one value per channel": (small_densenet, lambda: randn(1, 3, 8, 8), "more than 1 value per channel"),
}


def assert_unchanged(model, before):
    assert all(map(torch.equal, model.state_dict().values(), before.state_dict().values()))


@pytest.mark.parametrize("case", CASES)
def test_refused_like_stock_and_before_anything_changes(case):
    build, make_input, cause = CASES[case]
    model, x = build(), make_input()
    before = copy.deepcopy(model)
    with pytest.raises((RuntimeError, ValueError)) as theirs:
        stock(copy.deepcopy(model), x)
    with pytest.raises(ValueError if theirs.type is ValueError else RuntimeError, match=cause):
        model(x)
    assert_unchanged(model, before)


def test_a_weight_on_another_device():
    model = small_densenet()
    model.features.norm5.to("cpu" if DEVICE.type == "cuda" else "meta")
    with pytest.raises(RuntimeError, match="a weight is on"):
        model(randn(2, 3, 32, 32))


@pytest.mark.parametrize("name", ["running_var", "weight"])
def test_a_vector_of_the_wrong_size_never_reaches_a_kernel(name):
    model, x = small_densenet(), randn(2, 3, 32, 32)
    model(x)
    getattr(model.features.norm5, name).data = randn(3)
    with pytest.raises(RuntimeError, match="3 channels"):
        model(x)


def test_three_dimensions_are_left_to_pytorch():
    with bbkernels.fusion("auto"):
        assert small_vgg()(randn(3, 8, 8)).shape == (32, 2, 2)
        with pytest.raises(ValueError, match="4D"):
            small_densenet()(randn(3, 32, 32))


def test_running_out_of_memory_midway_changes_nothing(monkeypatch):
    model, x = small_densenet(), randn(2, 3, 32, 32)
    before, empty = copy.deepcopy(model), Layout.empty

    def fails_in_the_last_block(layout, device):
        if device != "meta" and layout.shape[2:] == (1, 1):
            raise torch.OutOfMemoryError
        return empty(layout, device)

    with monkeypatch.context() as patch:
        patch.setattr(Layout, "empty", fails_in_the_last_block)
        with pytest.raises(torch.OutOfMemoryError):
            model(x)
    assert_unchanged(model, before)
    assert torch.equal(model(x), before(x))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: bbkernels.DenseNet(stem="mnist"), "stem"),
        (lambda: bbkernels.DenseNet(compression=0), "compression"),
        (lambda: bbkernels.DenseNet(growth_rate=0), "growth_rate"),
        (lambda: bbkernels.DenseNet(drop_rate=2), "drop_rate"),
        (lambda: bbkernels.make_layers("F"), "one of A"),
        (lambda: bbkernels.make_layers([64, "P"]), "'P'"),
        (lambda: bbkernels.fusion("fast").__enter__(), "auto, strict, off"),
    ],
)
def test_a_bad_argument_is_named(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()
