"""Real programs through `accelerate`: each obeys the accuracy rule, and their shares make a table in the docs."""

import re

import pytest
import torch
import torchvision
from helpers import DEVICE, ROOT, assert_accurate, assert_close, randn, stock, trained
from torch import nn

import bbkernels
from bbkernels.cli.bench import saved_bytes
from benchmarks.networks import adain_decoder, adain_encoder, ssd_backbone

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def package(name):
    return __import__(name)


def timm_model(name, **options):
    return package("timm").create_model(name, **options)


def monai_densenet(spatial_dims, **options):
    return package("monai").networks.nets.DenseNet(spatial_dims, 1, 2, **options)


def unet(encoder):
    return package("segmentation_models_pytorch").Unet(encoder, encoder_weights=None)


def lpips_backbone(net):
    return package("lpips").LPIPS(net=net, pnet_rand=True, verbose=False).net


def frozen(model):
    return package("timm").layers.freeze_batch_norm_2d(model)


IMAGE = (3, 224, 224)
#: How to build each, and one input's shape.
PROGRAMS = {
    "torchvision's DenseNet-121": (torchvision.models.densenet121, IMAGE),
    "the same with FrozenBatchNorm2d": (lambda: frozen(torchvision.models.densenet121()), IMAGE),
    "the same with SyncBatchNorm": (
        lambda: nn.SyncBatchNorm.convert_sync_batchnorm(torchvision.models.densenet121()),
        IMAGE,
    ),
    "torchvision's VGG-16": (torchvision.models.vgg16, IMAGE),
    "SSD300's backbone": (ssd_backbone, (3, 300, 300)),
    "timm's DenseNet-121": (lambda: timm_model("densenet121"), IMAGE),
    "timm's VGG-16": (lambda: timm_model("vgg16"), IMAGE),
    "MONAI's DenseNet121 in 1-D": (lambda: monai_densenet(1), (1, 4096)),
    "MONAI's DenseNet121 in 2-D": (lambda: monai_densenet(2), (1, 224, 224)),
    "MONAI's DenseNet121 in 3-D": (lambda: monai_densenet(3), (1, 96, 96, 96)),
    "torchxrayvision's DenseNet": (lambda: package("torchxrayvision").models.DenseNet(), (1, 224, 224)),
    "LPIPS's VGG": (lambda: lpips_backbone("vgg"), IMAGE),
    "LPIPS's AlexNet": (lambda: lpips_backbone("alex"), IMAGE),
    "AdaIN's encoder": (adain_encoder, IMAGE),
    "AdaIN's decoder": (adain_decoder, (512, 28, 28)),
    "segmentation-models-pytorch's U-Net on DenseNet-121": (lambda: unet("densenet121"), IMAGE),
    "segmentation-models-pytorch's U-Net on VGG-16": (lambda: unet("vgg16"), IMAGE),
}


def test_the_table_of_shares_in_the_docs_is_current(on_reference):
    lines = ["| program | input | fused |", "| --- | --- | --: |"]
    for name, (build, shape) in PROGRAMS.items():
        with torch.no_grad():
            report = bbkernels.explain(bbkernels.accelerate(build().to(DEVICE).eval()), randn(1, *shape))
        share = "100%" if report.fused else f"{min(report.share, 0.999):.1%}"
        lines.append(f"| {name} | {'x'.join(map(str, shape[1:]))} | {share} |")
    table = "\n".join(lines)
    written = re.search(r"\| program \|.*?(?=\n\n)", (ROOT / "docs" / "compatibility.md").read_text(), re.DOTALL)
    assert written and written[0] == table, f"docs/compatibility.md should have this table:\n{table}"


class Flattened(nn.Module):
    """All of a model's outputs as one."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return torch.cat([out.flatten() for out in torch.utils._pytree.tree_leaves(self.model(x))])


SMALL = {"init_features": 64, "block_config": (2, 2)}


def small_timm_densenet():
    return package("timm").models.DenseNet(8, (2, 2), num_classes=5)


JUDGED = {
    "monai 3-D": (lambda: monai_densenet(3, **SMALL), (2, 1, 20, 17, 24)),
    "monai 1-D": (lambda: monai_densenet(1, **SMALL), (3, 1, 203)),
    "timm frozen": (lambda: frozen(trained(small_timm_densenet())), (2, 3, 32, 32)),
    "timm synchronized": (lambda: package("timm").layers.convert_sync_batchnorm(small_timm_densenet()), (2, 3, 32, 32)),
    "ssd": (ssd_backbone, (1, 3, 268, 268)),
    "alexnet": (lambda: lpips_backbone("alex"), (1, 3, 67, 71)),
    "adain encoder": (adain_encoder, (1, 3, 19, 22)),
    "adain decoder": (adain_decoder, (1, 512, 3, 4)),
}


@pytest.mark.programs
@pytest.mark.parametrize("name", JUDGED)
def test_accuracy(name):
    build, shape = JUDGED[name]
    model, x = Flattened(bbkernels.accelerate(trained(build()))), randn(*shape).requires_grad_()
    with torch.autocast(DEVICE.type, torch.float16), torch.no_grad():
        assert bbkernels.explain(model, x).fused
    assert_accurate(model, x, torch.float16)


def test_monais_3d_densenet_saves_under_60_mib_an_image(on_reference):
    model = bbkernels.accelerate(monai_densenet(3)).to(DEVICE).half()
    assert saved_bytes(model, randn(1, 1, 96, 96, 96).half(), "strict") <= 60 * 2**20


def test_monais_3d_dropout_drops_whole_channels():
    model = bbkernels.accelerate(monai_densenet(3, init_features=8, growth_rate=8, block_config=(2,), dropout_prob=0.3))
    dropped = model.to(DEVICE).features[:5](randn(2, 1, 8, 12, 8))[:, 8:].flatten(2) == 0
    assert dropped.any() and torch.equal(dropped.any(2), dropped.all(2))


@pytest.mark.parametrize("kind", ["densenet", "vgg"])
def test_the_extractor_takes_timms_models_whole(no_tf32, kind):
    if kind == "vgg":
        model, names = package("timm").models.VGG([8, "M", 16, "M"], 5), ["features.1", "features.4"]
    else:
        model, names = small_timm_densenet(), ["features.norm0", "features.denseblock1", "features.norm5"]
    model, x, seen = trained(model).eval(), randn(1, 3, 32, 32), {}
    extractor = bbkernels.FeatureExtractor(model, names)
    assert bbkernels.explain(extractor, x).fused
    maps = extractor(x)
    for name in names:
        model.get_submodule(name).register_forward_hook(lambda *call, name=name: seen.update({name: call[2].clone()}))
    stock(model, x)
    assert_close(maps, seen)
    model.forward_features = lambda x: x
    with pytest.raises(ValueError, match="has been replaced"):
        bbkernels.FeatureExtractor(model, names)
