"""accelerate on other people's models, each against its unaccelerated self."""

import copy
import pickle

import pytest
import torch
import torchvision
from helpers import DEVICE, assert_close, randn, results, trained, unfused
from torch import nn

import bbkernels
from bbkernels.accuracy import relative_error

pytestmark = pytest.mark.usefixtures("no_tf32")
third_party = pytest.mark.slow


def fused_runs(model, *inputs):
    return [row.run for row in bbkernels.explain(model, *inputs).rows if row.kernels]


def assert_accelerates(model, x, runs):
    original, weights = trained(model), list(model.parameters())
    twin = copy.deepcopy(original)
    assert bbkernels.accelerate(bbkernels.accelerate(model)) is model
    assert all(isinstance(a, type(b)) for a, b in zip(model.modules(), twin.modules(), strict=True))
    assert list(model.state_dict()) == list(twin.state_dict())
    assert all(a is b for a, b in zip(model.parameters(), weights, strict=True))
    model = pickle.loads(pickle.dumps(model))
    assert len(fused_runs(model, x)) == runs
    for training in (True, False):
        assert_close(results(model.train(training), x), results(twin.train(training), x))
    assert_close(list(model.buffers()), list(twin.buffers()))


def stage(inputs, outputs):
    conv = nn.Conv2d(inputs, outputs, 3, padding="same")
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))


class HandWritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(stage(3, 8), stage(8, 16)), nn.Sequential(nn.Linear(256, 4), nn.ReLU())

    def forward(self, x):
        return self.head(self.body(x).view(len(x), -1))


def test_a_hand_written_vgg_that_flattens_with_view():
    assert_accelerates(model := HandWritten(), randn(2, 3, 16, 16), runs=2)
    assert type(model.head) is nn.Sequential


def test_torchvisions_densenet():
    assert_accelerates(torchvision.models.DenseNet(8, (2, 2), 16, num_classes=5), randn(2, 3, 32, 32), runs=5)


def test_torchvisions_vgg():
    features = torchvision.models.vgg.make_layers([8, "M", 16, 16, "M"], batch_norm=True)
    assert_accelerates(features, randn(2, 3, 16, 16), runs=3)


def test_an_existing_optimizer_still_trains_the_model():
    model = torchvision.models.DenseNet(8, (1,), 16, num_classes=5).to(DEVICE)
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model.features.conv0.weight.clone()
    bbkernels.accelerate(model)(randn(2, 3, 16, 16)).square().sum().backward()
    optimizer.step()
    assert not torch.equal(model.features.conv0.weight, before)


def test_a_layer_that_it_cannot_vouch_for_is_left_alone_and_explained():
    class Residual(torchvision.models.densenet._DenseLayer):
        def forward(self, features):
            return super().forward(features) + 1

    model, x = torchvision.models.DenseNet(8, (2, 2), 16).to(DEVICE).eval(), randn(1, 3, 32, 32)
    model.features.denseblock2.denselayer1.__class__ = Residual
    before = model(x)
    assert "is a Residual" in str(bbkernels.explain(bbkernels.accelerate(model), x))
    assert unfused(model, x) == ["features.denseblock2"]
    with bbkernels.fusion("auto"):
        assert_close(model(x), before)


def test_other_architectures_are_untouched():
    model = torchvision.models.resnet18()
    kinds = [type(module) for module in model.modules()]
    assert [type(module) for module in bbkernels.accelerate(model).modules()] == kinds
    assert "Nothing is fused" in str(bbkernels.explain(model, torch.randn(2, 3, 32, 32)))


@third_party
def test_timm():
    import timm

    assert_accelerates(timm.models.DenseNet(8, (2, 2), num_classes=5), randn(2, 3, 32, 32), runs=5)
    assert_accelerates(timm.models.VGG([8, "M", 16, "M"], 5, norm_layer=nn.BatchNorm2d), randn(2, 3, 32, 32), runs=2)


