"""A FeatureExtractor's map after a ReLU is one more output of an op, whose backward pass adds in its gradient."""

import copy
import pickle

import pytest
import torch
from helpers import assert_close, assert_like_stock, randn, small_densenet, stock, trained
from torch import nn
from torch.utils.checkpoint import checkpoint

import bbkernels
from bbkernels.accuracy import projection
from bbkernels.kernels.recorder import Recorder
from bbkernels.kernels.runtime.tally import kernels_run

pytestmark = pytest.mark.usefixtures("no_tf32")


def vgg(batch_norm=False):
    return trained(bbkernels.make_layers([16, 16, "M", 16, 16], batch_norm))


def at_every_relu(model):
    names = [name for name, layer in model.named_modules() if type(layer) is nn.ReLU and "denselayer" not in name]
    return bbkernels.FeatureExtractor(model, names)


def image(channels_last=True):
    """Its odd sizes leave a margin that a pool does not cover."""
    return randn(2, 3, 7, 9, channels_last=channels_last)


def loss_of(maps, names=None):
    return sum(projection(maps[name]) for name in names or maps)


def step(extractor, x, names=None, **options):
    """The maps, their strides, and every gradient of a loss on some of them."""
    x = x.detach().requires_grad_()
    maps = extractor(x)
    leaves = [x, *(weight for weight in extractor.parameters() if weight.requires_grad)]
    gradients = torch.autograd.grad(loss_of(maps, names), leaves, allow_unused=True, **options)
    return maps, [map.stride() for map in maps.values()], gradients


def test_a_maps_gradient_is_added_and_masked_in_the_pass_that_unpools():
    model, x = vgg().requires_grad_(False), image().requires_grad_()
    tallies = []
    for names in (["8"], ["1", "3", "6", "8"]):
        maps = bbkernels.FeatureExtractor(model, names)(x)
        with kernels_run() as ran:
            loss_of(maps).backward()
        tallies.append(ran)
    assert tallies[0] == tallies[1]
    assert maps["1"].grad_fn is maps["3"].grad_fn.next_functions[0][0]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("norm", [None, "train", "eval"])
def test_maps_and_gradients(norm, channels_last):
    assert_like_stock(at_every_relu(vgg(bool(norm)).train(norm == "train")), image(channels_last), step)


@pytest.mark.parametrize("training", [False, True])
def test_maps_of_a_stem_and_a_transition(training):
    extractor = at_every_relu(small_densenet(block_config=(1, 1)).train(training))
    extractor.names.append("features.transition1")
    assert_like_stock(extractor, randn(2, 3, 20, 24), step)
    x = randn(2, 3, 20, 24)  # the stem's own path is for an image that needs no gradient
    assert_like_stock(extractor, x, lambda m, x: torch.autograd.grad(loss_of(m(x)), m.model.features.conv0.weight))


@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("used", [[0], [1], [2], [3], [0, 2]], ids=str)
def test_unused_maps_send_back_nothing(used, batch_norm):
    extractor = at_every_relu(vgg(batch_norm))
    assert_like_stock(extractor, image(), lambda model, x: step(model, x, [extractor.names[i] for i in used]))


def test_a_map_before_the_first_trained_weight_requires_no_gradient():
    extractor = at_every_relu(vgg())
    extractor.model[0].requires_grad_(False)

    def train(extractor, x):
        maps = extractor(x)
        loss_of(maps).backward()
        return [map.requires_grad for map in maps.values()], [weight.grad for weight in extractor.parameters()]

    assert_like_stock(extractor, image(), train)


@pytest.mark.parametrize("changed", ["1", "3", "6", "8"])
def test_a_map_that_the_backward_pass_needs_must_not_change(changed):
    maps = at_every_relu(vgg())(image())
    maps[changed].mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        loss_of(maps).backward()


@pytest.mark.parametrize(("used", "changed"), [("1", "3"), ("6", "8")])
def test_a_map_after_the_last_used_one_may_change(used, changed):
    def change(extractor, x):
        maps = extractor(x.requires_grad_())
        maps[changed].mul_(2)
        return torch.autograd.grad(projection(maps[used]), x)

    assert_like_stock(at_every_relu(vgg()), image(), change)


def test_checkpointing():
    def checkpointed(extractor, x):
        return torch.autograd.grad(loss_of(checkpoint(extractor, x.requires_grad_(), use_reentrant=False)), x)

    assert_like_stock(at_every_relu(vgg()), image(), checkpointed)


@pytest.mark.parametrize("hooked", [1, 2, 4, 5])
def test_a_hook_in_the_middle(hooked):
    extractor = at_every_relu(vgg())
    extractor.model[hooked].register_forward_hook(lambda _, __, out: out * 2)
    with bbkernels.fusion("auto"), kernels_run() as ran:
        assert_like_stock(extractor, image(), step)
    assert ran


