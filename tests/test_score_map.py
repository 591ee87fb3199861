"""The VGG paper's dense evaluation, and its configuration A-LRN."""

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, assert_close, assert_like_stock, randn, trained
from torch import nn

import bbkernels

pytestmark = pytest.mark.usefixtures("no_tf32")


def narrow_vgg(cfg=("M", "M", "M", 8, "M", 8, "M")):
    with torch.device("meta"):
        model = bbkernels.VGG(nn.Sequential(), init_weights=False)
    model.features = bbkernels.make_layers(cfg)
    model.classifier = nn.Sequential(nn.Linear(8 * 49, 16), nn.ReLU(True), nn.Dropout(), nn.Linear(16, 5))
    return trained(model).eval()


def test_at_224_it_is_the_models_output():
    model, x = narrow_vgg(), randn(1, 3, 224, 224)
    assert torch.equal(model.score_map(x), model(x)[:, :, None, None])


@pytest.mark.parametrize("channels_last", [False, True])
def test_it_is_the_papers_convolutions_with_their_gradients(channels_last):
    model, x = narrow_vgg(), randn(2, 3, 257, 319, channels_last=channels_last)
    first, last = model.classifier[0], model.classifier[3]

    def convolved(x):
        hidden = F.conv2d(model.features(x), first.weight.view(16, 8, 7, 7), first.bias).relu()
        return F.conv2d(hidden, last.weight[:, :, None, None], last.bias)

    with bbkernels.fusion("off"):  # the interpreter is slow on images of this size
        ours, theirs = model.score_map(x), convolved(x)
        assert model.score_map(x[:0]).shape == (0, 5, 2, 3)
    assert ours.shape == (2, 5, 2, 3)
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(out.square().sum(), list(model.parameters())) for out in (ours, theirs)))


def test_another_head_and_its_hooks_are_obeyed():
    model, x = narrow_vgg(), randn(1, 3, 224, 224)
    model.avgpool, model.classifier = nn.AdaptiveAvgPool2d(1), nn.Linear(8, 3).to(DEVICE)
    model.classifier.register_forward_hook(lambda _, inputs, out: out + 1)
    with bbkernels.fusion("off"):
        assert_close(model.score_map(x).flatten(1), model(x))


@pytest.mark.parametrize(
    ("shape", "classifier", "cause"),
    [
        ((1, 3, 223, 300), None, "223x300.*at least 224x224"),
        ((3, 224, 224), None, "batch, channels"),
        ((1, 3, 224, 224), nn.Linear(100, 5), "takes 100 features.*8 channels of 7x7"),
        ((1, 3, 224, 224), nn.Conv2d(8, 5, 7), "begins with a Conv2d"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(shape, classifier, cause):
    model = narrow_vgg()
    model.classifier = classifier or model.classifier
    model.features.register_forward_pre_hook(lambda *_: pytest.fail("the features ran"))
    with pytest.raises(ValueError, match=cause):
        model.score_map(randn(*shape))


def test_another_stride_or_kind_of_result_is_refused():
    model, x = narrow_vgg(), randn(1, 3, 224, 224)
    model.classifier.append(nn.Flatten(0))
    with bbkernels.fusion("off"):
        with pytest.raises(ValueError, match="one row of scores"):
            model.score_map(x)
        with pytest.raises(ValueError, match="32 times smaller"):
            narrow_vgg([8, "M"]).score_map(x)


def test_a_lrn_is_a_with_krizhevskys_normalization_after_the_first_relu():
    with torch.device("meta"):
        layers, plain = list(bbkernels.make_layers("A-LRN")), list(bbkernels.make_layers("A"))
    norm = layers.pop(2)
    assert repr(layers) == repr(plain)
    x = 100 * torch.rand(2, 9, 3, 3)
    sums = torch.stack([x[:, max(0, i - 2) : i + 3].square().sum(1) for i in range(9)], 1)
    assert_close(norm(x), x / (2 + 1e-4 * sums) ** 0.75)


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_layers_around_an_lrn_are_fused(channels_last):
    model = trained(bbkernels.make_layers([8, "LRN", "M", 8, "M"]))
    x = randn(2, 3, 8, 8, channels_last=channels_last)
    assert bbkernels.explain(model, x).fused
    assert_like_stock(model, x)
