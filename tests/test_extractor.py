"""FeatureExtractor gives what the named layers give, fused, and runs nothing more."""

import pytest
import torch
from helpers import assert_close, assert_like_stock, randn, small_densenet, small_vgg, stock

import bbkernels
from bbkernels.accuracy import projection

pytestmark = pytest.mark.usefixtures("no_tf32")


def by_hooks(model, names, x):
    maps = {}
    for name in names:
        model.get_submodule(name).register_forward_hook(lambda _, __, out, name=name: maps.update({name: out.clone()}))
    stock(model, x)
    return maps


@pytest.mark.parametrize(
    ("build", "names"),
    [
        (small_vgg, ["8", "1", "2", "4"]),
        (
            small_densenet,
            ["features.relu0", "features.denseblock1", "features.transition1.conv", "features.transition1", "features"],
        ),
    ],
)
@pytest.mark.parametrize("channels_last", [False, True])
def test_maps_and_their_gradient(build, names, channels_last):
    model, x = build().eval().requires_grad_(False), randn(2, 3, 24, 20, channels_last=channels_last).requires_grad_()
    extractor = bbkernels.FeatureExtractor(model, names)
    assert bbkernels.explain(extractor, x).fused
    maps = extractor(x)
    assert_like_stock(extractor, x, lambda model, x: torch.autograd.grad(sum(map(projection, model(x).values())), x))
    expected = by_hooks(model, names, x)
    assert list(maps) == names
    assert_close(maps, expected)
    assert all(maps[name].stride() == expected[name].stride() for name in names)


def test_a_map_survives_an_in_place_layer_after_it():
    inner = torch.nn.Sequential(torch.nn.Identity(), torch.nn.ReLU(inplace=True))
    model, x = torch.nn.Sequential(small_vgg()[0], inner).requires_grad_(False), randn(1, 3, 8, 8, channels_last=True)
    assert_close(bbkernels.FeatureExtractor(model, ["0", "1"])(x), by_hooks(model, ["0", "1"], x))


def test_it_stops_after_the_last_name():
    model = small_densenet()
    bbkernels.FeatureExtractor(model, ["features.denseblock1"])(randn(2, 3, 24, 20))
    assert (model.features.norm0.num_batches_tracked, model.features.transition1.norm.num_batches_tracked) == (1, 0)


@pytest.mark.parametrize("name", ["features.conv9", "classifier", "features.denseblock1.denselayer1"])
def test_a_name_that_it_cannot_reach_is_refused(name):
    with pytest.raises(ValueError, match=r"no feature map named|cannot stop inside"):
        bbkernels.FeatureExtractor(small_densenet(), [name])