def test_a_hook_that_changes_a_later_layer():
    extractor = at_every_relu(vgg())
    extractor.model[0].register_forward_hook(lambda *_: setattr(extractor.model[5], "bias", None))
    with bbkernels.fusion("auto"):
        assert_close(extractor(image().fill_(1)), stock(extractor, image().fill_(1)))


def test_a_chain_that_falls_back_still_gives_its_maps():
    with bbkernels.fusion("auto"):
        assert_like_stock(at_every_relu(vgg()).double(), image().double(), step)


def test_maps_at_the_ends_of_nested_sequences():
    layers = vgg()
    model = nn.Sequential(nn.Sequential(*layers[:4]), nn.Sequential(*layers[4:]))
    for names in (["0", "1"], ["0.3", "0", "1.2", "1"]):
        assert_like_stock(bbkernels.FeatureExtractor(model, names), image(), step)


def test_a_subclass_wraps_every_map():
    class Tagged(torch.Tensor):
        pass

    extractor, x = at_every_relu(vgg()), image(channels_last=False)
    maps = extractor(x.as_subclass(Tagged))
    assert all(type(map) is Tagged for map in maps.values())
    assert_close({name: map.as_subclass(torch.Tensor) for name, map in maps.items()}, stock(extractor, x))


@pytest.mark.parametrize("names", [None, ["1"], ["1", "6"]])
def test_a_gradient_of_a_gradient(names):
    def penalty(extractor, x):
        maps = {name: map.square() for name, map in extractor(x.requires_grad_()).items()}
        (slope,) = torch.autograd.grad(loss_of(maps, names), x, create_graph=True)
        return slope, torch.autograd.grad(slope.square().mean(), list(extractor.parameters()), allow_unused=True)

    assert_like_stock(at_every_relu(vgg()), image(), penalty)


@pytest.mark.parametrize(("backend", "names"), [("aot_eager", None), ("eager", ["2", "9"])])
def test_compiled(backend, names):
    extractor, x = at_every_relu(vgg(batch_norm=True)), image(channels_last=False)
    twin = copy.deepcopy(extractor)
    torch.compiler.reset()
    with kernels_run() as ran:
        got = step(torch.compile(extractor, fullgraph=True, backend=backend), x, names)
    assert ran
    assert_close((got, list(extractor.buffers())), (stock(step, twin, x, names), list(twin.buffers())))


@pytest.mark.parametrize("batch_norm", [False, True])
def test_inference_a_few_images_at_a_time(batch_norm, monkeypatch, fresh_programs):
    monkeypatch.setattr(Recorder, "images_at_a_time", lambda *_: 2)
    after_a_pool = nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 1), nn.ReLU()
    extractor = at_every_relu(trained(nn.Sequential(*vgg(batch_norm), nn.MaxPool2d(2), *after_a_pool)).eval())
    with torch.no_grad():
        assert_like_stock(extractor, randn(3, 3, 7, 9), lambda model, x: model(x))


def test_a_used_extractor_is_pickled_and_explained():
    extractor, x = at_every_relu(vgg()), image()
    maps = extractor(x)
    assert_close(pickle.loads(pickle.dumps(extractor))(x), maps)
    assert bbkernels.explain(extractor, x).fused


@pytest.mark.compiled
@pytest.mark.usefixtures("cache_folder")
def test_tuning():
    extractor = at_every_relu(vgg()[:5].requires_grad_(False).append(nn.Conv2d(16, 16, 1)).append(nn.ReLU())).half()
    x = image().half().requires_grad_()
    report = bbkernels.tune(trained(extractor), x, seconds=30, progress=False)
    assert not [reason for reason in report.skipped if "differs" in str(reason)]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("way", ["grad", "hook", "retain_grad"])
def test_an_earlier_maps_gradient_is_refused_rather_than_incomplete(on_reference, way, channels_last):
    features = trained(bbkernels.make_layers([8, "M", 8]))
    x = randn(1, 3, 8, 8, channels_last=channels_last).requires_grad_()
    maps = bbkernels.FeatureExtractor(features, ["1", "4"])(x)
    own, later = maps["1"].square().sum(), maps["4"].sum()
    assert torch.equal(torch.autograd.grad(own, maps["1"], retain_graph=True)[0], 2 * maps["1"])
    assert torch.autograd.grad(later, maps["4"], retain_graph=True)[0].eq(1).all()
    if way == "hook":
        maps.pop("1").register_hook(lambda _: None)
    elif way == "retain_grad":
        maps["1"].retain_grad()
    with pytest.raises(RuntimeError, match="with respect to 1"):
        torch.autograd.grad(own + later, maps["1"]) if way == "grad" else (own + later).backward()
