"""Programs that `accelerate` cannot fuse, with their own packages and at their real widths, on random weights."""

import copy
import importlib.util
import runpy
import sys
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import torchvision
from backend_helpers import Written, block_sizes, compiled, outcome
from helpers import DEVICE, assert_accurate, randn, trained
from torch import nn
from torch.utils._pytree import tree_leaves
from torchvision.models import vgg
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.feature_extraction import create_feature_extractor

import bbkernels
from bbkernels.kernels.runtime.tally import kernels_run
from bbkernels.mode import current_mode

pytestmark = pytest.mark.slow


class ThroughTheBackend(nn.Module):
    """For `assert_accurate`, which copies a model, and takes it with fusion off for stock."""

    def __init__(self, model, **options):
        super().__init__()
        self.model = model
        self.options = options

    def forward(self, x):
        call = self.model if current_mode() == "off" else compiled(self.model, **self.options)
        return torch.cat([out.flatten() for out in tree_leaves(call(x))])


def vgg_features(letter="A"):
    features = vgg.make_layers(vgg.cfgs[letter])
    for layer in features:
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    return features


@pytest.fixture(autouse=True)
def _no_downloads_and_no_classifiers(monkeypatch):
    for name, letter in (("vgg16", "D"), ("vgg19", "E")):

        def build(*_, letter=letter, **__):
            return SimpleNamespace(features=vgg_features(letter))

        monkeypatch.setattr(vgg, name, build)
        monkeypatch.setattr(torchvision.models, name, build)


def against_a_target(loss):
    return Written(lambda m, x: m.loss(x.sigmoid(), x.detach().flip(3).sigmoid()), loss=loss)


def piq_content_loss():
    piq = pytest.importorskip("piq")
    return against_a_target(piq.ContentLoss(vgg_features("D")[:14], layers=["3", "8"], weights=[1.0, 1.0]))


def basicsr_extractor():
    """BasicSR as a whole no longer imports, since torchvision dropped a module. This file of it needs none of that."""
    package = importlib.util.find_spec("basicsr") or pytest.skip("needs `pip install --no-deps basicsr`")
    folder = Path(package.origin).parent
    registry = SimpleNamespace(**runpy.run_path(str(folder / "utils" / "registry.py")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "basicsr.utils.registry", registry)
        extractor = runpy.run_path(str(folder / "archs" / "vgg_arch.py"))["VGGFeatureExtractor"]
        return extractor(["conv1_2", "conv2_2", "relu3_1"], range_norm=True)


def timm_features_only():
    timm = pytest.importorskip("timm")
    return timm.create_model("vgg11_bn", features_only=True, out_indices=(0, 1, 2))


def fx_extractor():
    return create_feature_extractor(nn.Sequential(OrderedDict(features=vgg_features())), ["features.1", "features.7"])


def layer_getter():
    return IntermediateLayerGetter(vgg_features(), {"2": "pooled", "4": "activated", "6": "convolved"})


def smp_encoder():
    smp = pytest.importorskip("segmentation_models_pytorch")
    return smp.encoders.get_encoder("vgg11_bn", depth=2)


def sliced_sequential():
    return nn.Sequential(*list(vgg_features("D"))[:16]).requires_grad_(False)


class StyleLoss(nn.Module):
    """As in PyTorch's tutorial, it keeps its loss and hands on its input."""

    def forward(self, x):
        features = x.view(x.size(0) * x.size(1), -1)
        gram = torch.mm(features, features.t()).div(x.numel())
        self.loss = F.mse_loss(gram, torch.zeros_like(gram))
        return x


def style_transfer():
    layers = []
    for layer in vgg_features("E")[:11].requires_grad_(False):
        layers.append(nn.ReLU(inplace=False) if isinstance(layer, nn.ReLU) else layer)
        if isinstance(layer, nn.Conv2d):
            layers.append(StyleLoss())

    def losses(m, x):
        m.layers(x)
        return [layer.__dict__.pop("loss") for layer in m.layers if isinstance(layer, StyleLoss)]

    return Written(losses, layers=nn.Sequential(*layers))


class Bottleneck(nn.Module):
    """As most DenseNets for CIFAR are written."""

    def __init__(self, inputs, growth):
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), nn.Conv2d(inputs, 4 * growth, 1, bias=False)
        self.bn2, self.conv2 = nn.BatchNorm2d(4 * growth), nn.Conv2d(4 * growth, growth, 3, padding=1, bias=False)

    def forward(self, x):
        out = self.conv1(F.relu(self.bn1(x)))
        out = self.conv2(F.relu(self.bn2(out)))
        return torch.cat([out, x], 1)