@third_party
def test_monai_with_its_meta_tensors():
    import monai

    build = lambda **options: monai.networks.nets.DenseNet(2, 1, 5, 16, 8, (2, 2), **options)  # noqa: E731
    assert_accelerates(build(), randn(2, 1, 32, 32), runs=5)
    model = bbkernels.accelerate(build(dropout_prob=0.2).to(DEVICE))
    x = monai.data.MetaTensor(randn(2, 1, 32, 32), meta={"patient": 7})
    assert len(fused_runs(model, x)) == 5
    assert model(x).meta["patient"] == 7
    assert fused_runs(model.features.denseblock1[:1], randn(2, 16, 4, 4)) == ["dense block"]
    dropped = model.features[:5](x)[:, 16:].as_tensor() == 0
    assert dropped.any() and torch.equal(dropped.any((2, 3)), dropped.all((2, 3)))


@third_party
def test_torchxrayvision():
    import torchxrayvision as xrv

    model = xrv.models.DenseNet(8, (2, 2), 16, num_classes=5)
    assert_accelerates(model, (randn(2, 1, 32, 32) * 300).clamp(-1024, 1024), runs=5)


@third_party
@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_a_segmentation_decoder():
    from segmentation_models_pytorch.decoders.unet.decoder import UnetCenterBlock

    assert_accelerates(block := UnetCenterBlock(8, 16), x := randn(2, 8, 8, 8), runs=2)
    assert_close(torch.jit.script(block.eval())(x), block(x))


def assert_same_function(model, inputs, call, least_runs, mode="strict"):
    """For full-sized networks, where a flipped ReLU may move a few values."""
    twin = copy.deepcopy(model.to(DEVICE).eval())
    assert len(fused_runs(bbkernels.accelerate(model), *inputs)) >= least_runs
    with bbkernels.fusion(mode):
        assert relative_error(call(model), call(twin)) < 2e-3


@third_party
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lpips():
    import lpips

    x, target = randn(1, 3, 32, 32).requires_grad_(), randn(1, 3, 32, 32)
    model = lpips.LPIPS(net="vgg", pnet_rand=True, verbose=False)
    assert_same_function(model, (x, target), lambda model: torch.autograd.grad(model(x, target).sum(), x)[0], 26)


@third_party
@pytest.mark.parametrize(("encoder", "runs"), [("densenet121", 14), ("vgg11", 10)])
def test_segmentation_models(encoder, runs):
    """Its VGG encoder calls the layers one by one, which leaves only the decoder to fuse."""
    import segmentation_models_pytorch as smp

    x = randn(1, 3, 64, 64)
    assert_same_function(smp.Unet(encoder, encoder_weights=None), (x,), lambda model: model(x), runs)


@third_party
def test_grad_cam():
    from pytorch_grad_cam import GradCAM

    def heat_map(model):
        with GradCAM(model, [model.features.denseblock2]) as cam:
            return torch.from_numpy(cam(x, None))

    x = randn(2, 3, 32, 32)
    assert_same_function(trained(torchvision.models.DenseNet(8, (2, 2), 16)), (x,), heat_map, 5)


@third_party
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("method", "mode"),
    [("IntegratedGradients", "strict"), ("Saliency", "strict"), ("GuidedBackprop", "auto"), ("DeepLift", "auto")],
)
def test_captum(method, mode):
    import captum.attr

    x, model = randn(1, 3, 16, 16), trained(torchvision.models.DenseNet(8, (1, 1), 16))
    assert_same_function(model, (x,), lambda model: getattr(captum.attr, method)(model).attribute(x, target=3), 5, mode)


@third_party
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_runs_in_onnxruntime(dynamo, tmp_path):
    import onnxruntime

    model, x = trained(bbkernels.DenseNet(8, (2, 2), 16)).eval(), randn(1, 3, 32, 32)
    torch.onnx.export(model, (x,), tmp_path / "model.onnx", input_names=["x"], dynamo=dynamo)
    (out,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.cpu().numpy()})
    assert_close(torch.from_numpy(out), model(x).cpu())