def handwritten_densenet():
    def forward(m, x):
        out = F.avg_pool2d(m.conv2(F.relu(m.bn1(m.dense1(m.conv1(x))))), 2)
        out = F.avg_pool2d(F.relu(m.bn2(m.dense2(out))), 4)
        return m.linear(out.view(out.size(0), -1))

    return Written(
        forward,
        conv1=nn.Conv2d(3, 24, 3, padding=1, bias=False),
        dense1=nn.Sequential(Bottleneck(24, 12), Bottleneck(36, 12)),
        bn1=nn.BatchNorm2d(48),
        conv2=nn.Conv2d(48, 24, 1, bias=False),
        dense2=nn.Sequential(Bottleneck(24, 12)),
        bn2=nn.BatchNorm2d(36),
        linear=nn.Linear(36, 10),
    )


PROGRAMS = [
    piq_content_loss,
    basicsr_extractor,
    timm_features_only,
    fx_extractor,
    layer_getter,
    smp_encoder,
    sliced_sequential,
    style_transfer,
    handwritten_densenet,
]


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize("program", PROGRAMS)
def test_the_whole_backbone_is_fused_and_accurate(program):
    model, x = trained(program()), randn(2, 3, 8, 8).requires_grad_()
    wrapped = ThroughTheBackend(model, fullgraph=program is not piq_content_loss)  # which checks its input's values
    report = bbkernels.explain(compiled(model, **wrapped.options), x)
    assert report.fused and report.share == 1, report
    with kernels_run() as kernels:
        assert_accurate(wrapped, x)
    assert kernels


def torchvision_densenet():
    return torchvision.models.DenseNet(8, (2, 1), 16).features


def timm_densenet():
    return pytest.importorskip("timm").models.DenseNet(8, (2, 1)).features


def torchvision_vgg():
    return vgg.make_layers([16, "M", 32, "M"], batch_norm=True)


def timm_vgg():
    return pytest.importorskip("timm").models.VGG([16, "M", 32, "M"], mlp_ratio=1 / 512).features


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize("features", [torchvision_densenet, timm_densenet, torchvision_vgg, timm_vgg])
def test_untouched_features_have_the_launches_that_accelerate_gives_them(features):
    model, x = trained(features()), randn(2, 3, 16, 16)
    accelerated = torch.compile(bbkernels.accelerate(copy.deepcopy(model)), backend="aot_eager", fullgraph=True)
    for training in (True, False):
        launches = []
        for call in (compiled(model), accelerated):
            with kernels_run() as kernels:
                launches.append((kernels, outcome(call.train(training), call, [x], backward=training)))
        assert launches[0][0] and launches[0][0] == launches[1][0]
        torch.testing.assert_close(launches[0][1], launches[1][1], atol=0, rtol=0)


@pytest.mark.usefixtures("without_inductor")
def test_timms_vgg_head_is_left_to_inductor():
    model = pytest.importorskip("timm").models.VGG([128, "M"], num_classes=10).eval().to(DEVICE)
    with torch.no_grad():
        report = bbkernels.explain(compiled(model), randn(1, 3, 14, 14))
    assert [row.name for row in report.rows if row.reason] == ["pre_logits.fc1", "pre_logits.fc2"]
    assert {row.advice for row in report.rows if row.reason} == {"nothing: PyTorch serves it best"}


@pytest.mark.usefixtures("without_inductor")
def test_lpips_has_our_kernels_for_the_vgg_and_inductors_for_the_distance():
    lpips = pytest.importorskip("lpips").LPIPS(net="vgg", pnet_rand=True, verbose=False).requires_grad_(False)
    model, x = against_a_target(lpips).eval(), randn(1, 3, 16, 16).requires_grad_()
    rows = bbkernels.explain(compiled(model), x).rows
    assert all(row.name.startswith("loss.net.slice" if row.kernels else "loss.lin") for row in rows)
    assert sum(row.run.count("conv") for row in rows if row.kernels) == 2 * 13
    assert_accurate(ThroughTheBackend(model), x)


def test_with_inductor_itself_under_autocast(rewritings):
    # A batch in which so many ReLUs flip that no single one decides the error, for us or for stock.
    model, x = handwritten_densenet(), randn(16, 3, 8, 8).requires_grad_()
    assert_accurate(ThroughTheBackend(model, options={"epilogue_fusion": False}), x, torch.float16)
    assert block_sizes(rewritings) == [2, 1]
